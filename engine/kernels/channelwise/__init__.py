"""BatchNorm, biases, sums and concatenation: kernels that see a tensor as rows of channels."""
