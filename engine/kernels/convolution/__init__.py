"""Convolutions that cuDNN is slow at: depthwise ones, and a network's first."""
