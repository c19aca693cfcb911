"""Pooling over channels-last images. A program takes a tile of pixels by channels, and visits their windows.

Sums run in PyTorch's order and round where it does, so the results are meant to be the same to the last bit.
"""

import triton
import triton.language as tl

# Sizes stay arguments, so that one compiled kernel serves every layer with the same window.
_SIZES = ["pixels", "height", "width", "rows", "columns", "padding"]


@triton.jit
def _tile(
    pixels: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    across = tl.cdiv(channels, CHANNELS)
    pixel = (tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = (pixel < pixels) & (channel < channels)
    return (
        pixel * channels + channel,
        pixel // (height * width),
        pixel // width % height,
        pixel % width,
        channel,
        inside,
    )


@triton.jit
def _covered(
    start: tl.tensor, size: tl.tensor, padding: tl.tensor, WINDOW: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """How many places of a window count towards its average, along one side."""
    if PADDED:
        return tl.minimum(start + WINDOW, size + padding) - start
    return tl.minimum(start + WINDOW, size) - tl.maximum(start, 0)


@triton.jit(do_not_specialize=_SIZES)
def pool(
    source: tl.tensor,
    result: tl.tensor,
    winners: tl.tensor,
    pitch: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padding: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    MAXIMUM: tl.constexpr,
    PADDED: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`winners` gets each maximum's place in its window, in one byte where PyTorch takes eight."""
    at, image, row, column, channel, inside = _tile(pixels, channels, rows, columns, PIXELS, CHANNELS)
    top, left = row * STRIDE - padding, column * STRIDE - padding
    value = tl.full((PIXELS, CHANNELS), float("-inf") if MAXIMUM else 0.0, tl.float32)
    winner = tl.zeros((PIXELS, CHANNELS), tl.int32) + tl.maximum(-top, 0) * WINDOW + tl.maximum(-left, 0)
    for place in tl.static_range(WINDOW * WINDOW):
        y, x = top + place // WINDOW, left + place % WINDOW
        valid = inside & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        address = source + ((image * height + y) * width + x) * pitch + channel
        seen = tl.load(address, valid, float("-inf") if MAXIMUM else 0.0).to(tl.float32)
        if MAXIMUM:
            better = (seen > value) | (seen != seen)
            value, winner = tl.where(better, seen, value), tl.where(better, place, winner)
        else:
            value += seen
    if MAXIMUM:
        tl.store(winners + at, winner.to(tl.uint8), inside)
    else:
        count = _covered(top, height, padding, WINDOW, PADDED) * _covered(left, width, padding, WINDOW, PADDED)
        value = tl.math.div_rn(value, count.to(tl.float32))
    tl.store(result + at, value.to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=_SIZES)
def pool_backward(
    source: tl.tensor,
    result: tl.tensor,
    winners: tl.tensor,
    pitch: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padding: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    MAXIMUM: tl.constexpr,
    PADDED: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each input pixel gathers from the windows that hold it, so nothing needs an atomic addition.

    The same windows reach a whole cell of STRIDE × STRIDE pixels, so `pixels` counts cells, and each is loaded once.
    """
    tall, wide = tl.cdiv(height + padding % STRIDE, STRIDE), tl.cdiv(width + padding % STRIDE, STRIDE)
    _, image, down, across, channel, inside = _tile(pixels, channels, tall, wide, PIXELS, CHANNELS)
    down, across = down + padding // STRIDE, across + padding // STRIDE  # Past the cells that are all padding.
    REACH: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE
    windows = ()
    for window in tl.static_range(REACH * REACH):
        row, column = down - (REACH - 1) + window // REACH, across - (REACH - 1) + window % REACH
        valid = inside & (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        pixel = (image * rows + row) * columns + column
        share = tl.load(source + pixel * pitch + channel, valid, 0.0).to(tl.float32)
        if MAXIMUM:
            windows += ((share, tl.load(winners + pixel * channels + channel, valid, 0).to(tl.int32)),)  # type: ignore[assignment]
        else:
            top, left = row * STRIDE - padding, column * STRIDE - padding
            count = _covered(top, height, padding, WINDOW, PADDED) * _covered(left, width, padding, WINDOW, PADDED)
            windows += ((_divided(share, tl.maximum(count, 1).to(tl.float32), result.dtype.element_ty), count),)  # type: ignore[assignment]
    for spot in tl.static_range(STRIDE * STRIDE):
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for window in tl.static_range(REACH * REACH):
            total = _gathered(
                total,
                windows[window],
                (REACH - 1 - window // REACH) * STRIDE + spot // STRIDE,
                (REACH - 1 - window % REACH) * STRIDE + spot % STRIDE,
                WINDOW,
                MAXIMUM,
            )
        y, x = down * STRIDE + spot // STRIDE - padding, across * STRIDE + spot % STRIDE - padding
        valid = inside & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        tl.store(
            result + ((image * height + y) * width + x) * channels + channel, total.to(result.dtype.element_ty), valid
        )


@triton.jit
def _divided(share: tl.tensor, divisor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounded to bf16's 8 bits, a product with the reciprocal is the exact quotient, and far quicker."""
    quotient = share * (1 / divisor) if dtype == tl.bfloat16 else tl.math.div_rn(share, divisor)
    return quotient.to(dtype).to(tl.float32)


@triton.jit
def _gathered(
    total: tl.tensor, window: tl.tuple, Y: tl.constexpr, X: tl.constexpr, WINDOW: tl.constexpr, MAXIMUM: tl.constexpr
) -> tl.tensor:
    """Add a window's share, for the pixel at Y and X from its corner."""
    if Y < WINDOW and X < WINDOW:
        total = tl.where(window[1] == Y * WINDOW + X, total + window[0], total) if MAXIMUM else total + window[0]
    return total
