"""Rebuilds a view from permutes, reshapes and slices.

A tape knows a view only by its offset and strides. Inductor needs the operators that lead to it, to fuse across them.
It must never see `as_strided`, which addresses memory, since it lays memory out as it likes.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from ...tape.tape import View


@dataclass(frozen=True)
class _Slice:
    """A view as a slice of contiguous memory of some shape, with its dimensions sorted by falling stride."""

    shape: list[int]
    starts: list[int]
    sizes: list[int]


def can_derive(known: View, wanted: View, *, writable: bool) -> bool:
    """Return whether `derive_view` gives `wanted`.

    One that is no slice cannot be `writable`: PyTorch turns a write through `unfold` into zeros outside its windows.
    """
    if known == wanted or not wanted.count:
        return True
    if _is_reinterpreted(known, wanted):
        return not writable and _can_reinterpret(known, wanted)
    return _lies_within(known, wanted) and not (writable and _as_slice(known, wanted) is None)


def derive_view(tensor: Tensor, known: View, wanted: View) -> Tensor | None:
    """Return `wanted` as a view of `tensor`, whose layout is `known`, or None if it is no part of that dense tensor.

    Take the keys in a (2048, 2304) projection, as (4, 12, 512, 64) with strides (1179648, 64, 2304, 1) and offset 768:

        ① sort by falling stride     sizes (4, 512, 12, 64)
        ② view(4, 512, 36, 64)       the shape that has those strides and fills the memory
        ③ [:, :, 12:24]              the offset, written in that shape's digits, is (0, 0, 12, 0)
        ④ permute(0, 2, 1, 3)

    A diagonal or overlapping windows have no such shape. For those, `unfold` takes the place of ② and ③.
    """
    if not wanted.count:
        return tensor.new_empty(wanted.sizes, dtype=wanted.dtype)
    if _is_reinterpreted(known, wanted):
        return _reinterpret(tensor, known, wanted) if _can_reinterpret(known, wanted) else None
    if not _lies_within(known, wanted):
        return None
    order = _dimensions_by_stride(wanted)  # ①
    tensor = _in_memory_order(tensor, known)
    if part := _as_slice(known, wanted):
        tensor = _reshape(tensor, part.shape)  # ②
        for dimension, (start, size, length) in enumerate(zip(part.starts, part.sizes, part.shape, strict=True)):  # ③
            if size < length:
                tensor = tensor.narrow(dimension, start, size)
    else:
        span = _span(wanted)
        tensor = _reshape(tensor, [known.count]).narrow(0, wanted.offset - known.offset, span)
        for dimension in order:
            span -= (wanted.sizes[dimension] - 1) * wanted.strides[dimension]
            tensor = tensor.unfold(-1, span, wanted.strides[dimension])
    inverse_order = sorted(range(len(order)), key=order.__getitem__)
    tensor = _permute(_reshape(tensor, [wanted.sizes[dimension] for dimension in order]), inverse_order)  # ④
    tensor = _reshape(tensor, [size if dimension in order else 1 for dimension, size in enumerate(wanted.sizes)])
    return tensor.expand(wanted.sizes) if math.prod(tensor.shape) < wanted.count else tensor


def _is_reinterpreted(known: View, wanted: View) -> bool:
    """Return whether the same bytes would mean other numbers."""
    return known.dtype != wanted.dtype or known.conjugate or known.negative or wanted.conjugate or wanted.negative


def _can_reinterpret(known: View, wanted: View) -> bool:
    """Return whether `_reinterpret` gives `wanted`. Inductor's code ignores lazy conjugation and negation."""
    if known.conjugate or known.negative or wanted.conjugate or wanted.negative:
        return False
    real_known, real_wanted = _as_real(known), _as_real(wanted)
    if real_known.dtype.itemsize != real_wanted.dtype.itemsize or torch.bool in (known.dtype, wanted.dtype):
        return False
    return _lies_within(real_known, real_wanted) and _as_slice(real_known, real_wanted) is not None


def _reinterpret(tensor: Tensor, known: View, wanted: View) -> Tensor:
    """Return a view in another dtype: complex numbers as pairs, pairs as complex numbers, or a number's bits."""
    real_known, real_wanted = _as_real(known), _as_real(wanted)
    real = torch.view_as_real(tensor) if known.dtype.is_complex else tensor
    derived = derive_view(real, real_known, replace(real_wanted, dtype=real_known.dtype))
    assert derived is not None
    derived = derived if derived.dtype == real_wanted.dtype else derived.view(real_wanted.dtype)
    return torch.view_as_complex(derived) if wanted.dtype.is_complex else derived


def _as_real(view: View) -> View:
    """Return a complex view as `torch.view_as_real` does, and any other as it is."""
    if not view.dtype.is_complex:
        return view
    strides = (*(2 * stride for stride in view.strides), 1)
    return replace(view, offset=2 * view.offset, sizes=(*view.sizes, 2), strides=strides, dtype=view.dtype.to_real())


def _lies_within(known: View, wanted: View) -> bool:
    return known.is_dense and known.offset <= wanted.offset and wanted.byte_range[1] <= known.byte_range[1]


def _span(view: View) -> int:
    """Return the number of elements from a view's first to its last."""
    start, stop = view.byte_range
    return (stop - start) // view.dtype.itemsize


def _as_slice(known: View, wanted: View) -> _Slice | None:
    order = _dimensions_by_stride(wanted)
    strides = [known.count, *(wanted.strides[dimension] for dimension in order)]
    sizes = [wanted.sizes[dimension] for dimension in order]
    if strides[-1] != 1 or not order:
        strides.append(1)
        sizes.append(1)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    shape = [outer // inner for outer, inner in pairwise(strides)]
    offset = wanted.offset - known.offset
    starts = [offset // stride % length for stride, length in zip(strides[1:], shape, strict=True)]
    if any(start + size > length for start, size, length in zip(starts, sizes, shape, strict=True)):
        return None
    return _Slice(shape, starts, sizes)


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
