"""Depthwise convolutions, in which each channel has a window of its own, and both their gradients.

They give the tensor cores nothing to do, so what counts is how often a loaded value is used. Each thread works out a
strip of neighbouring pixels for a few channels, and one row of the input then serves every window in the strip.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from ..tape.work import flops
from .channels import is_dense_and_narrow, programs_for, sm_count
from .flow import Flow, Position
from .rule import Kernel, KernelRule, call, kernel
from .tiling import Work, tiling_for

_aten = torch.ops.aten
_LARGEST_WINDOW = 7  # The weight gradient keeps a sum in a register for each place in the window.
_FINAL_CHANNELS = 32


class Window(NamedTuple):
    size: int
    stride: int
    padding: int


@kernel("taps")
def transpose_taps(weight: Tensor, taps: Tensor) -> None:
    """`taps` has a row of channels for each place in the window, in fp32."""
    taps.view(*weight.shape[2:], -1).copy_(weight[:, 0].permute(1, 2, 0))


@kernel("result")
def depthwise_convolution(source: Tensor, taps: Tensor, window: Window, result: Tensor) -> None:
    _slide("depthwise", source, taps, window, result)


@kernel("result")
def depthwise_input_gradient(gradient: Tensor, taps: Tensor, window: Window, result: Tensor) -> None:
    _slide("depthwise backward", gradient, taps, window, result)


@kernel("result")
def depthwise_weight_gradient(gradient: Tensor, source: Tensor, window: Window, result: Tensor) -> None:
    from . import depthwise_triton

    channels, tiling = len(result), tiling_for("depthwise weight gradient", window.size)
    columns, tiles, arguments = _cut("depthwise weight gradient", gradient, window, 1)
    most = max(int(tiling.summing * sm_count(result.device)) // columns, 1)
    parts = programs_for(tiles, most)
    partial = result.new_empty(window.size**2, parts, channels, dtype=torch.float32)
    depthwise_triton.depthwise_wgrad[columns, parts](
        gradient, source, partial, *gradient.shape[2:], *source.shape[2:], **arguments
    )
    depthwise_triton.reduce_depthwise_wgrad[math.ceil(channels / _FINAL_CHANNELS), window.size, window.size](
        partial, result, parts, channels, result.stride(0), *result.stride()[2:], _FINAL_CHANNELS
    )


def _slide(work: Work, source: Tensor, taps: Tensor, window: Window, result: Tensor) -> None:
    from . import depthwise_triton

    backward = work == "depthwise backward"
    columns, tiles, arguments = _cut(work, result, window, window.stride if backward else 1)
    depthwise_triton.depthwise_convolution[(columns * tiles,)](
        source, taps, result, *result.shape[2:], *source.shape[2:], BACKWARD=backward, **arguments
    )


def _cut(work: Work, images: Tensor, window: Window, multiple: int) -> tuple[int, int, dict[str, Any]]:
    """Into so many tiles of channels, and so many tiles of strips. A row's strips are about equally long."""
    tiling, (count, channels, height, width) = tiling_for(work, window.size), images.shape
    pixels = multiple * math.ceil(width / math.ceil(width / tiling.pixels) / multiple)
    strips, at_once = count * height * math.ceil(width / pixels), tiling.values // tiling.channels
    arguments = {"strips": strips, "channels": channels, "WINDOW": window.size, "STRIDE": window.stride}
    arguments |= {"PADDING": window.padding, "PIXELS": pixels, "STRIPS": at_once, "CHANNELS": tiling.channels}
    arguments |= {"VECTOR": math.gcd(8, channels), "num_warps": tiling.warps}
    return math.ceil(channels / tiling.channels), math.ceil(strips / at_once), arguments


def _window_of(operation: Operation, *others: View | None) -> Window | None:
    """If it is square, and all the images are channels-last in 16 bits."""
    named = operation.named_arguments()
    source, weight = named["input"], named["weight"]
    if len(source.sizes) != 4 or named["transposed"] or not (named["groups"] == source.sizes[1] == weight.sizes[0]):
        return None
    if not all(map(is_dense_and_narrow, (source, *others))):
        return None
    sides = [set(side) for side in (weight.sizes[2:], named["stride"], named["padding"], named["dilation"])]
    if any(len(side) != 1 for side in sides):
        return None
    size, stride, padding, dilation = (side.pop() for side in sides)
    covered = dilation == 1 and stride <= 2 <= size <= _LARGEST_WINDOW and padding < size
    return Window(size, stride, padding) if covered else None


def _taps(flow: Flow, at: Position) -> tuple[View, list[Operation]]:
    """The transposed weight, and the operation that makes it, unless the forward pass has already."""
    weight = flow[at].argument("weight")
    for known in flow.earlier_calls(transpose_taps, weight, at):
        return known.args[-1], []
    channels = weight.sizes[0]
    taps = flow.new_view((weight.count // channels, channels), (channels, 1), torch.float32)
    return taps, [call(transpose_taps, flow[at].origin, [taps], weight=weight, taps=taps)]


def _own(routine: Kernel, whole: Operation, passes: int, result: View, **arguments: Any) -> Operation:
    counted = replace(routine, flops=flops(whole) // passes)
    return call(counted, whole.origin, [result], **arguments, result=result)


def _forward(flow: Flow, at: Position) -> None:
    """Inductor, or the rule for biases, has taken the bias out."""
    whole, result = flow[at], flow[at].results[0]
    plain = whole.operator == _aten.convolution.default and not whole.argument("bias")
    if plain and result and (window := _window_of(whole, result)):
        taps, transposing = _taps(flow, at)
        own = _own(depthwise_convolution, whole, 1, result, source=whole.args[0], taps=taps, window=window)
        flow.merge([at], at, *transposing, own)


def _backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.convolution_backward.default or whole.args[-1][2]:
        return
    (gradient, source), wanted, operations = whole.args[:2], whole.args[-1], list[Operation]()
    for_input, for_weight = (result if want else None for result, want in zip(whole.results, wanted[:2], strict=False))
    if not (window := _window_of(whole, gradient, *filter(None, [for_input]))):
        return
    shared = {"gradient": gradient, "window": window}
    if for_input:
        taps, operations = _taps(flow, at)
        operations.append(_own(depthwise_input_gradient, whole, sum(wanted), for_input, **shared, taps=taps))
    if for_weight:
        operations.append(_own(depthwise_weight_gradient, whole, sum(wanted), for_weight, **shared, source=source))
    flow.merge([at], at, *operations)


RULES = (KernelRule({"convolution"}, _forward), KernelRule({"convolution_backward"}, _backward))
