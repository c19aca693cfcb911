"""Lanework's pooling operators, and which of PyTorch's calls they can stand in for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..device.torch_private import Operator
from ..tape.tape import Operation, View
from .flow import Flow, Position
from .rule import KernelRule
from .tiling import tiling_for
from .workarounds import AVG_POOL_GRADIENT_BUG

_own = torch.ops.lanework
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_WINDOW = 5


def window_of(
    arguments: Mapping[str, Any], sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> list[int] | None:
    """A call's window, stride, padding and whether padding counts, if it is square and its input channels-last."""
    size = arguments["kernel_size"]
    given = (size, arguments.get("stride") or size, arguments.get("padding", 0), arguments.get("dilation", 1))
    sides = [set(value) if isinstance(value, list | tuple) else {value} for value in given]
    if len(sizes) != 4 or strides[1] != 1 or min(sizes[1:]) < 2 or math.prod(sizes) >= 2**30 or dtype not in _DTYPES:
        return None
    if any(len(side) != 1 for side in sides) or arguments.get("divisor_override"):
        return None
    window, stride, padding, dilation = (side.pop() for side in sides)
    padded = int(arguments.get("count_include_pad", True))
    return [window, stride, padding, padded] if dilation == 1 and max(window, stride) <= _LARGEST_WINDOW else None


@torch.library.custom_op("lanework::max_pool", mutates_args=())
def max_pool(images: Tensor, sizes: Sequence[int], window: Sequence[int]) -> tuple[Tensor, Tensor]:
    result, winners = _empty(images, sizes), _empty(images, sizes, torch.uint8)
    _launch("pool", images, result, winners, window)
    return result, winners


@torch.library.custom_op("lanework::max_pool_backward", mutates_args=())
def max_pool_backward(gradient: Tensor, winners: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    winners = winners.contiguous(memory_format=torch.channels_last)
    return _launch("pool_backward", gradient, _empty(gradient, sizes), winners, window)


@torch.library.custom_op("lanework::average_pool", mutates_args=())
def average_pool(images: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    return _launch("pool", images, _empty(images, sizes), None, window)


@torch.library.custom_op("lanework::average_pool_backward", mutates_args=())
def average_pool_backward(gradient: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    return _launch("pool_backward", gradient, _empty(gradient, sizes), None, window)


max_pool.register_fake(lambda images, sizes, window: (_empty(images, sizes), _empty(images, sizes, torch.uint8)))
max_pool_backward.register_fake(lambda gradient, winners, sizes, window: _empty(gradient, sizes))
average_pool.register_fake(lambda images, sizes, window: _empty(images, sizes))
average_pool_backward.register_fake(lambda gradient, sizes, window: _empty(gradient, sizes))


def _own_call(operation: Operation, kernel: Operator, *winners: View) -> Operation | None:
    images, result = operation.argument("self"), operation.results[0]
    if not operation.allocates:
        return None
    window = window_of(operation.named_arguments(), images.sizes, images.strides, images.dtype)
    if not (window and result and result.strides[1] == 1):
        return None
    return replace(
        operation, operator=kernel, args=(operation.args[0], *winners, list(result.sizes), window), kwargs={}
    )


def _largest(flow: Flow, at: Position) -> None:
    """It saves each maximum's place in a form of its own, so it goes in only together with all that read that."""
    result, indices = flow[at].results
    if not (result and indices and (forward := _own_call(flow[at], _own.max_pool.default))):
        return
    winners = replace(result, buffer=indices.buffer, dtype=torch.uint8)
    calls = {at: replace(forward, results=(result, winners))}
    for reader in flow.users(indices)[1:]:
        backward = flow[reader]
        if flow.kind(reader) != "max_pool2d_with_indices_backward" or backward.argument("indices") != indices:
            return
        if not (own := _own_call(backward, _own.max_pool_backward.default, winners)):
            return
        calls[reader] = own
    if not flow.outlives_step(indices):
        flow.resize(winners)
        for position, own in calls.items():
            flow.put(position, own)


def _average(kernel: Operator, flow: Flow, at: Position) -> None:
    if own := _own_call(flow[at], kernel):
        flow.put(at, own)


RULES = (
    KernelRule({"max_pool2d_with_indices"}, _largest),
    KernelRule({"avg_pool2d"}, partial(_average, _own.average_pool.default)),
    KernelRule(
        {"avg_pool2d_backward"}, partial(_average, _own.average_pool_backward.default), fixes=AVG_POOL_GRADIENT_BUG
    ),
)


def _empty(like: Tensor, sizes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(sizes, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def _launch(kernel: str, source: Tensor, result: Tensor, winners: Tensor | None, window: Sequence[int]) -> Tensor:
    from . import pooling_triton

    _, channels, height, width = source.shape
    pitch = source.stride(3)  # A slice of a concatenation's gradient can be read where it lies.
    if (
        source.stride() != (height * width * pitch, 1, width * pitch, pitch)
        or source.numel() * pitch >= 2**31 * channels
    ):
        source, pitch = source.contiguous(memory_format=torch.channels_last), channels
    large, small = (source, result) if kernel == "pool" else (result, source)

    pixels, (size, stride, padding, padded) = result.numel() // channels, window
    if kernel == "pool_backward":  # It counts cells of the stride's size.
        pixels = len(result) * math.prod(math.ceil((side + padding % stride) / stride) for side in result.shape[2:])
    tiling = tiling_for("pooling" if kernel == "pool" else "pooling backward")
    tile = tiling.values // tiling.channels, tiling.channels
    programs = math.ceil(pixels / tile[0]) * math.ceil(channels / tile[1])
    getattr(pooling_triton, kernel)[(programs,)](
        *(source, result, result if winners is None else winners, pitch, channels, pixels),
        *(*large.shape[2:], *small.shape[2:], padding),
        *(size, stride, winners is not None, bool(padded), *tile),
        num_warps=tiling.warps,
    )
    return result
