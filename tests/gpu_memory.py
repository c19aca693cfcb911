"""Limits the GPU memory that a test may use."""

import gc
from contextlib import contextmanager

import torch


@contextmanager
def memory_cap(size_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    others_bytes = torch.cuda.memory_reserved()  # What earlier tests have left.
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((size_bytes + others_bytes) / total_bytes)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
