"""Depthwise convolutions, in which each channel has its own filter, and both of their gradients.

They cannot use the tensor cores, so what counts is how often a loaded value is reused. Each thread computes a strip of
neighbouring pixels for a few channels, so one loaded row of the input serves every window in the strip.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ...tape.work import flops
from .. import launching
from ..flow import Flow, Position
from ..layouts import is_channels_last_16_bit
from ..rule import KernelRule, OwnKernel, call, kernel
from ..tiling import Tiling, tiling_for

_aten = torch.ops.aten
_MAX_WINDOW = 7  # The weight gradient keeps a sum in a register for each tap of the window.
_MAX_STRIDE = 2
_REDUCE_BLOCK_CHANNELS = 32


class DepthwiseWindow(NamedTuple):
    size: int
    stride: int
    padding: int


@dataclass(frozen=True)
class _Strips:
    """How images are divided into strips of pixels, and those into tiles."""

    channel_tiles: int
    strip_tiles: int
    arguments: dict[str, Any]  # The keyword arguments that describe this to a Triton kernel.


def _divide_into_strips(images: Tensor, window: DepthwiseWindow, tiling: Tiling, multiple_of: int = 1) -> _Strips:
    """Cut each row of pixels into strips of about equal length, rounded up to a multiple of `multiple_of`."""
    batch, channels, height, width = images.shape
    strips_per_row = math.ceil(width / tiling.pixels)
    pixels = multiple_of * math.ceil(width / strips_per_row / multiple_of)
    strips = batch * height * math.ceil(width / pixels)
    arguments = {
        "n_strips": strips,
        "n_channels": channels,
        "WINDOW": window.size,
        "STRIDE": window.stride,
        "PADDING": window.padding,
        "STRIP_PIXELS": pixels,
        "BLOCK_STRIPS": tiling.rows,
        "BLOCK_CHANNELS": tiling.channels,
        "VECTOR": math.gcd(8, channels),
        "num_warps": tiling.warps,
    }
    return _Strips(math.ceil(channels / tiling.channels), math.ceil(strips / tiling.rows), arguments)


@kernel("taps")
def transpose_taps(weight: Tensor, taps: Tensor) -> None:
    """Copy the weight into `taps`, which is fp32 and has a row of channels for each tap of the window."""
    taps.view(*weight.shape[2:], -1).copy_(weight[:, 0].permute(1, 2, 0))


@kernel("result")
def depthwise_convolution(source: Tensor, taps: Tensor, window: DepthwiseWindow, result: Tensor) -> None:
    strips = _divide_into_strips(result, window, tiling_for("depthwise", window.size))
    _convolve(source, taps, result, strips, backward=False)


@kernel("result")
def depthwise_input_gradient(gradient: Tensor, taps: Tensor, window: DepthwiseWindow, result: Tensor) -> None:
    tiling = tiling_for("depthwise backward", window.size)
    _convolve(gradient, taps, result, _divide_into_strips(result, window, tiling, window.stride), backward=True)


def _convolve(source: Tensor, taps: Tensor, result: Tensor, strips: _Strips, *, backward: bool) -> None:
    from . import depthwise_triton

    depthwise_triton.depthwise_convolution[(strips.channel_tiles * strips.strip_tiles,)](
        X_ptr=source,
        Taps_ptr=taps,
        Y_ptr=result,
        y_height=result.shape[2],
        y_width=result.shape[3],
        x_height=source.shape[2],
        x_width=source.shape[3],
        BACKWARD=backward,
        **strips.arguments,
    )


@kernel("result")
def depthwise_weight_gradient(gradient: Tensor, source: Tensor, window: DepthwiseWindow, result: Tensor) -> None:
    from . import depthwise_triton

    channels = len(result)
    tiling = tiling_for("depthwise weight gradient", window.size)
    strips = _divide_into_strips(gradient, window, tiling)
    limit = max(int(tiling.reduce_per_sm * launching.sm_count(result.device)) // strips.channel_tiles, 1)
    parts = launching.balanced_program_count(strips.strip_tiles, limit)
    partial_sums = result.new_empty(window.size**2, parts, channels, dtype=torch.float32)
    depthwise_triton.depthwise_wgrad[strips.channel_tiles, parts](
        dY_ptr=gradient,
        X_ptr=source,
        Partial_ptr=partial_sums,
        y_height=gradient.shape[2],
        y_width=gradient.shape[3],
        x_height=source.shape[2],
        x_width=source.shape[3],
        **strips.arguments,
    )
    depthwise_triton.reduce_depthwise_wgrad[math.ceil(channels / _REDUCE_BLOCK_CHANNELS), window.size, window.size](
        Partial_ptr=partial_sums,
        dW_ptr=result,
        n_parts=parts,
        n_channels=channels,
        channel_stride=result.stride(0),
        row_stride=result.stride(2),
        col_stride=result.stride(3),
        BLOCK_CHANNELS=_REDUCE_BLOCK_CHANNELS,
    )


def _supported_window(operation: Operation, *other_images: View) -> DepthwiseWindow | None:
    """Return the window of a square depthwise convolution, if its input and these images are 16-bit channels-last."""
    named = operation.named_arguments()
    source, weight = named["input"], named["weight"]
    if len(source.sizes) != 4 or named["transposed"] or not named["groups"] == source.sizes[1] == weight.sizes[0]:
        return None
    if not all(map(is_channels_last_16_bit, (source, *other_images))):
        return None
    pairs = (weight.sizes[2:], named["stride"], named["padding"], named["dilation"])
    if any(len(set(pair)) != 1 for pair in pairs):
        return None
    size, stride, padding, dilation = (pair[0] for pair in pairs)
    if dilation != 1 or stride > _MAX_STRIDE or not 2 <= size <= _MAX_WINDOW or padding >= size:
        return None
    return DepthwiseWindow(size, stride, padding)


def _get_taps(flow: Flow, position: Position) -> tuple[View, list[Operation]]:
    """Return the transposed weight, and the operations that compute it. There are none if the forward pass did."""
    weight = flow[position].argument("weight")
    for earlier in flow.earlier_calls(transpose_taps, weight, position):
        return earlier.argument("taps"), []
    channels = weight.sizes[0]
    taps = flow.new_matrix(weight.count // channels, channels)
    return taps, [call(transpose_taps, flow[position].origin, creates=[taps], weight=weight, taps=taps)]


def _replace_forward(flow: Flow, position: Position) -> None:
    convolution = flow[position]
    if convolution.operator != _aten.convolution.default or convolution.argument("bias"):
        return
    result = flow.result(position)
    if window := _supported_window(convolution, result):
        taps, transposing = _get_taps(flow, position)
        operator = replace(depthwise_convolution, flops=flops(convolution))
        source = convolution.args[0]
        own = call(operator, convolution.origin, [result], source=source, taps=taps, window=window, result=result)
        flow.merge([position], position, *transposing, own)


def _replace_backward(flow: Flow, position: Position) -> None:
    backward = flow[position]
    if backward.operator != _aten.convolution_backward.default:
        return
    needs_input, needs_weight, needs_bias = backward.argument("output_mask")
    gradient, source = backward.args[:2]
    input_gradient = backward.results[0] if needs_input else None
    weight_gradient = backward.results[1] if needs_weight else None
    window = _supported_window(backward, gradient, *filter(None, [input_gradient]))
    if needs_bias or not window:
        return

    def gradient_call(operator: OwnKernel, result: View, **arguments: View) -> Operation:
        counted = replace(operator, flops=flops(backward) // (needs_input + needs_weight))
        return call(counted, backward.origin, [result], gradient=gradient, window=window, result=result, **arguments)

    operations: list[Operation] = []
    if input_gradient:
        taps, transposing = _get_taps(flow, position)
        operations += [*transposing, gradient_call(depthwise_input_gradient, input_gradient, taps=taps)]
    if weight_gradient:
        operations.append(gradient_call(depthwise_weight_gradient, weight_gradient, source=source))
    flow.merge([position], position, *operations)


RULES = (KernelRule({"convolution"}, _replace_forward), KernelRule({"convolution_backward"}, _replace_backward))
