"""SGD, Adam and the casts around them, with a bucket of tensors in each launch."""
