"""Add a linear layer's bias in its product's epilogue.

PyTorch does that only for a contiguous input. For any other, such as a recurrent layer's output, the add is a further
pass over the result.
"""

from dataclasses import replace

import torch

from ..flow import Flow, Position
from ..rule import KernelRule
from .operations import product_call, product_operands

_ADDS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


def _absorb_bias(flow: Flow, position: Position) -> None:
    operands = product_operands(flow, position)
    if not operands:
        return
    product = flow.result(position)
    reader = next(flow.readers(product, position), None)
    if not reader or not flow.kind(reader) or flow[reader].operator not in _ADDS or flow[reader].kwargs:
        return
    views, total = list(flow[reader].views()), flow.result(reader)
    if len(views) != 2 or any(view.dtype != product.dtype or view.negative for view in views):
        return
    source, bias = views
    is_whole = source.buffer == product.buffer and flow.fills_buffer(source) and source.laid_out_like(total)
    is_per_column = bias.sizes == source.sizes[-1:] == product.sizes[1:] and bias.strides == source.strides[-1:] == (1,)
    if not is_whole or not is_per_column or not flow.fills_buffer(total) or flow.outlives_step(total):
        return
    if bias.buffer != product.buffer and (flow[reader].allocates or total == source):
        _, left, right = operands
        biased = product_call(bias, left, right, replace(product, buffer=total.buffer), flow[position].origin)
        flow.merge([position, reader], position, biased)


RULE = KernelRule({"mm"}, _absorb_bias)
