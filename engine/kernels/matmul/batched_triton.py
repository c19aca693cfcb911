"""A batch of matrix products with any strides. A matrix is a tuple of its pointer and its three strides."""

import triton
import triton.language as tl


@triton.jit
def _pointers(X: tl.tuple, index: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return X[0] + index * X[1] + rows[:, None] * X[2] + cols[None, :] * X[3]


@triton.jit
def batched_gemm(
    A: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    depth: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of C = A · B."""
    program = tl.program_id(0)
    row_tiles, col_tiles = tl.cdiv(n_rows, BLOCK_ROWS), tl.cdiv(n_cols, BLOCK_COLS)
    index = program // (row_tiles * col_tiles)
    rows = program // col_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    cols = program % col_tiles * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for start in range(0, depth, BLOCK_DEPTH):
        inner = start + tl.arange(0, BLOCK_DEPTH)
        a = tl.load(_pointers(A, index, rows, inner), (rows < n_rows)[:, None] & (inner < depth)[None, :], 0.0)
        b = tl.load(_pointers(B, index, inner, cols), (inner < depth)[:, None] & (cols < n_cols)[None, :], 0.0)
        total = tl.dot(a, b, total)
    in_range = (rows < n_rows)[:, None] & (cols < n_cols)[None, :]
    tl.store(_pointers(C, index, rows, cols), total.to(C[0].dtype.element_ty), in_range)
