"""Lanework's own Triton kernels, for operations where PyTorch's are far from the GPU's memory bandwidth.

Each family has a folder. A module there defines its operators, which launch the kernels in a `*_triton` module, and the
rules that put those operators on a tape. The `*_triton` modules are imported late, as Triton may not be installed.
"""
