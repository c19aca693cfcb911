"""A 1×1 convolution as a matrix product, whose epilogue is the REDUCE stage of the BatchNorm next to it.

The conventions are those of channelwise/tiles_triton.py. A program keeps to its columns of the product, and strides
over its rows from the last to the first. Its running sums are laid out to need few registers, since the number of
programs that fit on an SM decides how well memory latency is hidden.
"""

import triton
import triton.language as tl

from ..channelwise.activations_triton import through_activation
from ..channelwise.tiles_triton import (
    let_next_start,
    load_norm_vectors,
    load_sum,
    load_tile,
    normalised,
    program_channels,
    store_partial,
    store_tile,
    tile_at,
    wait_for_previous,
)

_SIZES = ["n_rows", "n_cols"]


@triton.jit
def _load_depth(
    A: tl.tuple, rows: tl.tensor, inner: tl.tensor, n_rows: tl.tensor, DEPTH: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Load these rows and columns of the product's left matrix, which is DEPTH wide."""
    return load_tile(A, (rows[:, None], inner[None, :], (rows < n_rows)[:, None] & (inner < DEPTH)[None, :]), VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def pointwise_convolution(
    X: tl.tuple,
    Y: tl.tuple,
    Filters_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute Y = X · Filtersᵀ and, over this program's rows, Y's mean, Σ (Y - mean)² and count.

    Each tile's moments are merged in by Chan's formula, so that a large mean does not swamp the variance. The product
    is computed transposed, which leaves most of a channel's values in one thread.
    """
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    n_programs = tl.num_programs(1)
    n_tiles = tl.cdiv(n_rows, BLOCK_ROWS)
    count = 0.0
    mean = tl.zeros((BLOCK_COLS,), tl.float32)
    squares = tl.zeros((BLOCK_COLS,), tl.float32)
    for index in tl.range(tl.program_id(1), n_tiles, n_programs, flatten=True):
        first_row = (n_tiles - 1 - index) * BLOCK_ROWS
        total = tl.zeros((BLOCK_COLS, BLOCK_ROWS), tl.float32)
        for step in range(tl.cdiv(DEPTH, BLOCK_DEPTH)):
            inner = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
            x = _load_depth(X, first_row + tl.arange(0, BLOCK_ROWS), inner, n_rows, DEPTH, VECTOR)
            filters_mask = col_mask[:, None] & (inner < DEPTH)[None, :]
            filters = tl.load(Filters_ptr + cols[:, None] * DEPTH + inner[None, :], filters_mask, 0.0)
            total = tl.dot(filters, x.T, total)
        y = total.to(Y[0].dtype.element_ty)
        store_tile(Y, tile_at(n_tiles - 1 - index, n_rows, cols, col_mask, BLOCK_ROWS), y.T, VECTOR)

        tile_rows = tl.minimum(n_rows - first_row, BLOCK_ROWS)
        tile_mean = tl.sum(y.to(tl.float32), 1) * (1 / tile_rows)  # Rows past the end are zero.
        in_range = tl.arange(0, BLOCK_ROWS)[None, :] < tile_rows
        deviations = tl.where(in_range, y.to(tl.float32) - tile_mean[:, None], 0.0)
        share = tile_rows / (count + tile_rows)
        shift = tile_mean - mean
        squares += tl.sum(deviations * deviations, 1) + shift * shift * (count * share)
        mean += shift * share
        count += tile_rows
    let_next_start(PDL)
    store_partial(Partial_ptr, mean, cols, col_mask, n_cols)
    store_partial(Partial_ptr + n_programs * n_cols, squares, cols, col_mask, n_cols)
    store_partial(Partial_ptr + 2 * n_programs * n_cols, count, cols, col_mask, n_cols)


@triton.jit(do_not_specialize=_SIZES)
def pointwise_dgrad(
    dOut: tl.tuple,
    dYs: tl.tuple,
    X: tl.tuple,
    Saved: tl.tuple,
    dZ: tl.tuple,
    Filters_ptr: tl.tensor,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    Mean_ptr: tl.tensor,
    Rstd_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute dZ = (dOut · Filters + sum(dYs)) * activation'(Z) and this program's Σ dZ and Σ dZ (X - mean).

    X, Z, W and B are the BatchNorm's, as in `batch_norm_backward`. dYs may be None.
    """
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    n_programs = tl.num_programs(1)
    n_tiles = tl.cdiv(n_rows, BLOCK_ROWS)
    mean, rstd, weight, bias = load_norm_vectors(Mean_ptr, Rstd_ptr, W_ptr, B_ptr, cols, col_mask)
    sums = tl.zeros((BLOCK_COLS,), tl.float32)
    products = tl.zeros((BLOCK_COLS,), tl.float32)
    for index in range(tl.program_id(1), n_tiles, n_programs):
        tile = tile_at(n_tiles - 1 - index, n_rows, cols, col_mask, BLOCK_ROWS)
        x = load_tile(X, tile, VECTOR)  # These loads are under way during the product.
        if Saved is not None:
            stored = load_tile(Saved, tile, VECTOR)
        if dYs is not None:
            others = load_sum(dYs, tile, VECTOR)
        rows = (n_tiles - 1 - index) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        total = tl.zeros((BLOCK_COLS, BLOCK_ROWS), tl.float32)
        for step in range(tl.cdiv(DEPTH, BLOCK_DEPTH)):
            inner = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
            dout = _load_depth(dOut, rows, inner, n_rows, DEPTH, VECTOR)
            filters_ptrs = Filters_ptr + inner[:, None] * (n_cols // 8 * 8) + cols[None, :]
            filters = tl.load(filters_ptrs, (inner < DEPTH)[:, None] & col_mask[None, :], 0.0)
            total = tl.dot(filters.T, dout.T, total)
        dy = total.to(x.dtype).T
        if dYs is not None:
            dy = (dy.to(tl.float32) + others.to(tl.float32)).to(dy.dtype)
        centred = x.to(tl.float32) - mean[None, :]
        saved = normalised(centred, weight, rstd, bias) if Saved is None else stored.to(tl.float32)
        dz = through_activation(dy, saved, ACTIVATION).to(dy.dtype)
        store_tile(dZ, tile, dz, VECTOR)
        sums += tl.sum(dz.to(tl.float32), 0)
        products += tl.sum(dz.to(tl.float32) * centred, 0)
    let_next_start(PDL)
    store_partial(Partial_ptr, sums, cols, col_mask, n_cols)
    store_partial(Partial_ptr + n_programs * n_cols, products, cols, col_mask, n_cols)
