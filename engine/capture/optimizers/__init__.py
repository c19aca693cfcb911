"""PyTorch's SGD, Adam and AdamW as operations of a tape, in place of a host call."""
