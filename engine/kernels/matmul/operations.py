"""Match and build plain matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...tape.tape import Operation, Origin, View
from ..flow import Flow, Position
from ..layouts import DTYPES_16_BIT
from ..rule import aten_call

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def product_call(bias: View | None, left: View, right: View, result: View, origin: Origin) -> Operation:
    if bias:
        return aten_call(torch.ops.aten.addmm.default, (bias, left, right), result, origin)
    return aten_call(torch.ops.aten.mm.default, (left, right), result, origin)


def product_operands(flow: Flow, position: Position) -> tuple[View | None, View, View] | None:
    """Return the bias, left and right operands of a plain 16-bit matrix product, or None for any other operation."""
    product = flow[position]
    if not flow.kind(position) or product.operator not in _PRODUCTS or product.kwargs:
        return None
    *biases, left, right = product.args
    result = flow.result(position)
    if result.dtype not in DTYPES_16_BIT or not is_row_major(result) or not flow.fills_buffer(result):
        return None
    if any(view.negative for view in product.args) or any(bias.sizes != result.sizes[1:] for bias in biases):
        return None
    return (biases[0] if biases else None), left, right


def new_row_major(flow: Flow, sizes: Sequence[int], dtype: torch.dtype) -> View:
    """Return a vector or a row-major matrix in a new buffer."""
    return flow.new_view(sizes, (*sizes[1:], 1), dtype)


def is_row_major(matrix: View) -> bool:
    return matrix.strides == (matrix.sizes[1], 1)


def transposed(matrix: View) -> View:
    return replace(matrix, sizes=matrix.sizes[::-1], strides=matrix.strides[::-1])
