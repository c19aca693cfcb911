"""Update or cast a bucket of tensors in one launch. A program takes one block of one tensor.

The tensors come as tuples with a slot for each, so their addresses are launch arguments, and a CUDA graph needs no
table in memory. Integers in tuples are multiplied by 16 (see `times_16`). The arithmetic rounds exactly as PyTorch's
fused optimizers do or, with FOREACH, as its default ones do.

The weights and state of one launch share a dtype, and the arithmetic is always in fp32. With 16-bit weights, a fused
optimizer rounds only what it stores, whereas a default one rounds the result of each of its `_foreach_*` operations.

If Hyper_ptr is not None, it points to the learning rate. With DYNAMIC it points to a row of hyperparameters, which may
change between a graph's replays:

    0 lr    1 weight_decay    2 momentum or beta1    3 beta2    4 eps
    5 1 - lr * weight_decay   6 1 - beta1            7 1 - beta2
"""

import triton
import triton.language as tl


@triton.jit
def _picked(values: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """Return values[slot], for a slot that is known only at run time."""
    chosen = values[0]
    for index in tl.static_range(1, len(values)):
        chosen = tl.where(slot == index, values[index], chosen)
    return chosen


@triton.jit
def _locate(first_blocks: tl.tuple, numels: tl.tuple, BLOCK_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's slot, the offset of its block in that tensor, and the number of elements from there on."""
    slot = 0
    for index in tl.static_range(1, len(first_blocks)):
        slot += (16 * tl.program_id(0) >= first_blocks[index]).to(tl.int32)
    start = (tl.program_id(0) - _picked(first_blocks, slot) // 16) * BLOCK_SIZE
    return slot, start, _picked(numels, slot) // 16 - start


@triton.jit
def _rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round an fp32 value to DTYPE, and return it as fp32. This generates no code if DTYPE is fp32."""
    return value.to(DTYPE).to(tl.float32)


@triton.jit
def _gradient(
    W_ptr: tl.tensor,
    Grad32_ptr: tl.tensor,
    Grad16_ptr: tl.tensor,
    grad_mode: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Load a block of the gradient as fp32. A 16-bit weight always has a 16-bit gradient.

    For an fp32 weight, `grad_mode` is 0 for an fp32 gradient, 1 for 16 bits, and 2 to store an fp32 copy too. One of
    the two loads is masked off. A branch would keep the other from starting together with the weights' load.
    """
    if W_ptr.dtype.element_ty == tl.float32:
        is_16_bit = grad_mode > 0
        # With eight elements to a thread, and not four as for fp32, threads would have to exchange what they loaded.
        grad16_ptrs = tl.max_contiguous(Grad16_ptr + offsets, 4)
        grad32 = tl.load(Grad32_ptr + offsets, mask & ~is_16_bit)
        grad16 = tl.load(grad16_ptrs, mask & is_16_bit)
        grad = tl.where(is_16_bit, grad16.to(tl.float32), grad32)
        tl.store(Grad32_ptr + offsets, grad, mask & (grad_mode > 1))
    else:
        grad = tl.load(Grad16_ptr + offsets, mask).to(tl.float32)
    return grad


@triton.jit
def _sgd(
    ptrs: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    grad_mode: tl.tensor,
    scalars: tl.tuple,
    HAS_DECAY: tl.constexpr,
    HAS_MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    FOREACH: tl.constexpr,
) -> None:
    W_ptr, Grad32_ptr, Grad16_ptr, Momentum_ptr = ptrs
    lr, weight_decay, momentum, dampening = scalars
    OP_DTYPE: tl.constexpr = W_ptr.dtype.element_ty if FOREACH else tl.float32  # Of each intermediate result.
    weight = tl.load(W_ptr + offsets, mask).to(tl.float32)
    if HAS_MOMENTUM:
        momentum_buffer = tl.load(Momentum_ptr + offsets, mask).to(tl.float32)
    grad = _gradient(W_ptr, Grad32_ptr, Grad16_ptr, grad_mode, offsets, mask)
    if HAS_DECAY:
        grad = _rounded(tl.fma(weight, weight_decay, grad), OP_DTYPE)
    step = grad
    if HAS_MOMENTUM:
        momentum_buffer = tl.fma(grad, 1 - dampening, _rounded(momentum * momentum_buffer, OP_DTYPE))
        momentum_buffer = _rounded(momentum_buffer, OP_DTYPE)
        step = _rounded(tl.fma(momentum_buffer, momentum, grad), OP_DTYPE) if NESTEROV else momentum_buffer
        tl.store(Momentum_ptr + offsets, momentum_buffer, mask)
    tl.store(W_ptr + offsets, tl.fma(-lr, step, weight), mask)


@triton.jit
def multi_tensor_sgd(
    W_ptrs: tl.tuple,
    Grad32_ptrs: tl.tuple,
    Grad16_ptrs: tl.tuple,
    Momentum_ptrs: tl.tuple,
    grad_modes: tl.tuple,
    first_blocks: tl.tuple,
    numels: tl.tuple,
    Hyper_ptr: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    momentum: tl.tensor,
    dampening: tl.tensor,
    HAS_DECAY: tl.constexpr,
    HAS_MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    FOREACH: tl.constexpr,
    DYNAMIC: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Apply SGD, with g = grad + weight_decay * W:

    momentum_buffer = momentum * momentum_buffer + (1 - dampening) * g
    W -= lr * (g + momentum * momentum_buffer if NESTEROV else momentum_buffer)
    """
    slot, start, remaining = _locate(first_blocks, numels, BLOCK_SIZE)
    if Hyper_ptr is not None:
        lr = tl.load(Hyper_ptr)
    if DYNAMIC:
        weight_decay = tl.load(Hyper_ptr + 1)
        momentum = tl.load(Hyper_ptr + 2)
    ptrs = _picked(W_ptrs, slot), _picked(Grad32_ptrs, slot), _picked(Grad16_ptrs, slot), _picked(Momentum_ptrs, slot)
    scalars = lr, weight_decay, momentum, dampening
    grad_mode = _picked(grad_modes, slot) // 16
    index = tl.arange(0, BLOCK_SIZE)
    if remaining >= BLOCK_SIZE:  # Triton moves 16 bytes at once only under a mask that is the same throughout.
        _sgd(ptrs, start + index, index >= 0, grad_mode, scalars, HAS_DECAY, HAS_MOMENTUM, NESTEROV, FOREACH)
    else:
        _sgd(ptrs, start + index, index < remaining, grad_mode, scalars, HAS_DECAY, HAS_MOMENTUM, NESTEROV, FOREACH)


@triton.jit
def _adam(
    ptrs: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    grad_mode: tl.tensor,
    scalars: tl.tuple,
    Hyper_ptr: tl.tensor,
    HAS_DECAY: tl.constexpr,
    COUPLED_DECAY: tl.constexpr,
    FOREACH: tl.constexpr,
) -> None:
    W_ptr, Grad32_ptr, Grad16_ptr, ExpAvg_ptr, ExpAvgSq_ptr = ptrs
    lr, weight_decay, beta1, beta2, eps, correction1, correction2 = scalars
    OP_DTYPE: tl.constexpr = W_ptr.dtype.element_ty if FOREACH else tl.float32  # Of each intermediate result.
    weight = tl.load(W_ptr + offsets, mask).to(tl.float32)
    exp_avg = tl.load(ExpAvg_ptr + offsets, mask).to(tl.float32)
    exp_avg_sq = tl.load(ExpAvgSq_ptr + offsets, mask).to(tl.float32)
    grad = _gradient(W_ptr, Grad32_ptr, Grad16_ptr, grad_mode, offsets, mask)
    if HAS_DECAY:
        if COUPLED_DECAY:
            grad = _rounded(tl.fma(weight, weight_decay, grad), OP_DTYPE)
        elif FOREACH:
            weight = _rounded(weight * tl.load(Hyper_ptr + 5), OP_DTYPE)
        else:
            weight = tl.fma(-(lr * weight_decay), weight, weight)
    if FOREACH:  # The corrections are lr / (1 - beta1 ** step) and √(1 - beta2 ** step), computed on the host.
        rate = tl.load(Hyper_ptr + 6)
        gap = grad - exp_avg
        exp_avg = tl.where(rate < 0.5, tl.fma(rate, gap, exp_avg), tl.fma(rate - 1, gap, grad))  # As in torch.lerp.
        exp_avg = _rounded(exp_avg, OP_DTYPE)
        exp_avg_sq = tl.fma(tl.load(Hyper_ptr + 7), grad * grad, _rounded(exp_avg_sq * beta2, OP_DTYPE))
        exp_avg_sq = _rounded(exp_avg_sq, OP_DTYPE)
        step_size = -correction1
        denominator = _rounded(tl.sqrt_rn(exp_avg_sq), OP_DTYPE)
        denominator = _rounded(tl.div_rn(denominator, correction2), OP_DTYPE)
        denominator = _rounded(denominator + eps, OP_DTYPE)
        weight = tl.fma(step_size, tl.div_rn(exp_avg, denominator), weight)
    else:  # The corrections are beta1 ** step and beta2 ** step.
        exp_avg = tl.fma(beta1, exp_avg, tl.fma(-beta1, grad, grad))
        exp_avg_sq = tl.fma(beta2, exp_avg_sq, tl.fma(-beta2, grad * grad, grad * grad))
        step_size = tl.div_rn(lr, 1 - correction1)
        denominator = tl.div_rn(tl.sqrt_rn(exp_avg_sq), tl.sqrt_rn(1 - correction2)) + eps
        weight -= tl.div_rn(step_size * exp_avg, denominator)
    tl.store(ExpAvg_ptr + offsets, exp_avg, mask)
    tl.store(ExpAvgSq_ptr + offsets, exp_avg_sq, mask)
    tl.store(W_ptr + offsets, weight, mask)


@triton.jit(do_not_specialize_on_alignment=["Correction1_ptr", "Correction2_ptr"])
def multi_tensor_adam(
    W_ptrs: tl.tuple,
    Grad32_ptrs: tl.tuple,
    Grad16_ptrs: tl.tuple,
    ExpAvg_ptrs: tl.tuple,
    ExpAvgSq_ptrs: tl.tuple,
    Correction1_ptr: tl.tensor,
    Correction2_ptr: tl.tensor,
    grad_modes: tl.tuple,
    first_blocks: tl.tuple,
    numels: tl.tuple,
    Hyper_ptr: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    HAS_DECAY: tl.constexpr,
    COUPLED_DECAY: tl.constexpr,
    FOREACH: tl.constexpr,
    DYNAMIC: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Apply Adam, after grad += weight_decay * W with COUPLED_DECAY, or else W -= lr * weight_decay * W:

    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad²
    W -= lr / (1 - beta1 ** step) * exp_avg / (√exp_avg_sq / √(1 - beta2 ** step) + eps)
    """
    slot, start, remaining = _locate(first_blocks, numels, BLOCK_SIZE)
    if Hyper_ptr is not None:
        lr = tl.load(Hyper_ptr)
    if DYNAMIC:
        weight_decay = tl.load(Hyper_ptr + 1)
        beta1 = tl.load(Hyper_ptr + 2)
        beta2 = tl.load(Hyper_ptr + 3)
        eps = tl.load(Hyper_ptr + 4)
    ptrs = (
        _picked(W_ptrs, slot),
        _picked(Grad32_ptrs, slot),
        _picked(Grad16_ptrs, slot),
        _picked(ExpAvg_ptrs, slot),
        _picked(ExpAvgSq_ptrs, slot),
    )
    scalars = lr, weight_decay, beta1, beta2, eps, tl.load(Correction1_ptr + slot), tl.load(Correction2_ptr + slot)
    grad_mode = _picked(grad_modes, slot) // 16
    index = tl.arange(0, BLOCK_SIZE)
    if remaining >= BLOCK_SIZE:  # As in multi_tensor_sgd.
        _adam(ptrs, start + index, index >= 0, grad_mode, scalars, Hyper_ptr, HAS_DECAY, COUPLED_DECAY, FOREACH)
    else:
        _adam(ptrs, start + index, index < remaining, grad_mode, scalars, Hyper_ptr, HAS_DECAY, COUPLED_DECAY, FOREACH)


@triton.jit
def copy_bucket(
    X_ptrs: tl.tuple, Y_ptrs: tl.tuple, first_blocks: tl.tuple, numels: tl.tuple, BLOCK_SIZE: tl.constexpr
) -> None:
    """Compute Y[i] = X[i], cast to Y's dtype, for each slot i."""
    slot, start, remaining = _locate(first_blocks, numels, BLOCK_SIZE)
    index = tl.arange(0, BLOCK_SIZE)
    x_ptrs = _picked(X_ptrs, slot) + start + index
    y_ptrs = _picked(Y_ptrs, slot) + start + index
    if remaining >= BLOCK_SIZE:
        tl.store(y_ptrs, tl.load(x_ptrs).to(y_ptrs.dtype.element_ty))
    else:
        tl.store(y_ptrs, tl.load(x_ptrs, index < remaining).to(y_ptrs.dtype.element_ty), index < remaining)
