"""Updates and casts of a bucket of tensors in one launch. A program takes one block of one tensor.

The tensors come as tuples of one length, so their addresses are in the launch, and a captured graph needs no table.
The arithmetic is that of PyTorch's fused optimizers, rounding for rounding, or with FOREACH that of its default ones.
With LIVE, the settings are read from a row at `rate_at`, so that they may change between a graph's replays:

    rate, decay, momentum or beta1, beta2, epsilon, 1 - rate * decay, 1 - beta1, 1 - beta2
"""

import triton
import triton.language as tl


@triton.jit
def _picked(options: tl.tuple, slot: tl.tensor) -> tl.tensor:
    chosen = options[0]
    for index in tl.static_range(1, len(options)):
        chosen = tl.where(slot == index, options[index], chosen)
    return chosen


@triton.jit
def _locate(first_blocks: tl.tuple, counts: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tensor, where in it its block starts, and how many values are left from there."""
    slot = 0
    for index in tl.static_range(1, len(first_blocks)):
        slot += (16 * tl.program_id(0) >= first_blocks[index]).to(tl.int32)
    start = (tl.program_id(0) - _picked(first_blocks, slot) // 16) * BLOCK
    return slot, start, _picked(counts, slot) // 16 - start


@triton.jit
def _gradient(exact: tl.tensor, rounded: tl.tensor, cast: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Of the two loads, each program makes one. Neither branches, so both start together with the weights'.

    `cast` is 0 for a gradient in fp32, 1 for a narrow one, and 2 for one whose fp32 copy is stored.
    """
    is_cast = cast > 0
    in_fours = tl.max_contiguous(rounded + at, 4)  # In eights, threads would have to exchange what they loaded.
    wide, narrow = tl.load(exact + at, inside & ~is_cast), tl.load(in_fours, inside & is_cast)
    gradient = tl.where(is_cast, narrow.to(tl.float32), wide)
    tl.store(exact + at, gradient, inside & (cast > 1))
    return gradient


@triton.jit
def _sgd(
    tensors: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    cast: tl.tensor,
    settings: tl.tuple,
    DECAYS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
) -> None:
    weights, exact, rounded, velocities = tensors
    rate, decay, momentum, dampening = settings
    weight = tl.load(weights + at, inside)
    if MOMENTUM:
        velocity = tl.load(velocities + at, inside)
    gradient = _gradient(exact, rounded, cast, at, inside)
    if DECAYS:
        gradient = tl.fma(weight, decay, gradient)
    step = gradient
    if MOMENTUM:
        velocity = tl.fma(gradient, 1 - dampening, momentum * velocity)
        step = tl.fma(velocity, momentum, gradient) if NESTEROV else velocity
        tl.store(velocities + at, velocity, inside)
    tl.store(weights + at, tl.fma(-rate, step, weight), inside)


@triton.jit
def multi_tensor_sgd(
    weights: tl.tuple,
    exact: tl.tuple,
    rounded: tl.tuple,
    velocities: tl.tuple,
    casts: tl.tuple,
    first_blocks: tl.tuple,
    counts: tl.tuple,
    rate_at: tl.tensor,
    rate: tl.tensor,
    decay: tl.tensor,
    momentum: tl.tensor,
    dampening: tl.tensor,
    DECAYS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    LIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, start, left = _locate(first_blocks, counts, BLOCK)
    if rate_at is not None:
        rate = tl.load(rate_at)
    if LIVE:
        decay, momentum = tl.load(rate_at + 1), tl.load(rate_at + 2)
    tensors = _picked(weights, slot), _picked(exact, slot), _picked(rounded, slot), _picked(velocities, slot)
    settings, cast, index = (rate, decay, momentum, dampening), _picked(casts, slot) // 16, tl.arange(0, BLOCK)
    if left >= BLOCK:  # Only with a mask that is the same throughout does Triton move 16 bytes at once.
        _sgd(tensors, start + index, index >= 0, cast, settings, DECAYS, MOMENTUM, NESTEROV)
    else:
        _sgd(tensors, start + index, index < left, cast, settings, DECAYS, MOMENTUM, NESTEROV)


@triton.jit
def _adam(
    tensors: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    cast: tl.tensor,
    settings: tl.tuple,
    row: tl.tensor,
    DECAYS: tl.constexpr,
    COUPLED: tl.constexpr,
    FOREACH: tl.constexpr,
) -> None:
    weights, exact, rounded, averages, squares = tensors
    rate, decay, beta1, beta2, epsilon, power1, power2 = settings
    weight, average, square = (
        tl.load(weights + at, inside),
        tl.load(averages + at, inside),
        tl.load(squares + at, inside),
    )
    gradient = _gradient(exact, rounded, cast, at, inside)
    if DECAYS:
        if COUPLED:
            gradient = tl.fma(weight, decay, gradient)
        elif FOREACH:
            weight = weight * tl.load(row + 5)
        else:
            weight = tl.fma(-(rate * decay), weight, weight)
    if FOREACH:  # In place of the powers, the host gives the step size and the root of the second bias correction.
        share, gap = tl.load(row + 6), gradient - average
        average = tl.where(share < 0.5, tl.fma(share, gap, average), tl.fma(share - 1, gap, gradient))
        square = tl.fma(tl.load(row + 7), gradient * gradient, square * beta2)
        weight = tl.fma(-power1, tl.div_rn(average, tl.div_rn(tl.sqrt_rn(square), power2) + epsilon), weight)
    else:
        average = tl.fma(beta1, average, tl.fma(-beta1, gradient, gradient))
        square = tl.fma(beta2, square, tl.fma(-beta2, gradient * gradient, gradient * gradient))
        step_size = tl.div_rn(rate, 1 - power1)
        scale = tl.div_rn(tl.sqrt_rn(square), tl.sqrt_rn(1 - power2)) + epsilon
        weight -= tl.div_rn(step_size * average, scale)
    tl.store(averages + at, average, inside)
    tl.store(squares + at, square, inside)
    tl.store(weights + at, weight, inside)


@triton.jit(do_not_specialize_on_alignment=["powers1", "powers2"])
def multi_tensor_adam(
    weights: tl.tuple,
    exact: tl.tuple,
    rounded: tl.tuple,
    averages: tl.tuple,
    squares: tl.tuple,
    powers1: tl.tensor,
    powers2: tl.tensor,
    casts: tl.tuple,
    first_blocks: tl.tuple,
    counts: tl.tuple,
    rate_at: tl.tensor,
    rate: tl.tensor,
    decay: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    epsilon: tl.tensor,
    DECAYS: tl.constexpr,
    COUPLED: tl.constexpr,
    FOREACH: tl.constexpr,
    LIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, start, left = _locate(first_blocks, counts, BLOCK)
    if rate_at is not None:
        rate = tl.load(rate_at)
    if LIVE:
        decay, beta1 = tl.load(rate_at + 1), tl.load(rate_at + 2)
        beta2, epsilon = tl.load(rate_at + 3), tl.load(rate_at + 4)
    tensors = (
        _picked(weights, slot),
        _picked(exact, slot),
        _picked(rounded, slot),
        _picked(averages, slot),
        _picked(squares, slot),
    )
    settings = rate, decay, beta1, beta2, epsilon, tl.load(powers1 + slot), tl.load(powers2 + slot)
    cast, index = _picked(casts, slot) // 16, tl.arange(0, BLOCK)
    if left >= BLOCK:
        _adam(tensors, start + index, index >= 0, cast, settings, rate_at, DECAYS, COUPLED, FOREACH)
    else:
        _adam(tensors, start + index, index < left, cast, settings, rate_at, DECAYS, COUPLED, FOREACH)


@triton.jit
def copy_bucket(
    sources: tl.tuple, results: tl.tuple, first_blocks: tl.tuple, counts: tl.tuple, BLOCK: tl.constexpr
) -> None:
    slot, start, left = _locate(first_blocks, counts, BLOCK)
    index = tl.arange(0, BLOCK)
    source, result = _picked(sources, slot) + start + index, _picked(results, slot) + start + index
    if left >= BLOCK:
        tl.store(result, tl.load(source).to(result.dtype.element_ty))
    else:
        tl.store(result, tl.load(source, index < left).to(result.dtype.element_ty), index < left)
