"""Depthwise convolutions over channels-last images.

A strip is STRIP_PIXELS neighbouring pixels of one row. A tile is BLOCK_STRIPS × BLOCK_CHANNELS, and a tuple of tiles
holds the strips' pixels from left to right. Strips are numbered down the image first, so a program's windows overlap,
and it finds most of what it loads in L1.
"""

import triton
import triton.language as tl

# Triton does not specialise on these, so that one compiled kernel serves many layers.
_SIZES = ["y_height", "y_width", "x_height", "x_width", "n_strips", "n_channels"]


@triton.jit
def _strips(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, STRIP_PIXELS: tl.constexpr, BLOCK_STRIPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the number, image, row and first column of each strip in a tile."""
    strip = tile * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)[:, None]
    per_row = tl.cdiv(width, STRIP_PIXELS)
    return strip, strip // height // per_row, strip % height, strip // height % per_row * STRIP_PIXELS


@triton.jit
def _load_row(
    ptrs: tl.tensor, n_channels: tl.tensor, col: tl.tensor, width: tl.tensor, mask: tl.tensor, N_PIXELS: tl.constexpr
) -> tl.tuple:
    """Load N_PIXELS pixels of a row, from column `col`, where `ptrs` point. Pixels outside the image are zero."""
    pixels = ()
    for step in tl.static_range(N_PIXELS):
        in_image = (col + step).to(tl.uint32) < width.to(tl.uint32)  # Unsigned, so a negative column fails too.
        pixels += (tl.load(ptrs, mask & in_image, 0.0).to(tl.float32),)
        ptrs += n_channels
    return pixels


@triton.jit
def _add_row(
    sums: tl.tuple,
    inputs: tl.tuple,
    weights: tl.tuple,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:
    """Return the strip's sums, with one row of the window added.

    Forward, each window starts STRIDE inputs after the last. Backward, only every STRIDE-th tap meets an input.
    """
    new_sums = ()
    for pixel in tl.static_range(len(sums)):
        total = sums[pixel]
        for tap in tl.static_range(len(weights)):
            if not BACKWARD:
                total = tl.fma(inputs[pixel * STRIDE + tap], weights[tap], total)
            elif (pixel + OFFSET - tap) % STRIDE == 0:
                total = tl.fma(inputs[(pixel + OFFSET - tap) // STRIDE], weights[tap], total)
        new_sums += (total,)
    return new_sums


@triton.jit
def _zeros(N_TILES: tl.constexpr, BLOCK_STRIPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr) -> tl.tuple:
    zeros = ()
    for _ in tl.static_range(N_TILES):
        zeros += (tl.zeros((BLOCK_STRIPS, BLOCK_CHANNELS), tl.float32),)
    return zeros


@triton.jit
def _load_taps(ptrs: tl.tensor, n_channels: tl.tensor, mask: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """Load the weights of one row of the window."""
    weights = ()
    for _ in tl.static_range(WINDOW):
        weights += (tl.load(ptrs, mask, 0.0),)
        ptrs += n_channels
    return weights


@triton.jit(do_not_specialize=_SIZES)
def depthwise_convolution(
    X_ptr: tl.tensor,
    Taps_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    n_strips: tl.tensor,
    n_channels: tl.tensor,
    BACKWARD: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    STRIP_PIXELS: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Compute Y[r, c] = Σ Taps[i, j] * X[r * STRIDE - PADDING + i, c * STRIDE - PADDING + j], for each channel.

    With BACKWARD it computes the transpose: X is the gradient of the convolution's output, and Y that of its input.
    """
    n_channels = n_channels // VECTOR * VECTOR  # Shown a multiple of VECTOR, Triton vectorises the loads.
    channel_tiles = tl.cdiv(n_channels, BLOCK_CHANNELS)
    channel = tl.program_id(0) % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    strip, image, row, col = _strips(tl.program_id(0) // channel_tiles, y_height, y_width, STRIP_PIXELS, BLOCK_STRIPS)
    mask = (strip < n_strips) & (channel < n_channels)
    # Backward, a strip also needs this many pixels of X to the left of its own.
    HALO: tl.constexpr = (WINDOW - 1 - PADDING + STRIDE - 1) // STRIDE
    OFFSET: tl.constexpr = PADDING + HALO * STRIDE
    N_PIXELS: tl.constexpr = (
        (STRIP_PIXELS - 1 + OFFSET) // STRIDE + 1 if BACKWARD else (STRIP_PIXELS - 1) * STRIDE + WINDOW
    )
    N_ROWS: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE if BACKWARD else WINDOW
    x_col = col // STRIDE - HALO if BACKWARD else col * STRIDE - PADDING
    sums = _zeros(STRIP_PIXELS, BLOCK_STRIPS, BLOCK_CHANNELS)
    for step in range(N_ROWS):
        if BACKWARD:
            tap_row = (row + PADDING) % STRIDE + step * STRIDE
            x_row = (row + PADDING) // STRIDE - step
        else:
            tap_row = step + 0 * row  # Broadcast to the shape of `row`.
            x_row = row * STRIDE - PADDING + step
        row_mask = mask & (tap_row < WINDOW) & (x_row >= 0) & (x_row < x_height)
        x_ptrs = X_ptr + (((image * x_height + x_row) * x_width + x_col) * n_channels + channel)
        inputs = _load_row(x_ptrs, n_channels, x_col, x_width, row_mask, N_PIXELS)
        weights = _load_taps(Taps_ptr + (tap_row * WINDOW * n_channels + channel), n_channels, row_mask, WINDOW)
        sums = _add_row(sums, inputs, weights, STRIDE, OFFSET, BACKWARD)
    Y_ptr += ((image * y_height + row) * y_width + col) * n_channels + channel
    for pixel in tl.static_range(STRIP_PIXELS):
        tl.store(Y_ptr, sums[pixel].to(Y_ptr.dtype.element_ty), mask & (col + pixel < y_width))
        Y_ptr += n_channels


@triton.jit
def _add_products(
    sums: tl.tuple,
    grads: tl.tuple,
    corner_ptrs: tl.tensor,
    corner: tl.tuple,
    sizes: tl.tuple,
    mask: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Return each tap's sum, with one strip's products added. `corner` is the top left of the strip's first window."""
    top, left = corner
    height, width, n_channels = sizes
    new_sums = ()
    for tap_row in tl.static_range(WINDOW):
        row_mask = mask & (top + tap_row >= 0) & (top + tap_row < height)
        ptrs = corner_ptrs + tap_row * width * n_channels
        inputs = _load_row(ptrs, n_channels, left, width, row_mask, (len(grads) - 1) * STRIDE + WINDOW)
        for tap_col in tl.static_range(WINDOW):
            total = sums[tap_row * WINDOW + tap_col]
            for pixel in tl.static_range(len(grads)):
                total = tl.fma(inputs[pixel * STRIDE + tap_col], grads[pixel], total)
            new_sums += (total,)
    return new_sums


@triton.jit(do_not_specialize=_SIZES)
def depthwise_wgrad(
    dY_ptr: tl.tensor,
    X_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    n_strips: tl.tensor,
    n_channels: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    STRIP_PIXELS: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Compute partial sums of dW[i, j] = Σ dY[r, c] * X[r * STRIDE - PADDING + i, c * STRIDE - PADDING + j].

    Each program sums a range of tiles into its own part of Partial, which is [taps, parts, channels].
    """
    n_channels = n_channels // VECTOR * VECTOR
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    part = tl.program_id(1)
    n_parts = tl.num_programs(1)
    tiles_per_part = tl.cdiv(tl.cdiv(n_strips, BLOCK_STRIPS), n_parts)
    sums = _zeros(WINDOW * WINDOW, BLOCK_STRIPS, BLOCK_CHANNELS)
    for tile in range(part * tiles_per_part, (part + 1) * tiles_per_part):
        strip, image, row, col = _strips(tile, y_height, y_width, STRIP_PIXELS, BLOCK_STRIPS)
        mask = (strip < n_strips) & (channel < n_channels)
        dy_ptrs = dY_ptr + (((image * y_height + row) * y_width + col) * n_channels + channel)
        grads = _load_row(dy_ptrs, n_channels, col, y_width, mask, STRIP_PIXELS)
        top = row * STRIDE - PADDING
        left = col * STRIDE - PADDING
        corner_ptrs = X_ptr + (((image * x_height + top) * x_width + left) * n_channels + channel)
        sizes = x_height, x_width, n_channels
        sums = _add_products(sums, grads, corner_ptrs, (top, left), sizes, mask, WINDOW, STRIDE)
    for tap in tl.static_range(WINDOW * WINDOW):
        total = tl.sum(sums[tap], 0, keep_dims=True)
        tl.store(Partial_ptr + ((tap * n_parts + part) * n_channels + channel), total, channel < n_channels)


@triton.jit(do_not_specialize=["n_parts", "n_channels", "channel_stride", "row_stride", "col_stride"])
def reduce_depthwise_wgrad(
    Partial_ptr: tl.tensor,
    dW_ptr: tl.tensor,
    n_parts: tl.tensor,
    n_channels: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Compute dW = Partial summed over its parts. Axes 1 and 2 of the grid are the tap's row and column."""
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    tap_row = tl.program_id(1)
    tap_col = tl.program_id(2)
    Partial_ptr += (tap_row * tl.num_programs(2) + tap_col) * n_parts * n_channels + channel[None, :]
    sums = tl.zeros((64, BLOCK_CHANNELS), tl.float32)
    for start in range(0, n_parts, 64):
        part = start + tl.arange(0, 64)[:, None]
        ptrs = Partial_ptr + part * n_channels
        sums += tl.load(ptrs, (part < n_parts) & (channel < n_channels)[None, :], 0.0)
    offsets = channel * channel_stride + tap_row * row_stride + tap_col * col_stride
    tl.store(dW_ptr + offsets, tl.sum(sums, 0).to(dW_ptr.dtype.element_ty), channel < n_channels)
