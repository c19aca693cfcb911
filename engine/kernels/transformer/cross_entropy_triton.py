"""Cross-entropy over a row-major matrix of logits, with a row for each sample and n_cols classes.

A row is row_length elements long. If that is more than n_cols, the rest is padding.

Each row's logsumexp is stored as two numbers, max(logits) and log Σ exp(logits - max(logits)). Their sum would lose
the smaller one's last digits.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_FP32_MIN = tl.constexpr(-3.4028234e38)  # Finite, so that subtracting it from a logit of -inf gives no NaN.


@triton.jit(do_not_specialize=["n_cols", "row_length", "ignore_index"])
def log_softmax_rows(
    Logits_ptr: tl.tensor,
    Targets_ptr: tl.tensor,
    Logsumexp_ptr: tl.tensor,
    Losses_ptr: tl.tensor,
    n_cols: tl.tensor,
    row_length: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Compute one row's loss = logsumexp(logits) - logits[target], or 0 if the target is ignore_index.

    This is online softmax: each group of eight columns keeps a running maximum, and a sum of exponentials below it.
    """
    row = tl.program_id(0)
    row_length = row_length // VECTOR * VECTOR  # Shown a multiple of VECTOR, Triton vectorises the loads.
    Logits_ptr += row * row_length
    cols = tl.arange(0, BLOCK_SIZE // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    running_max = tl.full((BLOCK_SIZE // 8,), _FP32_MIN, tl.float32)
    sum_exp = tl.zeros((BLOCK_SIZE // 8,), tl.float32)
    next_logits = tl.load(Logits_ptr + cols, cols < row_length, float("-inf"))
    for start in range(BLOCK_SIZE, n_cols + BLOCK_SIZE, BLOCK_SIZE):
        logits = tl.where(start - BLOCK_SIZE + cols < n_cols, next_logits.to(tl.float32), float("-inf"))
        next_logits = tl.load(Logits_ptr + start + cols, start + cols < row_length, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        rescaled = sum_exp * tl.exp2((running_max - new_max) * _LOG2_E)
        sum_exp = rescaled + tl.sum(tl.exp2((logits - new_max[:, None]) * _LOG2_E), 1)
        running_max = new_max
    row_max = tl.max(running_max, 0)
    log_sum = tl.log(tl.sum(sum_exp * tl.exp2((running_max - row_max) * _LOG2_E), 0))
    target = tl.load(Targets_ptr + row)
    logit = tl.load(Logits_ptr + target, (target >= 0) & (target < n_cols), float("nan")).to(tl.float32)
    tl.store(Logsumexp_ptr + 2 * row, row_max)
    tl.store(Logsumexp_ptr + 2 * row + 1, log_sum)
    tl.store(Losses_ptr + row, tl.where(target == ignore_index, 0.0, row_max - logit + log_sum))


@triton.jit(do_not_specialize=["n_rows", "ignore_index"])
def reduce_losses(
    Losses_ptr: tl.tensor,
    Targets_ptr: tl.tensor,
    Loss_ptr: tl.tensor,
    Count_ptr: tl.tensor,
    n_rows: tl.tensor,
    ignore_index: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute Count = the number of targets that are not ignored, and Loss = Σ Losses, divided by Count if MEAN."""
    sums = tl.zeros((BLOCK_SIZE,), tl.float32)
    counts = tl.zeros((BLOCK_SIZE,), tl.int32)
    for start in range(0, n_rows, BLOCK_SIZE):
        rows = start + tl.arange(0, BLOCK_SIZE)
        sums += tl.load(Losses_ptr + rows, rows < n_rows, 0.0)
        targets = tl.load(Targets_ptr + rows, rows < n_rows, 0)
        counts += ((targets != ignore_index) & (rows < n_rows)).to(tl.int32)
    total = tl.sum(sums, 0)
    count = tl.sum(counts, 0).to(tl.float32)
    tl.store(Loss_ptr, (total / count if MEAN else total).to(Loss_ptr.dtype.element_ty))
    tl.store(Count_ptr, count.to(Count_ptr.dtype.element_ty))


@triton.jit(do_not_specialize=["n_cols", "row_length", "result_row_length", "ignore_index"])
def softmax_less_target(
    Logits_ptr: tl.tensor,
    Targets_ptr: tl.tensor,
    Logsumexp_ptr: tl.tensor,
    dLoss_ptr: tl.tensor,
    Count_ptr: tl.tensor,
    dLogits_ptr: tl.tensor,
    n_cols: tl.tensor,
    row_length: tl.tensor,
    result_row_length: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    RESULT_VECTOR: tl.constexpr,
) -> None:
    """Compute dLogits = (softmax(Logits) - one_hot(Targets)) * dLoss / Count, or 0 in an ignored row and in padding.

    The last rows come first, since the forward pass has just left them in L2.
    """
    row_length = row_length // VECTOR * VECTOR
    result_row_length = result_row_length // RESULT_VECTOR * RESULT_VECTOR
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks_per_row = tl.cdiv(result_row_length, BLOCK_SIZE)
    row = program // blocks_per_row
    cols = program % blocks_per_row * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    logits = tl.load(Logits_ptr + row * row_length + cols, cols < row_length).to(tl.float32)
    target = tl.load(Targets_ptr + row)
    scale = tl.load(dLoss_ptr).to(tl.float32)
    if Count_ptr is not None:
        scale /= tl.load(Count_ptr).to(tl.float32)
    row_max = tl.load(Logsumexp_ptr + 2 * row)
    log_sum = tl.load(Logsumexp_ptr + 2 * row + 1)
    softmax = tl.exp2((logits - row_max) * _LOG2_E - log_sum * _LOG2_E)
    unscaled = tl.where(cols == target.to(tl.int32), softmax - 1, softmax)
    dlogits = tl.where(cols < n_cols, unscaled * tl.where(target == ignore_index, 0.0, scale), 0.0)
    dlogits_ptrs = dLogits_ptr + row * result_row_length + cols
    tl.store(dlogits_ptrs, dlogits.to(dLogits_ptr.dtype.element_ty), cols < result_row_length)
