"""Read and explain PyTorch profiler traces, whether Lanework or a user recorded them. Does not import torch."""
