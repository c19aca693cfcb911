"""Rebuilds a view from permutes, reshapes and slices.

A tape knows a view only by its offset and strides. Inductor needs the operators that lead to it, to fuse across them.
"""

import math
from itertools import pairwise

from torch import Tensor

from ...errors import UnavailableError
from ...tape.tape import View


def derive_view(tensor: Tensor, known: View, wanted: View) -> Tensor | None:
    """Return `wanted` as a view of `tensor`, whose layout is `known`, or None if those operators cannot give it.

    Take the keys in a (2048, 2304) projection, as (4, 12, 512, 64) with strides (1179648, 64, 2304, 1) and offset 768:

        ① sort by falling stride     sizes (4, 512, 12, 64)
        ② view(4, 512, 36, 64)       the shape that has those strides and fills the memory
        ③ [:, :, 12:24]              the offset, written in that shape's digits, is (0, 0, 12, 0)
        ④ permute(0, 2, 1, 3)
    """
    if known.dtype != wanted.dtype or wanted.conjugate or wanted.negative or known.conjugate or known.negative:
        raise UnavailableError("the step reads a tensor's memory as another type, or as its conjugate")
    offset = wanted.offset - known.offset
    if not (known.is_dense and wanted.count and 0 <= offset < known.count):
        return None
    order = _dimensions_by_stride(wanted)  # ①
    strides = [known.count, *(wanted.strides[dimension] for dimension in order)]
    if strides[-1] != 1 or not order:
        strides.append(1)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    shape = [outer // inner for outer, inner in pairwise(strides)]
    sizes = [*(wanted.sizes[dimension] for dimension in order), 1]
    starts = [offset // stride % length for stride, length in zip(strides[1:], shape, strict=True)]
    if any(start + size > length for start, size, length in zip(starts, sizes, shape, strict=False)):
        return None

    tensor = _reshape(_in_memory_order(tensor, known), shape)  # ②
    for dimension, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=False)):  # ③
        if size < length:
            tensor = tensor.narrow(dimension, start, size)
    inverse_order = sorted(range(len(order)), key=order.__getitem__)
    tensor = _permute(_reshape(tensor, sizes[:-1]), inverse_order)  # ④
    tensor = _reshape(tensor, [size if dimension in order else 1 for dimension, size in enumerate(wanted.sizes)])
    return tensor.expand(wanted.sizes) if math.prod(tensor.shape) < wanted.count else tensor


def _dimensions_by_stride(view: View) -> list[int]:
    """Return the dimensions along which a view moves through memory, the largest stride first."""
    moving = [dimension for dimension, size in enumerate(view.sizes) if size > 1 and view.strides[dimension]]
    return sorted(moving, key=lambda dimension: -view.strides[dimension])


def _in_memory_order(tensor: Tensor, view: View) -> Tensor:
    """Drop a dense tensor's dimensions of size 1, and permute it to be contiguous."""
    order = _dimensions_by_stride(view)
    kept = sorted(order)
    squeezed = _reshape(tensor, [view.sizes[dimension] for dimension in kept])
    return _permute(squeezed, [kept.index(dimension) for dimension in order])


def _reshape(tensor: Tensor, sizes: list[int]) -> Tensor:
    return tensor if list(tensor.shape) == sizes else tensor.view(sizes)


def _permute(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(order)
