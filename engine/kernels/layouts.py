"""Which memory layouts and dtypes the kernels support.

Most kernels see a tensor as rows of channels. Channels-last images of [32, 64, 56, 56] are 100,352 rows of 64
channels. If they are a slice of a concatenation of 256 channels, their row stride is 256.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..tape.tape import Operation, View

DTYPES_16_BIT = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, *DTYPES_16_BIT)
ALIGNMENT = 8  # 16 bytes of 16-bit elements. Fast kernels need rows whose length is a multiple of it.
MAX_ELEMENTS = 2**30  # Offsets are 32-bit, and the last tile may reach past the end.


def is_addressable(view: View) -> bool:
    """Return whether a kernel can read the view's values as they are stored, with 32-bit offsets."""
    return not view.negative and view.count > 0 and view.byte_range[1] <= MAX_ELEMENTS * view.dtype.itemsize


def row_stride_of(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the row stride, or None unless dimension 1 is innermost and the rows are evenly spaced."""
    if len(sizes) < 2 or sizes[1] < 2 or strides[1] != 1 or 0 in sizes:
        return None
    outer_axes = [axis for axis, size in enumerate(sizes) if axis != 1 and size > 1]
    row_stride = strides[outer_axes[-1]] if outer_axes else sizes[1]
    extent = row_stride
    for axis in reversed(outer_axes):
        if strides[axis] != extent:
            return None
        extent *= sizes[axis]
    return row_stride if row_stride >= sizes[1] and extent <= MAX_ELEMENTS else None


def are_channel_rows(first: Any, *others: Any) -> bool:
    """Return whether all are views of rows of channels, with the same shape and the same supported dtype."""
    return all(
        isinstance(view, View)
        and (view.sizes, view.dtype) == (first.sizes, first.dtype)
        and view.dtype in DTYPES
        and not view.negative
        and row_stride_of(view.sizes, view.strides)
        for view in (first, *others)
    )


def is_channels_last_16_bit(view: View | None) -> bool:
    """Return whether the view is 16-bit rows of channels with no gaps, as the convolution kernels need."""
    return view is not None and are_channel_rows(view) and view.is_dense and view.dtype in DTYPES_16_BIT


def is_per_channel(view: Any, rows: View, dtype: torch.dtype = torch.float32) -> bool:
    """Return whether the view is a dense vector with one value for each channel of `rows`."""
    return isinstance(view, View) and view.count == rows.sizes[1] and view.is_dense and view.dtype == dtype


def is_channel_slice(view: View, whole: View) -> bool:
    """Return whether the view is a range of the channels of `whole`, or all of them."""
    if len(view.sizes) != len(whole.sizes) or view.dtype != whole.dtype:
        return False
    start = view.offset - whole.offset
    length = view.sizes[1]
    return view.laid_out_like(whole.narrow(1, start, length)) and 0 <= start <= whole.sizes[1] - length


def is_downcast(operation: Operation) -> bool:
    """Return whether the operation casts a dense fp32 tensor to 16 bits, and keeps its layout."""
    return _is_dense_cast(operation, sources=(torch.float32,), targets=DTYPES_16_BIT)


def is_upcast(operation: Operation) -> bool:
    """Return whether the operation casts a dense 16-bit tensor to fp32, and keeps its layout."""
    return _is_dense_cast(operation, sources=DTYPES_16_BIT, targets=(torch.float32,))


def _is_dense_cast(operation: Operation, sources: Sequence[torch.dtype], targets: Sequence[torch.dtype]) -> bool:
    if operation.operator != torch.ops.aten._to_copy.default:
        return False
    source: View = operation.args[0]
    result = operation.results[0]
    if not result or source.dtype not in sources or result.dtype not in targets or source.negative:
        return False
    return source.is_dense and source.laid_out_like(result) and bool(source.sizes) and 0 < source.count <= MAX_ELEMENTS
