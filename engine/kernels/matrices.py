"""A tensor as a matrix whose rows are its last dimension, and the casts and sums that stand around such a tensor.

Between two operations, a linear layer's [4, 512, 768] is often viewed as [2048, 768]. So these go by the buffer.
"""

from typing import Any

import torch

from ..tape.tape import View
from .channels import DTYPES, MOST_VALUES
from .flow import Flow, Position
from .updates import is_plain_cast


def are_matrices(flow: Flow, first: Any, *others: Any) -> bool:
    """All are views of one shape, and each fills its buffer row by row."""
    return all(
        isinstance(view, View)
        and len(view.sizes) > 1
        and view.sizes == first.sizes
        and view.dtype in DTYPES
        and not view.negative
        and 0 < view.count <= MOST_VALUES
        and flow.fills_buffer(view)
        and _is_row_by_row(view)
        for view in (first, *others)
    )


def widening_behind(flow: Flow, view: View, before: Position) -> Position | None:
    """The cast to fp32 that filled this buffer, if its 16-bit input is still as it was."""
    at = flow.last_writer(view, before)
    whole = at and is_plain_cast(flow[at], narrowing=False) and flow.fills_buffer(flow[at].args[0])
    return at if at and whole and flow.unchanged(flow[at].args[0], at, before) else None


def narrowing_of(flow: Flow, view: View, after: Position) -> Position | None:
    """The first cast of this whole buffer to 16 bits."""
    casts = (at for at in flow.readers(view, after) if is_plain_cast(flow[at], narrowing=True))
    return next((at for at in casts if flow.fills_buffer(flow[at].args[0])), None)


def sum_of_rows(flow: Flow, view: View, width: int, after: Position) -> Position | None:
    """The operation that adds up all this buffer's rows, as a linear layer does for its bias's gradient."""
    for at in flow.readers(view, after):
        if flow[at].operator == torch.ops.aten.sum.dim_IntList and are_matrices(flow, summed := flow[at].args[0]):
            axes, result = len(summed.sizes), flow[at].results[0]
            over_rows = {axis % axes for axis in flow[at].argument("dim") or ()} == set(range(axes - 1))
            if over_rows and summed.sizes[-1] == width and result and result.is_dense and result.dtype in DTYPES:
                return at
    return None


def result_of(flow: Flow, at: Position) -> View:
    result = flow[at].results[0]
    assert result
    return result


def _is_row_by_row(view: View) -> bool:
    strides = [stride for stride, size in zip(view.strides, view.sizes, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)
