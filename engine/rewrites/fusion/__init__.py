"""Fusion: Inductor compiles the forward and backward passes, and its kernels become the tape."""
