"""BatchNorm, biases and sums, over matrices of n_rows × n_cols, with the conventions of tiles_triton.py.

BatchNorm has three stages, of which a launch runs one or several (see tiling.py):

    REDUCE     each program sums its own tiles
    FINALIZE   the partial sums are added up in a fixed order, and turned into statistics
    APPLY      each program writes the results for its tiles

No sum is atomic and there is no counter to reset, so the results are deterministic. REDUCE goes from the last row to
the first and APPLY from the first to the last, so that each starts with the rows that are still in L2.
"""

import triton
import triton.language as tl

from .activations_triton import activated, through_activation
from .tiles_triton import (
    let_next_start,
    load_norm_vectors,
    load_sum,
    load_tile,
    normalised,
    program_channels,
    row_stride_of,
    store_partial,
    store_tile,
    tile_at,
    wait_for_previous,
)

# Triton does not specialise on these, so that one compiled kernel serves every layer.
_SIZES = ["n_rows", "n_cols", "n_parts"]


@triton.jit
def _totals(
    Partial_ptr: tl.tensor,
    n_parts: tl.tensor,
    cols: tl.tensor,
    col_mask: tl.tensor,
    n_cols: tl.tensor,
    TWO_SUMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the sum of the first n_parts rows of partial sums and, with TWO_SUMS, that of the next n_parts."""
    first = tl.zeros((BLOCK_ROWS, cols.shape[0]), tl.float32)
    second = tl.zeros((BLOCK_ROWS, cols.shape[0]), tl.float32)
    row_stride = n_cols // VECTOR * VECTOR
    for index in range(tl.cdiv(n_parts, BLOCK_ROWS)):
        tile_rows, tile_cols, mask = tile_at(index, n_parts, cols, col_mask, BLOCK_ROWS)
        first += tl.load(Partial_ptr + tile_rows * row_stride + tile_cols, mask, 0.0)
        if TWO_SUMS:
            second += tl.load(Partial_ptr + (n_parts + tile_rows) * row_stride + tile_cols, mask, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _totals_from_moments(
    Partial_ptr: tl.tensor,
    n_parts: tl.tensor,
    shift: tl.tensor,
    cols: tl.tensor,
    col_mask: tl.tensor,
    n_cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return Σ (X - shift) and Σ (X - shift)², from n_parts rows each of means, of Σ (X - mean)², and of counts."""
    first = tl.zeros((BLOCK_ROWS, cols.shape[0]), tl.float32)
    second = tl.zeros((BLOCK_ROWS, cols.shape[0]), tl.float32)
    row_stride = n_cols // VECTOR * VECTOR
    for index in range(tl.cdiv(n_parts, BLOCK_ROWS)):
        tile_rows, tile_cols, mask = tile_at(index, n_parts, cols, col_mask, BLOCK_ROWS)
        mean_ptrs = Partial_ptr + tile_rows * row_stride + tile_cols
        shifted_mean = tl.load(mean_ptrs, mask, 0.0) - shift[None, :]
        squares = tl.load(mean_ptrs + n_parts * row_stride, mask, 0.0)
        count = tl.load(mean_ptrs + 2 * n_parts * row_stride, mask, 0.0)
        first += count * shifted_mean
        second += squares + count * shifted_mean * shifted_mean
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _typical(X: tl.tuple, n_rows: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Return the median of three rows. Subtracting it first keeps a large mean from swamping the variance."""
    spacing = n_rows * 0.29
    row_stride = row_stride_of(X, VECTOR)
    a = tl.load(X[0] + spacing.to(tl.int32) * row_stride + cols, col_mask, 0.0).to(tl.float32)
    b = tl.load(X[0] + (2 * spacing).to(tl.int32) * row_stride + cols, col_mask, 0.0).to(tl.float32)
    c = tl.load(X[0] + (3 * spacing).to(tl.int32) * row_stride + cols, col_mask, 0.0).to(tl.float32)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit(do_not_specialize=_SIZES)
def batch_norm(
    X: tl.tuple,
    Residual: tl.tuple,
    Y: tl.tuple,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    RunningMean_ptr: tl.tensor,
    RunningVar_ptr: tl.tensor,
    NumBatches_ptr: tl.tensor,
    Mean_ptr: tl.tensor,
    Rstd_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_parts: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    REDUCE: tl.constexpr,
    FINALIZE: tl.constexpr,
    APPLY: tl.constexpr,
    MOMENTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute Y = activation((X - mean) * rstd * W + B + Residual), where rstd = 1 / √(variance + eps).

    The mean and the variance are over the rows. FINALIZE also updates the running statistics and the batch count.
    With MOMENTS, Partial comes from `pointwise_convolution`, and not from REDUCE.
    """
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    part = tl.program_id(1)
    n_programs = tl.num_programs(1)
    n_tiles = tl.cdiv(n_rows, BLOCK_ROWS)
    if REDUCE or FINALIZE:
        shift = _typical(X, n_rows, cols, col_mask, VECTOR)
    if RunningMean_ptr is not None:  # Loaded early, to hide the latency.
        running_mean = tl.load(RunningMean_ptr + cols, col_mask & (part == 0))
        running_var = tl.load(RunningVar_ptr + cols, col_mask & (part == 0))
    if APPLY:
        weight = tl.load(W_ptr + cols, col_mask)
        bias = tl.load(B_ptr + cols, col_mask)

    if REDUCE:
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        sums_sq = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        next_x = load_tile(X, tile_at(n_tiles - 1 - part, n_rows, cols, col_mask, BLOCK_ROWS), VECTOR)
        for index in range(part, n_tiles, n_programs):
            x = next_x
            next_index = tl.where(index + n_programs < n_tiles, n_tiles - 1 - index - n_programs, n_tiles)
            next_x = load_tile(X, tile_at(next_index, n_rows, cols, col_mask, BLOCK_ROWS), VECTOR)
            mask = tile_at(n_tiles - 1 - index, n_rows, cols, col_mask, BLOCK_ROWS)[2]
            shifted = tl.where(mask, x.to(tl.float32) - shift[None, :], 0.0)
            sums += shifted
            sums_sq += shifted * shifted
        let_next_start(PDL and not APPLY)
        total = tl.sum(sums, 0)
        total_sq = tl.sum(sums_sq, 0)
        if not FINALIZE:
            store_partial(Partial_ptr, total, cols, col_mask, n_cols)
            store_partial(Partial_ptr + n_parts * n_cols, total_sq, cols, col_mask, n_cols)
    if APPLY:  # The first tile is prefetched while the statistics are finalised.
        next_x = load_tile(X, tile_at(part, n_rows, cols, col_mask, BLOCK_ROWS), VECTOR)

    if FINALIZE:
        let_next_start(PDL and not APPLY)
        if MOMENTS:
            total, total_sq = _totals_from_moments(
                Partial_ptr, n_parts, shift, cols, col_mask, n_cols, BLOCK_ROWS // 2, VECTOR
            )
        elif not REDUCE:
            total, total_sq = _totals(Partial_ptr, n_parts, cols, col_mask, n_cols, True, BLOCK_ROWS // 2, VECTOR)
        inv_n_rows = 1 / n_rows.to(tl.float32)
        shifted_mean = total * inv_n_rows
        mean = shift + shifted_mean
        variance = total_sq * inv_n_rows - shifted_mean * shifted_mean
        variance = tl.where(variance < 0, 0.0, variance)
        rstd = tl.rsqrt(variance + eps)
        if part == 0:
            tl.store(Mean_ptr + cols, mean, col_mask)
            tl.store(Rstd_ptr + cols, rstd, col_mask)
            if RunningMean_ptr is not None:
                unbiased = variance * (n_rows / (n_rows - 1))
                tl.debug_barrier()  # Several threads hold each channel, and all must have read its old value.
                tl.store(RunningMean_ptr + cols, (1 - momentum) * running_mean + momentum * mean, col_mask)
                tl.store(RunningVar_ptr + cols, (1 - momentum) * running_var + momentum * unbiased, col_mask)
            if NumBatches_ptr is not None:
                tl.atomic_add(NumBatches_ptr, 1, tl.program_id(0) == 0, sem="relaxed")
    elif APPLY:
        mean = tl.load(Mean_ptr + cols, col_mask)
        rstd = tl.load(Rstd_ptr + cols, col_mask)

    if APPLY:
        for index in range(part, n_tiles, n_programs):
            x = next_x
            tile = tile_at(index, n_rows, cols, col_mask, BLOCK_ROWS)
            next_x = load_tile(X, tile_at(index + n_programs, n_rows, cols, col_mask, BLOCK_ROWS), VECTOR)
            y = normalised(x.to(tl.float32) - mean[None, :], weight, rstd, bias)
            if Residual is not None:
                y += load_tile(Residual, tile, VECTOR).to(tl.float32)
            store_tile(Y, tile, activated(y, ACTIVATION), VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def batch_norm_backward(
    dYs: tl.tuple,
    X: tl.tuple,
    Saved: tl.tuple,
    dZ: tl.tuple,
    dX: tl.tuple,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    Mean_ptr: tl.tensor,
    Rstd_ptr: tl.tensor,
    dW_ptr: tl.tensor,
    dB_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_parts: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    REDUCE: tl.constexpr,
    FINALIZE: tl.constexpr,
    APPLY: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute BatchNorm's gradients, with Z the activation's input and each Σ over the rows:

        dZ = sum(dYs) * activation'(Z)
        dB = Σ dZ
        dW = Σ dZ * (X - mean) * rstd
        dX = (dZ - dB / n_rows - (X - mean) * rstd * dW / n_rows) * W * rstd

    Z is read from Saved, or recomputed from X if that is None. dZ is stored unless it is None.
    """
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    part = tl.program_id(1)
    n_programs = tl.num_programs(1)
    n_tiles = tl.cdiv(n_rows, BLOCK_ROWS)
    mean, rstd, weight, bias = load_norm_vectors(Mean_ptr, Rstd_ptr, W_ptr, B_ptr, cols, col_mask)

    if REDUCE:
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        products = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for index in range(part, n_tiles, n_programs):
            tile = tile_at(n_tiles - 1 - index, n_rows, cols, col_mask, BLOCK_ROWS)
            centred = load_tile(X, tile, VECTOR).to(tl.float32) - mean[None, :]
            if Saved is None:
                saved = normalised(centred, weight, rstd, bias)
            else:
                saved = load_tile(Saved, tile, VECTOR).to(tl.float32)
            dz = through_activation(load_sum(dYs, tile, VECTOR), saved, ACTIVATION)
            if dZ is not None:
                store_tile(dZ, tile, dz, VECTOR)
            sums += dz.to(tl.float32)
            products += dz.to(tl.float32) * centred
        let_next_start(PDL and not APPLY)
        db = tl.sum(sums, 0)
        total_product = tl.sum(products, 0)
        if not FINALIZE:
            store_partial(Partial_ptr, db, cols, col_mask, n_cols)
            store_partial(Partial_ptr + n_parts * n_cols, total_product, cols, col_mask, n_cols)
    if APPLY:  # The first tiles are prefetched while the sums are finalised.
        if REDUCE:
            tl.debug_barrier()
        Grad = dYs[0] if dZ is None else dZ
        first_tile = tile_at(part, n_rows, cols, col_mask, BLOCK_ROWS)
        next_x = load_tile(X, first_tile, VECTOR)
        next_grad = load_tile(Grad, first_tile, VECTOR)

    if FINALIZE:
        let_next_start(PDL and not APPLY)
        if not REDUCE:
            db, total_product = _totals(Partial_ptr, n_parts, cols, col_mask, n_cols, True, BLOCK_ROWS // 2, VECTOR)
        dw = total_product * rstd
        if part == 0:
            tl.store(dW_ptr + cols, dw, col_mask)
            tl.store(dB_ptr + cols, db, col_mask)
    elif APPLY:
        dw = tl.load(dW_ptr + cols, col_mask)
        db = tl.load(dB_ptr + cols, col_mask)

    if APPLY:
        inv_n_rows = 1 / n_rows.to(tl.float32)
        projection = dw * rstd * inv_n_rows
        mean_dz = db * inv_n_rows
        scale = weight * rstd
        for index in range(part, n_tiles, n_programs):
            centred = next_x.to(tl.float32) - mean[None, :]
            dz = next_grad
            next_tile = tile_at(index + n_programs, n_rows, cols, col_mask, BLOCK_ROWS)
            next_x = load_tile(X, next_tile, VECTOR)
            next_grad = load_tile(Grad, next_tile, VECTOR)
            if dZ is None:
                z = normalised(centred, weight, rstd, bias)
                dz = through_activation(dz, z, ACTIVATION)
            dx = (dz.to(tl.float32) - mean_dz[None, :] - centred * projection[None, :]) * scale[None, :]
            store_tile(dX, tile_at(index, n_rows, cols, col_mask, BLOCK_ROWS), dx, VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def elementwise_sum(
    Xs: tl.tuple,
    Y: tl.tuple,
    B_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute Y = activation(sum(Xs) + B)."""
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    if B_ptr is not None:
        bias = tl.load(B_ptr + cols, col_mask).to(tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(n_rows, BLOCK_ROWS), tl.num_programs(1)):
        tile = tile_at(index, n_rows, cols, col_mask, BLOCK_ROWS)
        y = load_sum(Xs, tile, VECTOR).to(tl.float32)
        if B_ptr is not None:
            y += bias[None, :]
        store_tile(Y, tile, activated(y, ACTIVATION), VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def reduce_rows(
    dYs: tl.tuple,
    Saved: tl.tuple,
    dZ: tl.tuple,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute dZ = sum(dYs) * activation'(Saved), and each program's sum of dZ over its rows.

    If Saved is None, there is no activation and dZ is not stored.
    """
    wait_for_previous(PDL)
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(n_rows, BLOCK_ROWS), tl.num_programs(1)):
        tile = tile_at(index, n_rows, cols, col_mask, BLOCK_ROWS)
        grad = load_sum(dYs, tile, VECTOR)
        if Saved is not None:
            grad = through_activation(grad, load_tile(Saved, tile, VECTOR).to(tl.float32), ACTIVATION)
            store_tile(dZ, tile, grad, VECTOR)
        sums += grad.to(tl.float32)
    store_partial(Partial_ptr, tl.sum(sums, 0), cols, col_mask, n_cols)


@triton.jit(do_not_specialize=_SIZES)
def reduce_partial(
    Partial_ptr: tl.tensor, Out_ptrs: tl.tuple, n_parts: tl.tensor, n_cols: tl.tensor, BLOCK_COLS: tl.constexpr
) -> None:
    """Compute Out[i] = the sum of the i-th block of n_parts rows of Partial. Axis 1 of the grid is i."""
    cols, col_mask = program_channels(n_cols, BLOCK_COLS, VECTOR=1)
    block_ptr = Partial_ptr + tl.program_id(1) * n_parts * n_cols
    total, _ = _totals(block_ptr, n_parts, cols, col_mask, n_cols, TWO_SUMS=False, BLOCK_ROWS=256, VECTOR=1)
    for index in tl.static_range(len(Out_ptrs)):
        out_ptrs = Out_ptrs[index] + cols
        tl.store(out_ptrs, total.to(Out_ptrs[index].dtype.element_ty), col_mask & (tl.program_id(1) == index))
