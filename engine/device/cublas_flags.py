"""Sets cuBLAS's process-wide flags for a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_REDUCED_PRECISION_FLAGS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")


@contextmanager
def summing_products_in_fp32() -> Iterator[None]:
    """Keep cuBLAS from adding up the parts of a long product in 16 bits, as PyTorch allows by default.

    Such a sum loses small parts, and always in the same direction. Which products get one depends on their alignment.
    """
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        for name in _REDUCED_PRECISION_FLAGS:
            if getattr(matmul, name):
                stack.callback(setattr, matmul, name, True)
                setattr(matmul, name, False)
        yield
