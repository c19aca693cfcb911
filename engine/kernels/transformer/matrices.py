"""Match row-major matrices, whose rows are a tensor's last dimension, and the casts and sums around them.

Between two operations, a linear layer's [4, 512, 768] is often viewed as [2048, 768]. So these functions follow the
buffer, and not one view of it.
"""

from typing import Any

import torch

from ...tape.tape import View
from ..flow import Flow, Position
from ..layouts import DTYPES, MAX_ELEMENTS, is_downcast, is_upcast


def are_matrices(flow: Flow, first: Any, *others: Any) -> bool:
    """Return whether all are row-major views of the same shape, each of which fills its buffer."""
    return all(
        isinstance(view, View)
        and len(view.sizes) > 1
        and view.sizes == first.sizes
        and view.dtype in DTYPES
        and not view.negative
        and 0 < view.count <= MAX_ELEMENTS
        and flow.fills_buffer(view)
        and _is_row_major(view)
        for view in (first, *others)
    )


def find_upcast_into(flow: Flow, view: View, before: Position) -> Position | None:
    """Find the cast to fp32 that filled this buffer, if its 16-bit input has not changed since."""
    writer = flow.last_writer(view, before)
    if not writer or not is_upcast(flow[writer]):
        return None
    source = flow[writer].args[0]
    return writer if flow.fills_buffer(source) and flow.unchanged(source, writer, before) else None


def find_downcast_of(flow: Flow, view: View, after: Position) -> Position | None:
    """Find the first cast of this whole buffer to 16 bits."""
    for reader in flow.readers(view, after):
        if is_downcast(flow[reader]) and flow.fills_buffer(flow[reader].args[0]):
            return reader
    return None


def find_unpadding_into(flow: Flow, view: View, width: int, before: Position) -> Position | None:
    """Find the copy that filled this buffer from the first columns of a wider matrix, which never changes."""
    writer = flow.last_writer(view, before)
    if not writer or flow.kind(writer) != "clone" or not are_matrices(flow, flow.result(writer)):
        return None
    source = flow[writer].args[0]
    producers = flow.writers(source)
    if len(producers) != 1 or flow.kind(producers[0]) not in ("mm", "addmm"):
        return None
    whole = flow.result(producers[0])
    return writer if are_matrices(flow, whole) and source == whole.narrow(1, 0, width) else None


def find_padding_of(flow: Flow, view: View, width: int, after: Position) -> Position | None:
    """Find the operation that appends columns of zeros to this buffer, as a matrix of this width."""
    for reader in flow.readers(view, after):
        if flow.kind(reader) != "constant_pad_nd" or flow[reader].argument("value") != 0:
            continue
        source, amounts = flow[reader].args[:2]
        is_whole = are_matrices(flow, source) and source.sizes[1:] == (width,)
        if (
            is_whole
            and amounts[1] > 0
            and not any((amounts[0], *amounts[2:]))
            and are_matrices(flow, flow.result(reader))
        ):
            return reader
    return None


def find_row_sum_of(flow: Flow, view: View, width: int, after: Position) -> Position | None:
    """Find the operation that sums all the rows of this buffer, as a linear layer does for its bias gradient."""
    for reader in flow.readers(view, after):
        operation = flow[reader]
        if operation.operator != torch.ops.aten.sum.dim_IntList or not are_matrices(flow, operation.args[0]):
            continue
        sizes, result = operation.args[0].sizes, flow.result(reader)
        dims = {dim % len(sizes) for dim in operation.argument("dim") or ()}
        if dims == set(range(len(sizes) - 1)) and sizes[-1] == width and result.is_dense and result.dtype in DTYPES:
            return reader
    return None


def _is_row_major(view: View) -> bool:
    strides = [stride for stride, size in zip(view.strides, view.sizes, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)
