"""Pooling of channels-last images X into Y. A program takes a tile of positions × channels, and visits their windows.

Sums run in PyTorch's order and round where PyTorch's do, so the results are bit-identical.
"""

import triton
import triton.language as tl

# Triton does not specialise on these, so that one compiled kernel serves every layer with the same window.
_SIZES = ["n_positions", "x_height", "x_width", "y_height", "y_width", "padding"]


@triton.jit
def _tile(
    n_positions: tl.tensor,
    n_channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the offsets, images, rows, columns, channels and mask of this program's tile of height × width images."""
    channel_tiles = tl.cdiv(n_channels, BLOCK_CHANNELS)
    position = (tl.program_id(0) // channel_tiles * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS))[:, None]
    channel = (tl.program_id(0) % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    mask = (position < n_positions) & (channel < n_channels)
    offsets = position * n_channels + channel
    return offsets, position // (height * width), position // width % height, position % width, channel, mask


@triton.jit
def _covered(
    start: tl.tensor, size: tl.tensor, padding: tl.tensor, WINDOW: tl.constexpr, COUNT_PAD: tl.constexpr
) -> tl.tensor:
    """Return how many of a window's rows, or columns, count towards its average."""
    if COUNT_PAD:
        return tl.minimum(start + WINDOW, size + padding) - start
    return tl.minimum(start + WINDOW, size) - tl.maximum(start, 0)


@triton.jit(do_not_specialize=_SIZES)
def pool(
    X_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    Indices_ptr: tl.tensor,
    pixel_stride: tl.tensor,
    n_channels: tl.tensor,
    n_positions: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    padding: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_MAX: tl.constexpr,
    COUNT_PAD: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Compute Y = the maximum or the mean of each window of X, and Indices = each maximum's tap in its window.

    A position is a pixel of Y.
    """
    offsets, image, row, col, channel, mask = _tile(
        n_positions, n_channels, y_height, y_width, BLOCK_POSITIONS, BLOCK_CHANNELS
    )
    top = row * STRIDE - padding
    left = col * STRIDE - padding
    y = tl.full((BLOCK_POSITIONS, BLOCK_CHANNELS), float("-inf") if IS_MAX else 0.0, tl.float32)
    # The index starts at the first tap inside the image.
    index = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.int32) + tl.maximum(-top, 0) * WINDOW + tl.maximum(-left, 0)
    for tap in tl.static_range(WINDOW * WINDOW):
        x_row = top + tap // WINDOW
        x_col = left + tap % WINDOW
        x_mask = mask & (x_row >= 0) & (x_row < x_height) & (x_col >= 0) & (x_col < x_width)
        x_ptrs = X_ptr + ((image * x_height + x_row) * x_width + x_col) * pixel_stride + channel
        x = tl.load(x_ptrs, x_mask, float("-inf") if IS_MAX else 0.0).to(tl.float32)
        if IS_MAX:
            is_larger = (x > y) | (x != x)  # NaN wins, as in PyTorch.
            y = tl.where(is_larger, x, y)
            index = tl.where(is_larger, tap, index)
        else:
            y += x
    if IS_MAX:
        tl.store(Indices_ptr + offsets, index.to(tl.uint8), mask)
    else:
        n_rows = _covered(top, x_height, padding, WINDOW, COUNT_PAD)
        count = n_rows * _covered(left, x_width, padding, WINDOW, COUNT_PAD)
        y = tl.math.div_rn(y, count.to(tl.float32))
    tl.store(Y_ptr + offsets, y.to(Y_ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=_SIZES)
def pool_backward(
    dY_ptr: tl.tensor,
    dX_ptr: tl.tensor,
    Indices_ptr: tl.tensor,
    pixel_stride: tl.tensor,
    n_channels: tl.tensor,
    n_positions: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    padding: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_MAX: tl.constexpr,
    COUNT_PAD: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Compute dX = Σ over the windows that hold a pixel, of dY if it was their maximum, or of dY / their count.

    Each pixel gathers from its windows, so nothing needs an atomic add. The same windows reach a whole cell of
    STRIDE × STRIDE pixels of X, so a position is such a cell, and its windows are loaded once.
    """
    cell_rows = tl.cdiv(x_height + padding % STRIDE, STRIDE)
    cell_cols = tl.cdiv(x_width + padding % STRIDE, STRIDE)
    _, image, cell_row, cell_col, channel, mask = _tile(
        n_positions, n_channels, cell_rows, cell_cols, BLOCK_POSITIONS, BLOCK_CHANNELS
    )
    cell_row += padding // STRIDE  # Skip the cells that are all padding.
    cell_col += padding // STRIDE
    SPAN: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE  # SPAN × SPAN windows reach a cell.
    windows = ()  # For each: its gradient, and for max pooling its index.
    for window in tl.static_range(SPAN * SPAN):
        row = cell_row - (SPAN - 1) + window // SPAN
        col = cell_col - (SPAN - 1) + window % SPAN
        y_mask = mask & (row >= 0) & (row < y_height) & (col >= 0) & (col < y_width)
        pixel = (image * y_height + row) * y_width + col
        dy = tl.load(dY_ptr + pixel * pixel_stride + channel, y_mask, 0.0).to(tl.float32)
        if IS_MAX:
            index = tl.load(Indices_ptr + pixel * n_channels + channel, y_mask, 0).to(tl.int32)
            windows += ((dy, index),)
        else:
            top = row * STRIDE - padding
            left = col * STRIDE - padding
            n_rows = _covered(top, x_height, padding, WINDOW, COUNT_PAD)
            count = n_rows * _covered(left, x_width, padding, WINDOW, COUNT_PAD)
            windows += ((_divided(dy, tl.maximum(count, 1).to(tl.float32), dX_ptr.dtype.element_ty), count),)
    for in_cell in tl.static_range(STRIDE * STRIDE):
        dx = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
        for window in tl.static_range(SPAN * SPAN):
            dx = _gathered(
                dx,
                windows[window],
                TAP_ROW=(SPAN - 1 - window // SPAN) * STRIDE + in_cell // STRIDE,
                TAP_COL=(SPAN - 1 - window % SPAN) * STRIDE + in_cell % STRIDE,
                WINDOW=WINDOW,
                IS_MAX=IS_MAX,
            )
        x_row = cell_row * STRIDE + in_cell // STRIDE - padding
        x_col = cell_col * STRIDE + in_cell % STRIDE - padding
        x_mask = mask & (x_row >= 0) & (x_row < x_height) & (x_col >= 0) & (x_col < x_width)
        dx_ptrs = dX_ptr + ((image * x_height + x_row) * x_width + x_col) * n_channels + channel
        tl.store(dx_ptrs, dx.to(dX_ptr.dtype.element_ty), x_mask)


@triton.jit
def _divided(dy: tl.tensor, divisor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return dy / divisor, rounded to dtype. For bf16, multiplying by the reciprocal is as exact, and faster."""
    quotient = dy * (1 / divisor) if dtype == tl.bfloat16 else tl.math.div_rn(dy, divisor)
    return quotient.to(dtype).to(tl.float32)


@triton.jit
def _gathered(
    dx: tl.tensor,
    window: tl.tuple,
    TAP_ROW: tl.constexpr,
    TAP_COL: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_MAX: tl.constexpr,
) -> tl.tensor:
    """Return dx plus what one window contributes to the pixel under this tap."""
    if TAP_ROW < WINDOW and TAP_COL < WINDOW:
        dx = tl.where(window[1] == TAP_ROW * WINDOW + TAP_COL, dx + window[0], dx) if IS_MAX else dx + window[0]
    return dx
