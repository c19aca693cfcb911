"""GroupNorm and its activation. Each pass sums the images by channel, combines the sums by group, and applies them.

The conventions are those of tiles_triton.py, but each program keeps to the n_pixels rows of one sample. Statistics and
Coefficients hold two vectors of n_cols for each sample. Partial holds two for each program along axis 1 of the grid.

The normalised input is X plus some shifts, which are the same at every pixel. They only move each channel's centre:

    Statistics      centre = the group's mean - shifts, and the group's rstd
    Y             = activation((X - centre) · rstd · W + B)
    dX            = dZ · rstd · W - (X - centre) · slope - offset, where dZ = dY · activation'
    Coefficients    slope = rstd³ · mean(W · dZ · (X - centre)) and offset = rstd · mean(W · dZ), over the group
"""

import triton
import triton.language as tl

from .activations_triton import activated, through_activation
from .tiles_triton import (
    let_next_start,
    load_norm_vectors,
    load_tile,
    normalised,
    program_channels,
    row_stride_of,
    store_partial,
    store_tile,
    wait_for_previous,
)

_SIZES = ["n_rows", "n_cols", "n_pixels"]
_GROUP_SIZES = ["n_parts", "n_cols", "n_pixels"]
_BLOCK_PARTS = tl.constexpr(16)


@triton.jit
def _program_share(n_rows: tl.tensor, n_pixels: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's sample, its number among that sample's programs, and how many those are."""
    n_parts = tl.num_programs(1) // (n_rows // n_pixels)
    return tl.program_id(1) // n_parts, tl.program_id(1) % n_parts, n_parts


@triton.jit
def _sample_tile(
    sample: tl.tensor, pixels: tl.tensor, n_pixels: tl.tensor, cols: tl.tensor, col_mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    return (sample * n_pixels + pixels)[:, None], cols[None, :], (pixels < n_pixels)[:, None] & col_mask[None, :]


@triton.jit
def _load_pivots(
    X: tl.tuple, sample: tl.tensor, n_pixels: tl.tensor, cols: tl.tensor, col_mask: tl.tensor
) -> tl.tensor:
    """Return one pixel of the sample. Sums are taken around it, so that a large mean does not swamp the variance."""
    return tl.load(X[0] + (sample * n_pixels + n_pixels // 3) * row_stride_of(X, 1) + cols, col_mask, 0.0).to(
        tl.float32
    )


@triton.jit
def _group_channels(n_cols: tl.tensor, BLOCK_COLS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a grid of groups by samples, return this program's columns, their mask and their count."""
    group_size = n_cols // tl.num_programs(0)
    return tl.program_id(0) * group_size + tl.arange(0, BLOCK_COLS), tl.arange(0, BLOCK_COLS) < group_size, group_size


@triton.jit
def _sample_sums(
    Partial_ptr: tl.tensor, n_parts: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, n_cols: tl.tensor
) -> tuple[tl.tensor, ...]:
    """For a grid of groups by samples, return both of this sample's sums."""
    first = tl.zeros((_BLOCK_PARTS, cols.shape[0]), tl.float32)
    second = tl.zeros((_BLOCK_PARTS, cols.shape[0]), tl.float32)
    for start in range(0, n_parts, _BLOCK_PARTS):
        parts = start + tl.arange(0, _BLOCK_PARTS)
        pointers = Partial_ptr + (tl.program_id(1) * n_parts + parts)[:, None] * n_cols + cols[None, :]
        mask = (parts < n_parts)[:, None] & col_mask[None, :]
        first += tl.load(pointers, mask, 0.0)
        second += tl.load(pointers + tl.num_programs(1) * n_parts * n_cols, mask, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit(do_not_specialize=_SIZES)
def group_norm_sums(
    X: tl.tuple,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute this program's Σ (X - pivot) and Σ (X - pivot)²."""
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    sample, part, n_parts = _program_share(n_rows, n_pixels)
    pivots = _load_pivots(X, sample, n_pixels, cols, col_mask)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for start in range(part * BLOCK_ROWS, n_pixels, n_parts * BLOCK_ROWS):
        tile = _sample_tile(sample, start + tl.arange(0, BLOCK_ROWS), n_pixels, cols, col_mask)
        deviations = tl.where(tile[2], load_tile(X, tile, VECTOR).to(tl.float32) - pivots[None, :], 0.0)
        sums += deviations
        squares += deviations * deviations
    let_next_start(PDL)
    store_partial(Partial_ptr, tl.sum(sums, 0), cols, col_mask, n_cols)
    store_partial(Partial_ptr + tl.num_programs(1) * n_cols, tl.sum(squares, 0), cols, col_mask, n_cols)


@triton.jit(do_not_specialize=_GROUP_SIZES)
def group_norm_statistics(
    X: tl.tuple,
    Shifts: tl.tuple,
    Partial_ptr: tl.tensor,
    Statistics_ptr: tl.tensor,
    eps: tl.tensor,
    n_parts: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the Statistics of one group of one sample. Shifts is None, or matrices with a row for each sample."""
    wait_for_previous(PDL)
    let_next_start(PDL)
    sample = tl.program_id(1)
    cols, col_mask, group_size = _group_channels(n_cols, BLOCK_COLS)
    sums, squares = _sample_sums(Partial_ptr, n_parts, cols, col_mask, n_cols)
    shifts = tl.zeros((BLOCK_COLS,), tl.float32)
    if Shifts is not None:
        for index in tl.static_range(len(Shifts)):
            shift = Shifts[index]
            shifts += tl.load(shift[0] + sample * row_stride_of(shift, 1) + cols, col_mask, 0.0).to(tl.float32)
    mean_deviations = sums / n_pixels
    means = _load_pivots(X, sample, n_pixels, cols, col_mask) + shifts + mean_deviations
    mean = tl.sum(means, 0) / group_size
    variances = squares / n_pixels - mean_deviations * mean_deviations + (means - mean) * (means - mean)
    variance = tl.sum(tl.where(col_mask, variances, 0.0), 0) / group_size
    Statistics_ptr += 2 * sample * n_cols
    tl.store(Statistics_ptr + cols, mean - shifts, col_mask)
    tl.store(Statistics_ptr + n_cols + cols, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps), col_mask)


@triton.jit(do_not_specialize=_SIZES)
def group_norm_apply(
    X: tl.tuple,
    Y: tl.tuple,
    Statistics_ptr: tl.tensor,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute Y."""
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    sample, part, n_parts = _program_share(n_rows, n_pixels)
    Statistics_ptr += 2 * sample * n_cols
    centre, rstd, weight, bias = load_norm_vectors(
        Statistics_ptr, Statistics_ptr + n_cols, W_ptr, B_ptr, cols, col_mask
    )
    for start in range(part * BLOCK_ROWS, n_pixels, n_parts * BLOCK_ROWS):
        tile = _sample_tile(sample, start + tl.arange(0, BLOCK_ROWS), n_pixels, cols, col_mask)
        centred = load_tile(X, tile, VECTOR).to(tl.float32) - centre[None, :]
        store_tile(Y, tile, activated(normalised(centred, weight, rstd, bias), ACTIVATION), VECTOR)


@triton.jit
def _before_activation(
    X: tl.tuple, dY: tl.tuple, tile: tl.tuple, vectors: tl.tuple, ACTIVATION: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a tile of X - centre and of dZ."""
    centre, rstd, weight, bias = vectors
    centred = load_tile(X, tile, VECTOR).to(tl.float32) - centre[None, :]
    dy = load_tile(dY, tile, VECTOR).to(tl.float32)
    return centred, through_activation(dy, normalised(centred, weight, rstd, bias), ACTIVATION)


@triton.jit(do_not_specialize=_SIZES)
def group_norm_backward_sums(
    X: tl.tuple,
    dY: tl.tuple,
    Statistics_ptr: tl.tensor,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute this program's Σ dZ and Σ dZ (X - centre)."""
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    sample, part, n_parts = _program_share(n_rows, n_pixels)
    Statistics_ptr += 2 * sample * n_cols
    vectors = load_norm_vectors(Statistics_ptr, Statistics_ptr + n_cols, W_ptr, B_ptr, cols, col_mask)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    products = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for start in range(part * BLOCK_ROWS, n_pixels, n_parts * BLOCK_ROWS):
        tile = _sample_tile(sample, start + tl.arange(0, BLOCK_ROWS), n_pixels, cols, col_mask)
        centred, dz = _before_activation(X, dY, tile, vectors, ACTIVATION, VECTOR)
        sums += dz
        products += dz * centred
    let_next_start(PDL)
    store_partial(Partial_ptr, tl.sum(sums, 0), cols, col_mask, n_cols)
    store_partial(Partial_ptr + tl.num_programs(1) * n_cols, tl.sum(products, 0), cols, col_mask, n_cols)


@triton.jit(do_not_specialize=_GROUP_SIZES)
def group_norm_coefficients(
    Partial_ptr: tl.tensor,
    Statistics_ptr: tl.tensor,
    W_ptr: tl.tensor,
    Coefficients_ptr: tl.tensor,
    Terms_ptr: tl.tensor,
    n_parts: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the Coefficients of one group of one sample, and its Terms of dW and, after all samples', of dB."""
    wait_for_previous(PDL)
    let_next_start(PDL)
    sample = tl.program_id(1)
    cols, col_mask, group_size = _group_channels(n_cols, BLOCK_COLS)
    sums, products = _sample_sums(Partial_ptr, n_parts, cols, col_mask, n_cols)
    rstd = tl.load(Statistics_ptr + (2 * sample + 1) * n_cols + cols, col_mask, 0.0)
    weight = tl.load(W_ptr + cols, col_mask, 0.0) / group_size / n_pixels
    Coefficients_ptr += 2 * sample * n_cols
    tl.store(Coefficients_ptr + cols, tl.sum(weight * products, 0) * rstd * rstd * rstd, col_mask)
    tl.store(Coefficients_ptr + n_cols + cols, tl.sum(weight * sums, 0) * rstd, col_mask)
    tl.store(Terms_ptr + sample * n_cols + cols, products * rstd, col_mask)
    tl.store(Terms_ptr + (tl.num_programs(1) + sample) * n_cols + cols, sums, col_mask)


@triton.jit(do_not_specialize=_SIZES)
def group_norm_backward_apply(
    X: tl.tuple,
    dY: tl.tuple,
    Addend: tl.tuple,
    dX: tl.tuple,
    Statistics_ptr: tl.tensor,
    Coefficients_ptr: tl.tensor,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    n_pixels: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute dX, plus Addend unless that is None."""
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    sample, part, n_parts = _program_share(n_rows, n_pixels)
    Statistics_ptr += 2 * sample * n_cols
    vectors = load_norm_vectors(Statistics_ptr, Statistics_ptr + n_cols, W_ptr, B_ptr, cols, col_mask)
    scale = vectors[1] * vectors[2]
    slope = tl.load(Coefficients_ptr + 2 * sample * n_cols + cols, col_mask, 0.0)
    offset = tl.load(Coefficients_ptr + (2 * sample + 1) * n_cols + cols, col_mask, 0.0)
    for start in range(part * BLOCK_ROWS, n_pixels, n_parts * BLOCK_ROWS):
        tile = _sample_tile(sample, start + tl.arange(0, BLOCK_ROWS), n_pixels, cols, col_mask)
        centred, dz = _before_activation(X, dY, tile, vectors, ACTIVATION, VECTOR)
        dx = dz * scale[None, :] - centred * slope[None, :] - offset[None, :]
        if Addend is not None:
            dx += load_tile(Addend, tile, VECTOR).to(tl.float32)
        store_tile(dX, tile, dx, VECTOR)
