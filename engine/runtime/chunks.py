"""Cuts large tensors into chunks, so that arithmetic on them needs only small temporaries."""

from collections.abc import Iterator

import torch
from torch import Tensor

_GPU_CHUNK_ELEMENTS = 2**22  # Enough to hide a launch.
# A chunk's temporaries take some 25 bytes for each element, which would be much beside a small network.
_SMALL_GPU_TENSOR_ELEMENTS = 2**23
_SMALL_GPU_CHUNK_ELEMENTS = 2**20
_CPU_CHUNK_ELEMENTS = 2**18  # The temporaries stay in the cache.


def chunk_elements(device: torch.device) -> int:
    return _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _GPU_CHUNK_ELEMENTS


def chunks_of(tensor: Tensor, largest_elements: int = 0) -> Iterator[Tensor]:
    """Yield views that cover the tensor in logical order. The cuts do not depend on its strides.

    If the same step has a tensor of `largest_elements`, the chunks may be as large as that one's, and so fewer.
    """
    limit = chunk_elements(tensor.device)
    if tensor.is_cuda and max(tensor.numel(), largest_elements) <= _SMALL_GPU_TENSOR_ELEMENTS:
        limit = _SMALL_GPU_CHUNK_ELEMENTS
    if tensor.numel() <= limit:
        yield tensor
        return
    row_elements = tensor.numel() // len(tensor)
    if row_elements <= limit:
        yield from tensor.split(limit // row_elements)
        return
    for row in tensor:
        yield from chunks_of(row, largest_elements)
