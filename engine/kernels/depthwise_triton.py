"""Depthwise convolutions over channels-last images.

A tile is STRIPS × CHANNELS, and a tuple of PIXELS such tiles holds the strips' pixels from left to right. Strips are
numbered down the image first, so that a program's windows overlap, and it finds most of what it loads in L1.
"""

import triton
import triton.language as tl

_SIZES = ["height", "width", "source_height", "source_width", "strips", "channels"]


@triton.jit
def _strips(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, PIXELS: tl.constexpr, STRIPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each one's number, image, row and first column."""
    strip, across = tile * STRIPS + tl.arange(0, STRIPS)[:, None], tl.cdiv(width, PIXELS)
    return strip, strip // height // across, strip % height, strip // height % across * PIXELS


@triton.jit
def _load_row(
    start: tl.tensor, pitch: tl.tensor, x: tl.tensor, width: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """`start` points at column `x`. Beyond the image's sides are zeros."""
    values = ()
    for step in tl.static_range(COUNT):
        within = (x + step).to(tl.uint32) < width.to(tl.uint32)
        values += (tl.load(start, inside & within, 0.0).to(tl.float32),)
        start += pitch
    return values


@triton.jit
def _add_row(
    sums: tl.tuple,
    values: tl.tuple,
    weights: tl.tuple,
    STRIDE: tl.constexpr,
    REACH: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:
    """Forward, each window starts STRIDE values after the last. Backward, only every STRIDE-th tap meets one."""
    added = ()
    for pixel in tl.static_range(len(sums)):
        total = sums[pixel]
        for tap in tl.static_range(len(weights)):
            if not BACKWARD:
                total = tl.fma(values[pixel * STRIDE + tap], weights[tap], total)
            elif (pixel + REACH - tap) % STRIDE == 0:
                total = tl.fma(values[(pixel + REACH - tap) // STRIDE], weights[tap], total)
        added += (total,)
    return added


@triton.jit
def _zeros(COUNT: tl.constexpr, STRIPS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    zeros = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros((STRIPS, CHANNELS), tl.float32),)
    return zeros


@triton.jit
def _load_taps(start: tl.tensor, pitch: tl.tensor, inside: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    weights = ()
    for _ in tl.static_range(WINDOW):
        weights += (tl.load(start, inside, 0.0),)
        start += pitch
    return weights


@triton.jit(do_not_specialize=_SIZES)
def depthwise_convolution(
    source: tl.tensor,
    taps: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    strips: tl.tensor,
    channels: tl.tensor,
    BACKWARD: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    PIXELS: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """BACKWARD, `source` is the gradient of the convolution's result, and `result` that of its input."""
    channels = channels // VECTOR * VECTOR  # Knowing a multiple, Triton loads several values at once.
    columns = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    strip, image, y, x = _strips(tl.program_id(0) // columns, height, width, PIXELS, STRIPS)
    live = (strip < strips) & (channel < channels)
    LEFT: tl.constexpr = (
        WINDOW - 1 - PADDING + STRIDE - 1
    ) // STRIDE  # Backward, so many values lie before a strip's own.
    REACH: tl.constexpr = PADDING + LEFT * STRIDE
    COUNT: tl.constexpr = (PIXELS - 1 + REACH) // STRIDE + 1 if BACKWARD else (PIXELS - 1) * STRIDE + WINDOW
    ROWS: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE if BACKWARD else WINDOW
    source_x = x // STRIDE - LEFT if BACKWARD else x * STRIDE - PADDING
    sums = _zeros(PIXELS, STRIPS, CHANNELS)
    for step in range(ROWS):
        if BACKWARD:
            row, source_y = (y + PADDING) % STRIDE + step * STRIDE, (y + PADDING) // STRIDE - step
        else:
            row, source_y = step + 0 * y, y * STRIDE - PADDING + step
        inside = live & (row < WINDOW) & (source_y >= 0) & (source_y < source_height)
        start = source + (((image * source_height + source_y) * source_width + source_x) * channels + channel)
        values = _load_row(start, channels, source_x, source_width, inside, COUNT)
        weights = _load_taps(taps + (row * WINDOW * channels + channel), channels, inside, WINDOW)
        sums = _add_row(sums, values, weights, STRIDE, REACH, BACKWARD)
    result += ((image * height + y) * width + x) * channels + channel
    for pixel in tl.static_range(PIXELS):
        tl.store(result, sums[pixel].to(result.dtype.element_ty), live & (x + pixel < width))
        result += channels


@triton.jit
def _add_products(
    sums: tl.tuple,
    gradients: tl.tuple,
    source: tl.tensor,
    place: tl.tuple,
    sizes: tl.tuple,
    live: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """`source` points at `place`, which is the corner of the strip's first window."""
    y, x = place
    height, width, channels = sizes
    added = ()
    for row in tl.static_range(WINDOW):
        inside = live & (y + row >= 0) & (y + row < height)
        start = source + row * width * channels
        values = _load_row(start, channels, x, width, inside, (len(gradients) - 1) * STRIDE + WINDOW)
        for tap in tl.static_range(WINDOW):
            total = sums[row * WINDOW + tap]
            for pixel in tl.static_range(len(gradients)):
                total = tl.fma(values[pixel * STRIDE + tap], gradients[pixel], total)
            added += (total,)
    return added


@triton.jit(do_not_specialize=_SIZES)
def depthwise_wgrad(
    gradient: tl.tensor,
    source: tl.tensor,
    partial: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    strips: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    PIXELS: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each program sums a run of tiles into its own row of `partial`, which is [taps, programs, channels]."""
    channels = channels // VECTOR * VECTOR
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    part, parts = tl.program_id(1), tl.num_programs(1)
    each = tl.cdiv(tl.cdiv(strips, STRIPS), parts)
    sums = _zeros(WINDOW * WINDOW, STRIPS, CHANNELS)
    for tile in range(part * each, (part + 1) * each):
        strip, image, y, x = _strips(tile, height, width, PIXELS, STRIPS)
        live = (strip < strips) & (channel < channels)
        start = gradient + (((image * height + y) * width + x) * channels + channel)
        gradients = _load_row(start, channels, x, width, live, PIXELS)
        top, left = y * STRIDE - PADDING, x * STRIDE - PADDING
        corner = source + (((image * source_height + top) * source_width + left) * channels + channel)
        sizes = source_height, source_width, channels
        sums = _add_products(sums, gradients, corner, (top, left), sizes, live, WINDOW, STRIDE)
    for tap in tl.static_range(WINDOW * WINDOW):
        total = tl.sum(sums[tap], 0, keep_dims=True)
        tl.store(partial + ((tap * parts + part) * channels + channel), total, channel < channels)


@triton.jit(do_not_specialize=["parts", "channels", "by_channel", "by_row", "by_column"])
def reduce_depthwise_wgrad(
    partial: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    by_channel: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    channel, row, column = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1), tl.program_id(2)
    partial += (row * tl.num_programs(2) + column) * parts * channels + channel[None, :]
    sums = tl.zeros((64, CHANNELS), tl.float32)
    for start in range(0, parts, 64):
        part = start + tl.arange(0, 64)[:, None]
        sums += tl.load(partial + part * channels, (part < parts) & (channel < channels)[None, :], 0.0)
    place = channel * by_channel + row * by_row + column * by_column
    tl.store(result + place, tl.sum(sums, 0).to(result.dtype.element_ty), channel < channels)
