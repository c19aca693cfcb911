"""A convolution of images with few channels, as a matrix product. See stem.py for the layout."""

import triton
import triton.language as tl

from .activations_triton import activated


@triton.jit
def copy_padded(
    source: tl.tensor,
    result: tl.tensor,
    pixels: tl.tensor,
    SIZES: tl.constexpr,
    STRIDES: tl.constexpr,
    PADDED: tl.constexpr,
    BEFORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = tl.arange(0, 4)[None, :]
    y, x = pixel // PADDED[1] % PADDED[0] - BEFORE[0], pixel % PADDED[1] - BEFORE[1]
    inside = (pixel < pixels) & (y >= 0) & (y < SIZES[2]) & (x >= 0) & (x < SIZES[3]) & (channel < SIZES[1])
    at = pixel // (PADDED[0] * PADDED[1]) * STRIDES[0] + channel * STRIDES[1] + y * STRIDES[2] + x * STRIDES[3]
    tl.store(result + pixel * 4 + channel, tl.load(source + at, inside, 0.0), pixel < pixels)


@triton.jit
def _patches(
    padded: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    TALL: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """For each output pixel, the TALL runs of values under its window."""
    image, y, x = pixel // (OUTPUT[0] * OUTPUT[1]), pixel // OUTPUT[1] % OUTPUT[0], pixel % OUTPUT[1]
    corner = (image * PADDED[0] + y * STRIDE[0]) * (4 * PADDED[1]) + x * (4 * STRIDE[1])
    depth = tl.arange(0, DEPTH)
    at = corner[:, None] + (depth // RUN * (4 * PADDED[1]) + depth % RUN)[None, :]
    return tl.load(padded + at, (pixel < pixels)[:, None] & (depth < TALL * RUN)[None, :], 0.0)


@triton.jit
def stem_convolution(
    padded: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    result: tl.tensor,
    pixels: tl.tensor,
    ACTIVATION: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    TALL: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    FILTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channel = tl.arange(0, WIDTH)[None, :]
    weight = tl.load(weights + channel * DEPTH + tl.arange(0, DEPTH)[:, None], channel < FILTERS, 0.0)
    if biases is not None:
        bias = tl.load(biases + channel, channel < FILTERS).to(tl.float32)
    for index in tl.range(tl.program_id(0), tl.cdiv(pixels, PIXELS), tl.num_programs(0), num_stages=STAGES):
        pixel = index * PIXELS + tl.arange(0, PIXELS)
        value = tl.dot(_patches(padded, pixel, pixels, PADDED, OUTPUT, STRIDE, TALL, RUN, DEPTH), weight)
        if biases is not None:
            value = activated(value + bias, ACTIVATION)
        inside = (pixel < pixels)[:, None] & (channel < FILTERS)
        tl.store(result + pixel[:, None] * FILTERS + channel, value.to(result.dtype.element_ty), inside)


@triton.jit
def stem_wgrad(
    padded: tl.tensor,
    gradients: tl.tensor,
    partial: tl.tensor,
    pixels: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    TALL: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    FILTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channel = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((DEPTH, WIDTH), tl.float32)
    for index in tl.range(tl.program_id(0), tl.cdiv(pixels, PIXELS), tl.num_programs(0), num_stages=STAGES):
        pixel = index * PIXELS + tl.arange(0, PIXELS)
        patches = _patches(padded, pixel, pixels, PADDED, OUTPUT, STRIDE, TALL, RUN, DEPTH)
        inside = (pixel < pixels)[:, None] & (channel < FILTERS)
        total = tl.dot(tl.trans(patches), tl.load(gradients + pixel[:, None] * FILTERS + channel, inside, 0.0), total)
    depth = tl.arange(0, DEPTH)[:, None]
    tl.store(partial + (depth * tl.num_programs(0) + tl.program_id(0)) * WIDTH + channel, total, depth < TALL * RUN)


@triton.jit
def reduce_stem_wgrad(
    partial: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    STRIDES: tl.constexpr,
    RUN: tl.constexpr,
    FILTERS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program adds up one place of the window, for one channel of the images and all filters."""
    colour, y, x, channel = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, WIDTH)
    total = tl.zeros((128, WIDTH), tl.float32)
    for first in range(0, parts, 128):
        part = (first + tl.arange(0, 128))[:, None]
        total += tl.load(
            partial + ((y * RUN + x * 4 + colour) * parts + part) * WIDTH + channel[None, :], part < parts, 0.0
        )
    at = channel * STRIDES[0] + colour * STRIDES[1] + y * STRIDES[2] + x * STRIDES[3]
    tl.store(result + at, tl.sum(total, 0).to(result.dtype.element_ty), channel < FILTERS)
