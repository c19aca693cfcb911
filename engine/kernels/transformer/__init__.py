"""LayerNorm, GELU and cross-entropy: kernels whose rows are a tensor's last dimension."""
