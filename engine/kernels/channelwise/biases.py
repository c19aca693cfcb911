"""A convolution's bias fused with the activation after it, and the gradients of biases.

PyTorch takes four kernels to add the bias, apply the activation, backpropagate through it, and sum the bias's gradient,
and two of them are far from the memory bandwidth. Here each pass goes over the tensor once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import are_channel_rows, is_per_channel
from ..rule import KernelRule, call, kernel
from .activations import Activation, match_activation, match_activation_backward
from .grid import ChannelGrid
from .sums import add_up

_aten = torch.ops.aten
_REDUCE_BLOCK_COLS = 16


@kernel("preactivation_gradient", "partial_sums", sums_first_argument=True)
def sum_rows(
    gradients: Sequence[Tensor],
    saved: Tensor | None,
    activation: Activation | None,
    preactivation_gradient: Tensor | None,
    partial_sums: Tensor,
) -> None:
    """Backpropagate the sum of `gradients` through the activation, and write partial sums of the resulting rows."""
    from . import channels_triton

    ChannelGrid("bias gradient", gradients[0].shape, partial_sums.device).launch(
        channels_triton.reduce_rows,
        parts=len(partial_sums),
        matrices={"dYs": gradients, "Saved": saved, "dZ": preactivation_gradient},
        Partial_ptr=partial_sums,
        ACTIVATION=activation,
    )


@kernel("results")
def sum_partial(partial_sums: Tensor, results: Sequence[Tensor]) -> None:
    """Sum an equal block of the rows into each result. This is a separate operation, as only the update needs it."""
    from . import channels_triton

    rows, channels = partial_sums.shape
    channels_triton.reduce_partial[math.ceil(channels / _REDUCE_BLOCK_COLS), len(results)](
        Partial_ptr=partial_sums,
        Out_ptrs=tuple(results),
        n_parts=rows // len(results),
        n_cols=channels,
        BLOCK_COLS=_REDUCE_BLOCK_COLS,
        num_warps=8,
    )


def partial_sums_shape(sizes: Sequence[int], device: torch.device) -> tuple[int, int]:
    """Return the shape of the partial sums that `sum_rows` writes for a gradient of these sizes."""
    grid = ChannelGrid("bias gradient", sizes, device)
    return grid.reduce_parts, grid.channels


def _split_off_bias(flow: Flow, position: Position) -> None:
    """Run the convolution without its bias, and add that in one kernel with the activation, if there is one."""
    convolution = flow[position]
    bias, output = convolution.argument("bias"), convolution.results[0]
    if convolution.operator != _aten.convolution.default or not output:
        return
    if not are_channel_rows(output) or not is_per_channel(bias, output, output.dtype):
        return
    unbiased = flow.new_view(output.sizes, output.strides, output.dtype)
    args = (*convolution.args[:2], None, *convolution.args[3:])
    without_bias = replace(convolution, args=args, results=(unbiased,), allocates=(unbiased.buffer,))

    def add_bias(result: View, activation: Activation | None) -> Operation:
        origin = convolution.origin
        return call(add_up, origin, creates=[result], terms=[unbiased], bias=bias, activation=activation, result=result)

    reader = next(flow.readers(output, position), None)
    if reader and (activation := match_activation(flow, reader, output)):
        fused = add_bias(activation.result, activation.function)
        if flow.merge([position, reader], position, without_bias, fused):
            return
    flow.merge([position], position, without_bias, add_bias(output, None))


def _split_off_bias_gradient(flow: Flow, position: Position) -> None:
    backward = flow[position]
    if backward.operator != _aten.convolution_backward.default:
        return
    *args, (needs_input, needs_weight, needs_bias) = backward.args
    input_gradient, weight_gradient, bias_gradient = backward.results
    if not (needs_bias and bias_gradient and (needs_input or needs_weight)):
        return
    without_bias = replace(
        backward,
        args=(*args, [needs_input, needs_weight, False]),
        results=(input_gradient, weight_gradient, None),
        allocates=tuple(buffer for buffer in backward.allocates if buffer != bias_gradient.buffer),
    )
    _replace_bias_gradient(flow, position, args[0], bias_gradient, remaining=[without_bias])


def _replace_sum(flow: Flow, position: Position) -> None:
    """Replace a sum over every dimension but the channels, such as a linear layer's bias gradient."""
    operation = flow[position]
    if operation.operator != _aten.sum.dim_IntList:
        return
    gradient, dims = operation.args[0], operation.argument("dim")
    ndim = len(gradient.sizes)
    if dims and ndim > 1 and {dim % ndim for dim in dims} == set(range(ndim)) - {1}:
        _replace_bias_gradient(flow, position, gradient, flow.result(position), remaining=[])


def _replace_sum_after_activation(flow: Flow, position: Position) -> None:
    if match_activation_backward(flow, flow[position].args[0], position):
        _replace_sum(flow, position)


def _replace_bias_gradient(
    flow: Flow, position: Position, gradient: View, result: View, remaining: list[Operation]
) -> None:
    """Sum the rows of `gradient` into `result`. `remaining` does the rest of the replaced operation's work."""
    if not are_channel_rows(gradient) or not is_per_channel(result, gradient, gradient.dtype):
        return
    origin = flow[position].origin
    partial_sums = flow.new_matrix(*partial_sums_shape(gradient.sizes, flow.device))
    finish = call(sum_partial, origin, creates=[result], partial_sums=partial_sums, results=[result])
    if activation := match_activation_backward(flow, gradient, position):
        fused = call(
            sum_rows,
            origin,
            creates=[gradient, partial_sums],
            gradients=[activation.grad_output],
            saved=activation.saved,
            activation=activation.function,
            preactivation_gradient=gradient,
            partial_sums=partial_sums,
        )
        if flow.merge([activation.position, position], activation.position, fused, *remaining, finish):
            return
    start = call(sum_rows, origin, creates=[partial_sums], gradients=[gradient], partial_sums=partial_sums)
    flow.merge([position], position, *remaining, start, finish)


RULES = (
    KernelRule({"convolution"}, _split_off_bias),
    KernelRule({"convolution_backward"}, _split_off_bias_gradient),
    KernelRule({"sum"}, _replace_sum_after_activation),
)
SUM_RULE = KernelRule({"sum"}, _replace_sum)
