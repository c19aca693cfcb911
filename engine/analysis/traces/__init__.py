"""PyTorch profiler traces, Lanework's own and anyone's. No torch."""
