"""LayerNorm's backward, over a row-major matrix of n_rows × n_cols."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_rows", "n_cols"])
def layer_norm_backward(
    dY_ptrs: tl.tuple,
    X_ptr: tl.tensor,
    Mean_ptr: tl.tensor,
    Rstd_ptr: tl.tensor,
    W_ptr: tl.tensor,
    Residual_ptr: tl.tensor,
    dX_ptr: tl.tensor,
    dX16_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    N_SUMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Compute, with dY the sum of the incoming gradients and each mean taken along a row:

        x_hat = (X - Mean) * Rstd
        dX = (dY * W - mean(dY * W) - x_hat * mean(dY * W * x_hat)) * Rstd + Residual

    dX is stored through whichever of its two pointers are not None. Partial is [N_SUMS, programs, n_cols], and gets
    each program's sums over its rows of dY * x_hat, of dY and, if N_SUMS is 3, of dX.
    """
    n_cols = n_cols // VECTOR * VECTOR  # Shown a multiple of VECTOR, Triton vectorises the loads.
    cols = tl.arange(0, BLOCK_COLS)
    part = tl.program_id(0)
    n_parts = tl.num_programs(0)
    col_mask = cols < n_cols
    inv_n_cols = 1 / n_cols.to(tl.float32)
    weight = tl.load(W_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
    dw_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    db_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    dx_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for index in tl.range(part, tl.cdiv(n_rows, BLOCK_ROWS), n_parts, num_stages=NUM_STAGES):
        rows = index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets = rows * n_cols + cols[None, :]
        mask = (rows < n_rows) & col_mask[None, :]
        x = tl.load(X_ptr + offsets, mask, 0.0).to(tl.float32)
        dy = tl.load(dY_ptrs[0] + offsets, mask, 0.0).to(tl.float32)
        for term in tl.static_range(1, len(dY_ptrs)):
            dy += tl.load(dY_ptrs[term] + offsets, mask, 0.0).to(tl.float32)
        if Residual_ptr is not None:
            residual = tl.load(Residual_ptr + offsets, mask, 0.0).to(tl.float32)
        rstd = tl.load(Rstd_ptr + rows, rows < n_rows, 0.0).to(tl.float32)
        x_hat = (x - tl.load(Mean_ptr + rows, rows < n_rows, 0.0).to(tl.float32)) * rstd
        dw_sums += dy * x_hat
        db_sums += dy
        wdy = dy * weight
        mean_wdy, projection = tl.split(tl.sum(tl.join(wdy, wdy * x_hat), 1) * inv_n_cols)  # One reduction for both.
        dx = (wdy - mean_wdy[:, None] - x_hat * projection[:, None]) * rstd
        if Residual_ptr is not None:
            dx += residual
        if dX_ptr is not None:
            tl.store(dX_ptr + offsets, dx.to(dX_ptr.dtype.element_ty), mask)
        if dX16_ptr is not None:
            tl.store(dX16_ptr + offsets, dx.to(dX16_ptr.dtype.element_ty), mask)
        dx_sums += dx
    Partial_ptr += part * n_cols + cols
    tl.store(Partial_ptr, tl.sum(dw_sums, 0), col_mask)
    tl.store(Partial_ptr + n_parts * n_cols, tl.sum(db_sums, 0), col_mask)
    if N_SUMS == 3:
        tl.store(Partial_ptr + 2 * n_parts * n_cols, tl.sum(dx_sums, 0), col_mask)
