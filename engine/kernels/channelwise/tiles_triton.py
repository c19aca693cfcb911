"""What the kernels that work on tiles of a matrix of n_rows × n_cols share. It has a column for each channel.

An argument such as X is a matrix: a pair of a pointer and 16 times its row stride (see `times_16`). One such as W_ptr
points to a vector with a value for each column. Axis 0 of the grid divides the columns, and axis 1 the rows.

With PDL (programmatic dependent launch), a kernel may start while the previous one ends, so it first waits for that
one's results. A sum of gradients is rounded after each term, as it is by PyTorch's separate kernels.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_wait()


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_launch_dependents()


@triton.jit
def program_channels(n_cols: tl.tensor, BLOCK_COLS: tl.constexpr, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's columns, and their mask."""
    cols = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return cols, cols < n_cols // VECTOR * VECTOR  # Shown a multiple of VECTOR, Triton vectorises the loads.


@triton.jit
def tile_at(
    index: tl.tensor, n_rows: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a tile: its rows, its columns and its mask."""
    rows = index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return rows[:, None], cols[None, :], (rows < n_rows)[:, None] & col_mask[None, :]


@triton.jit
def row_stride_of(matrix: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """Return a matrix's row stride, in a form that shows Triton that it is a multiple of VECTOR."""
    return (matrix[1] // (16 * VECTOR) * VECTOR).to(tl.int32)


@triton.jit
def _addresses(matrix: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return matrix[0] + (tile[0] * row_stride_of(matrix, VECTOR) + tile[1])


@triton.jit
def load_tile(matrix: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(matrix, tile, VECTOR), tile[2], 0.0)


@triton.jit
def store_tile(matrix: tl.tuple, tile: tl.tuple, value: tl.tensor, VECTOR: tl.constexpr) -> None:
    tl.store(_addresses(matrix, tile, VECTOR), value.to(matrix[0].dtype.element_ty), tile[2])


@triton.jit
def load_sum(matrices: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    total = load_tile(matrices[0], tile, VECTOR)
    for index in tl.static_range(1, len(matrices)):
        total = (total.to(tl.float32) + load_tile(matrices[index], tile, VECTOR).to(tl.float32)).to(total.dtype)
    return total


@triton.jit
def store_partial(
    Partial_ptr: tl.tensor, value: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, n_cols: tl.tensor
) -> None:
    """Store this program's row of partial sums."""
    tl.store(Partial_ptr + tl.program_id(1) * n_cols + cols, value, col_mask)


@triton.jit
def load_norm_vectors(
    Mean_ptr: tl.tensor, Rstd_ptr: tl.tensor, W_ptr: tl.tensor, B_ptr: tl.tensor, cols: tl.tensor, col_mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return a normalisation's mean, rstd, weight and bias at these columns."""
    mean = tl.load(Mean_ptr + cols, col_mask, 0.0)
    rstd = tl.load(Rstd_ptr + cols, col_mask, 0.0)
    weight = tl.load(W_ptr + cols, col_mask, 0.0)
    bias = weight if B_ptr is None else tl.load(B_ptr + cols, col_mask, 0.0)  # A placeholder without B.
    return mean, rstd, weight, bias


@triton.jit
def normalised(centred: tl.tensor, weight: tl.tensor, rstd: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Return centred * weight * rstd + bias. Both passes use this, so they agree on the sign that a ReLU sees."""
    return tl.fma(centred * weight[None, :], rstd[None, :], bias[None, :])
