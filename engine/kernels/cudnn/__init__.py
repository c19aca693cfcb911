"""Choosing among cuDNN's convolution engines, for lanes that share a workspace budget."""
