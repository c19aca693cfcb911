"""Record the step of PyTorch's SGD, Adam or AdamW as operations on a tape, in place of a host call."""
