"""Choose among cuDNN's convolution engines, for streams that share a workspace budget."""
