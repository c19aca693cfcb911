"""A tape knows a view by its offset and strides. Inductor needs the operators that lead to it, to fuse across them."""

import math
from itertools import pairwise

from torch import Tensor

from ..errors import UnavailableError
from ..tape.tape import View


def derive(tensor: Tensor, known: View, wanted: View) -> Tensor | None:
    """`wanted`, as a view of the tensor that is `known`. None unless permuting, reshaping and slicing can give it.

    The keys of a (2048, 2304) projection, as (4, 12, 512, 64) with strides (1179648, 64, 2304, 1) and offset 768:

        by falling stride      sizes (4, 512, 12, 64)
        view(4, 512, 36, 64)   the shape that has those strides, and fills the memory
        [:, :, 12:24]          where the offset, written in that shape's digits, is (0, 0, 12, 0)
        permute(0, 2, 1, 3)
    """
    if known.dtype != wanted.dtype or wanted.conjugate or wanted.negative or known.conjugate or known.negative:
        raise UnavailableError("the step reads a tensor's memory as another type, or as its conjugate")
    order, offset = _by_stride(wanted), wanted.offset - known.offset
    strides = [known.count, *(wanted.strides[at] for at in order)]
    strides += [1] * (strides[-1] != 1 or not order)
    if not (known.is_dense and wanted.count and 0 <= offset < known.count) or any(a % b for a, b in pairwise(strides)):
        return None
    shape, sizes = [a // b for a, b in pairwise(strides)], [*(wanted.sizes[at] for at in order), 1]
    starts = [offset // stride % length for stride, length in zip(strides[1:], shape, strict=True)]
    if any(start + size > length for start, size, length in zip(starts, sizes, shape, strict=False)):
        return None
    own = _by_stride(known)
    tensor = _shaped(_permuted(_shaped(tensor, _without_ones(known, own)), _ranks(own)), shape)
    for at, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=False)):
        tensor = tensor.narrow(at, start, size) if size < length else tensor
    ranks = _ranks(order)
    tensor = _permuted(_shaped(tensor, sizes[:-1]), sorted(range(len(order)), key=ranks.__getitem__))
    tensor = _shaped(tensor, [size if at in order else 1 for at, size in enumerate(wanted.sizes)])
    return tensor.expand(wanted.sizes) if math.prod(tensor.shape) < wanted.count else tensor


def _by_stride(view: View) -> list[int]:
    """The dimensions along which it moves through memory, the slowest first."""
    moving = (at for at, (size, stride) in enumerate(zip(view.sizes, view.strides, strict=True)) if size > 1 and stride)
    return sorted(moving, key=lambda at: -view.strides[at])


def _without_ones(view: View, moving: list[int]) -> list[int]:
    return [view.sizes[at] for at in sorted(moving)]


def _ranks(dimensions: list[int]) -> list[int]:
    return [sorted(dimensions).index(at) for at in dimensions]


def _shaped(tensor: Tensor, sizes: list[int]) -> Tensor:
    return tensor if list(tensor.shape) == sizes else tensor.view(sizes)


def _permuted(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(order)
