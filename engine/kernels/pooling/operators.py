"""Lanework's pooling operators. Each takes its result's sizes, and a `window` with the fields of PoolWindow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tiling import tiling_for


class PoolWindow(NamedTuple):
    """A square window. A custom operator receives it as a list of integers."""

    size: int
    stride: int
    padding: int
    count_include_pad: int


@torch.library.custom_op("lanework::max_pool", mutates_args=())
def max_pool(images: Tensor, sizes: Sequence[int], window: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the maxima, and the index of each within its window, in one byte where PyTorch uses eight."""
    result = _empty(images, sizes)
    indices = _empty(images, sizes, torch.uint8)
    _launch(images, result, indices, PoolWindow(*window), backward=False)
    return result, indices


@torch.library.custom_op("lanework::max_pool_backward", mutates_args=())
def max_pool_backward(gradient: Tensor, indices: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    indices = indices.contiguous(memory_format=torch.channels_last)
    result = _empty(gradient, sizes)
    _launch(gradient, result, indices, PoolWindow(*window), backward=True)
    return result


@torch.library.custom_op("lanework::average_pool", mutates_args=())
def average_pool(images: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    result = _empty(images, sizes)
    _launch(images, result, None, PoolWindow(*window), backward=False)
    return result


@torch.library.custom_op("lanework::average_pool_backward", mutates_args=())
def average_pool_backward(gradient: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    result = _empty(gradient, sizes)
    _launch(gradient, result, None, PoolWindow(*window), backward=True)
    return result


max_pool.register_fake(lambda images, sizes, window: (_empty(images, sizes), _empty(images, sizes, torch.uint8)))
max_pool_backward.register_fake(lambda gradient, indices, sizes, window: _empty(gradient, sizes))
average_pool.register_fake(lambda images, sizes, window: _empty(images, sizes))
average_pool_backward.register_fake(lambda gradient, sizes, window: _empty(gradient, sizes))


def _empty(like: Tensor, sizes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(sizes, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def _launch(source: Tensor, result: Tensor, indices: Tensor | None, window: PoolWindow, *, backward: bool) -> None:
    """Launch either pass. It is max pooling if there are `indices`, and average pooling otherwise."""
    from . import pooling_triton

    _, channels, height, width = source.shape
    pixel_stride = source.stride(3)  # A slice of a concatenation's gradient can be read without a copy.
    evenly_spaced = source.stride() == (height * width * pixel_stride, 1, width * pixel_stride, pixel_stride)
    fits_32_bits = source.numel() * pixel_stride < 2**31 * channels
    if not evenly_spaced or not fits_32_bits:
        source = source.contiguous(memory_format=torch.channels_last)
        pixel_stride = channels

    if backward:
        triton_kernel, tiling = pooling_triton.pool_backward, tiling_for("pooling backward")
        unpooled, pooled = result, source
        cells = [math.ceil((side + window.padding % window.stride) / window.stride) for side in result.shape[2:]]
        positions = len(result) * math.prod(cells)
    else:
        triton_kernel, tiling = pooling_triton.pool, tiling_for("pooling")
        unpooled, pooled = source, result
        positions = result.numel() // channels
    triton_kernel[(math.ceil(positions / tiling.rows) * math.ceil(channels / tiling.channels),)](
        source,
        result,
        Indices_ptr=result if indices is None else indices,  # Average pooling does not use it.
        pixel_stride=pixel_stride,
        n_channels=channels,
        n_positions=positions,
        x_height=unpooled.shape[2],
        x_width=unpooled.shape[3],
        y_height=pooled.shape[2],
        y_width=pooled.shape[3],
        padding=window.padding,
        WINDOW=window.size,
        STRIDE=window.stride,
        IS_MAX=indices is not None,
        COUNT_PAD=bool(window.count_include_pad),
        BLOCK_POSITIONS=tiling.rows,
        BLOCK_CHANNELS=tiling.channels,
        num_warps=tiling.warps,
    )
