"""Generates one Triton kernel for a chain of pointwise operations, copies and reductions, however it was written.

    grouping.py      chooses which values are stored, and which operations share a kernel
    definitions.py   says how one element of an operation's result follows from its inputs...
    formulas.py      ...with the arithmetic of each operator
    expressions.py   follows those definitions back to stored tensors, through any views (indexing.py)
    source.py        writes the kernel, and launch.py runs it

Every intermediate value is rounded to the dtype that PyTorch would have stored it in, and no multiply and add are
contracted. So a value that two kernels compute has the same bits in both.
"""
