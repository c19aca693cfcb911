"""A convolution's bias with the activation after it, and the gradients of biases.

PyTorch adds the bias, applies the activation, goes back through it, and sums the bias's gradient in four kernels,
two of them far from the memory's speed. Here each pass is one sweep over the tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from .activations import Name, activation_behind, activation_of
from .channels import Grid, are_rows, is_per_channel
from .flow import Flow, Position
from .rule import KernelRule, call, kernel
from .sums import add_up

_aten = torch.ops.aten
_FINAL_CHANNELS = 16


@kernel("inner", "partial", sums_first_argument=True)
def sum_rows(
    gradients: Sequence[Tensor], saved: Tensor | None, activation: Name | None, inner: Tensor | None, partial: Tensor
) -> None:
    """`gradients` are added up, and go back through the activation into `inner`. `partial` gets sums of its rows."""
    from . import channels_triton

    grid = Grid("bias gradient", gradients[0].shape, partial.device)
    matrices = {"gradients": gradients, "saved": saved, "inner": inner}
    grid.launch(channels_triton.reduce_rows, len(partial), matrices, partial=partial, ACTIVATION=activation)


@kernel("results")
def sum_partial(partial: Tensor, results: Sequence[Tensor]) -> None:
    """An operation of its own, as only the update waits for it. Each result has an equal share of the rows."""
    from . import channels_triton

    parts, channels = len(partial) // len(results), partial.shape[1]
    grid = math.ceil(channels / _FINAL_CHANNELS), len(results)
    channels_triton.reduce_partial[grid](partial, tuple(results), parts, channels, _FINAL_CHANNELS, num_warps=8)


def partial_sizes(gradient: View, device: torch.device) -> tuple[int, int]:
    grid = Grid("bias gradient", gradient.sizes, device)
    return grid.parts(grid.tiling.summing), grid.channels


def _forward(flow: Flow, at: Position) -> None:
    convolution = flow[at]
    bias, value = convolution.argument("bias"), convolution.results[0]
    if convolution.operator != _aten.convolution.default or not value:
        return
    if not (are_rows(value) and is_per_channel(bias, value, value.dtype)):
        return
    bare = flow.new_view(value.sizes, value.strides, value.dtype)
    args = (*convolution.args[:2], None, *convolution.args[3:])
    without = replace(convolution, args=args, results=(bare,), allocates=(bare.buffer,))

    def merged(members: list[Position], activation: Name | None, result: View) -> bool:
        own = call(add_up, convolution.origin, [result], terms=[bare], bias=bias, activation=activation, result=result)
        return flow.merge(members, at, without, own)

    reader = next(flow.readers(value, at), None)
    activation = reader and activation_of(flow, reader, value)
    if not (activation and merged([at, activation.at], activation.name, activation.result)):
        merged([at], None, value)


def _convolution_backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.convolution_backward.default:
        return
    *args, wanted = whole.args
    if wanted[2] and any(wanted[:2]) and (result := whole.results[2]):
        allocates = tuple(buffer for buffer in whole.allocates if buffer != result.buffer)
        rest = replace(
            whole, args=(*args, [*wanted[:2], False]), results=(*whole.results[:2], None), allocates=allocates
        )
        _bias_gradient(flow, at, args[0], result, [rest])


def _sum(flow: Flow, at: Position) -> None:
    """A linear layer's bias gradient, or any other sum over all but the channels."""
    operation = flow[at]
    if operation.operator == _aten.sum.dim_IntList and (result := operation.results[0]):
        gradient, axes = operation.args[0], len(operation.args[0].sizes)
        if axes > 1 and {axis % axes for axis in operation.argument("dim") or [1]} == set(range(axes)) - {1}:
            _bias_gradient(flow, at, gradient, result, [])


def _bias_gradient(flow: Flow, at: Position, gradient: View, result: View, rest: list[Operation]) -> None:
    if not (are_rows(gradient) and is_per_channel(result, gradient, gradient.dtype)):
        return
    origin, sizes = flow[at].origin, partial_sizes(gradient, flow.device)
    partial = flow.new_view(sizes, (sizes[1], 1), torch.float32)
    total = call(sum_partial, origin, [result], partial=partial, results=[result])
    if activation := activation_behind(flow, gradient, at):
        taken = {"gradients": [activation.gradient], "saved": activation.saved, "activation": activation.name}
        own = call(sum_rows, origin, [gradient, partial], inner=gradient, partial=partial, **taken)
        if flow.merge([activation.at, at], activation.at, own, *rest, total):
            return
    flow.merge([at], at, *rest, call(sum_rows, origin, [partial], gradients=[gradient], partial=partial), total)


RULES = (
    KernelRule({"convolution"}, _forward),
    KernelRule({"convolution_backward"}, _convolution_backward),
    KernelRule({"sum"}, _sum),
)
