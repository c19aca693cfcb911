"""GELU, and its backward fused with the bias gradient of the linear layer before it.

PyTorch's and Inductor's kernels spend longer on the error function than on memory traffic. These approximate it.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ...tape.tape import Operation
from ..channelwise.biases import sum_partial
from ..channelwise.grid import ChannelGrid
from ..flow import Flow, Position
from ..rule import KernelRule, call, kernel
from .matrices import are_matrices, find_row_sum_of

GeluVariant = Literal["gelu", "gelu tanh"]
_aten = torch.ops.aten


@kernel("result")
def fast_gelu(source: Tensor, activation: GeluVariant, result: Tensor) -> None:
    """Compute result = gelu(source)."""
    from ..channelwise import channels_triton

    source, result = source.flatten(0, -2), result.flatten(0, -2)
    grid = ChannelGrid("gelu", result.shape, result.device)
    grid.launch(
        channels_triton.elementwise_sum,
        parts=grid.apply_parts,
        matrices={"Xs": [source], "Y": result},
        B_ptr=None,
        ACTIVATION=activation,
    )


@kernel("result", "partial_sums")
def fast_gelu_backward(
    gradient: Tensor, source: Tensor, activation: GeluVariant, result: Tensor, partial_sums: Tensor
) -> None:
    """Compute result = gradient * gelu'(source), and partial sums of its rows."""
    from ..channelwise import channels_triton

    gradient, source, result = (tensor.flatten(0, -2) for tensor in (gradient, source, result))
    ChannelGrid("gelu backward", result.shape, result.device).launch(
        channels_triton.reduce_rows,
        parts=len(partial_sums),
        matrices={"dYs": [gradient], "Saved": source, "dZ": result},
        Partial_ptr=partial_sums,
        ACTIVATION=activation,
    )


def partial_sums_shape(sizes: Sequence[int], device: torch.device) -> tuple[int, int]:
    """Return the shape of the partial sums that `fast_gelu_backward` writes for a gradient of these sizes."""
    grid = ChannelGrid("gelu backward", (math.prod(sizes[:-1]), sizes[-1]), device)
    return grid.reduce_parts, grid.channels


def _variant_of(flow: Flow, operation: Operation) -> GeluVariant | None:
    """Return which GELU the operation computes, or None if the kernels do not support its tensors."""
    views = [*operation.views(), *filter(None, operation.results)]
    if not are_matrices(flow, *views) or views[0].sizes[-1] == 1 or len({view.dtype for view in views}) > 1:
        return None
    return "gelu tanh" if operation.argument("approximate") == "tanh" else "gelu"


def _replace_forward(flow: Flow, position: Position) -> None:
    gelu = flow[position]
    if gelu.operator != _aten.gelu.default or not (variant := _variant_of(flow, gelu)):
        return
    result = flow.result(position)
    replacement = call(fast_gelu, gelu.origin, creates=[result], source=gelu.args[0], activation=variant, result=result)
    flow.merge([position], position, replacement)


def _replace_backward(flow: Flow, position: Position) -> None:
    backward = flow[position]
    if backward.operator != _aten.gelu_backward.default or not (variant := _variant_of(flow, backward)):
        return
    result = flow.result(position)
    partial_sums = flow.new_matrix(*partial_sums_shape(result.sizes, flow.device))
    replacement = call(
        fast_gelu_backward,
        backward.origin,
        creates=[result, partial_sums],
        gradient=backward.args[0],
        source=backward.args[1],
        activation=variant,
        result=result,
        partial_sums=partial_sums,
    )
    if row_sum := find_row_sum_of(flow, result, result.sizes[-1], position):
        totals = [flow.result(row_sum)]
        finish = call(sum_partial, flow[row_sum].origin, creates=totals, partial_sums=partial_sums, results=totals)
        if flow.merge([position, row_sum], position, replacement, finish):
            return
    flow.merge([position], position, replacement)


RULES = (KernelRule({"gelu"}, _replace_forward), KernelRule({"gelu_backward"}, _replace_backward))
