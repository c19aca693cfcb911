"""Kernels that reduce along each row of a dense matrix: LayerNorm's backward, and cross-entropy."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LEAST = tl.constexpr(-3.4028234e38)  # Finite, so that it can be taken from a score of minus infinity.


@triton.jit(do_not_specialize=["rows", "channels"])
def layer_norm_backward(
    gradients: tl.tuple,
    source: tl.tensor,
    means: tl.tensor,
    inverse_deviations: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    narrow: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channels = channels // VECTOR * VECTOR  # Knowing a multiple, Triton loads VECTOR values at once.
    channel, part, parts = tl.arange(0, CHANNELS), tl.program_id(0), tl.num_programs(0)
    live, share = channel < channels, 1 / channels.to(tl.float32)
    weight = tl.load(weights + channel, live, 0.0).to(tl.float32)[None, :]
    for_weight = tl.zeros((ROWS, CHANNELS), tl.float32)
    for_bias = tl.zeros((ROWS, CHANNELS), tl.float32)
    of_output = tl.zeros((ROWS, CHANNELS), tl.float32)
    for index in tl.range(part, tl.cdiv(rows, ROWS), parts, num_stages=STAGES):
        row = index * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * channels + channel[None, :], (row < rows) & live[None, :]
        value = tl.load(source + at, inside, 0.0).to(tl.float32)
        gradient = tl.load(gradients[0] + at, inside, 0.0).to(tl.float32)
        for term in tl.static_range(1, len(gradients)):
            gradient += tl.load(gradients[term] + at, inside, 0.0).to(tl.float32)
        if residual is not None:
            onward = tl.load(residual + at, inside, 0.0).to(tl.float32)
        inverse_deviation = tl.load(inverse_deviations + row, row < rows, 0.0).to(tl.float32)
        normalised = (value - tl.load(means + row, row < rows, 0.0).to(tl.float32)) * inverse_deviation
        for_weight += gradient * normalised
        for_bias += gradient
        gradient *= weight
        average, slope = tl.split(tl.sum(tl.join(gradient, gradient * normalised), 1) * share)
        output = (gradient - average[:, None] - normalised * slope[:, None]) * inverse_deviation
        if residual is not None:
            output += onward
        if result is not None:
            tl.store(result + at, output.to(result.dtype.element_ty), inside)
        if narrow is not None:
            tl.store(narrow + at, output.to(narrow.dtype.element_ty), inside)
        of_output += output
    partial += part * channels + channel
    tl.store(partial, tl.sum(for_weight, 0), live)
    tl.store(partial + parts * channels, tl.sum(for_bias, 0), live)
    if SUMS == 3:
        tl.store(partial + 2 * parts * channels, tl.sum(of_output, 0), live)


@triton.jit(do_not_specialize=["classes", "ignored"])
def log_softmax_rows(
    scores: tl.tensor,
    targets: tl.tensor,
    normalisers: tl.tensor,
    losses: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each run of eight classes keeps the largest score so far, and the sum of the exponentials below it."""
    row, classes = tl.program_id(0), classes // VECTOR * VECTOR
    scores += row * classes
    place = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    largest, total = tl.full((BLOCK // 8,), _LEAST, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    ahead = tl.load(scores + place, place < classes, float("-inf"))
    for start in range(BLOCK, classes + BLOCK, BLOCK):
        current = ahead.to(tl.float32)
        ahead = tl.load(scores + start + place, start + place < classes, float("-inf"))
        larger = tl.maximum(largest, tl.max(current, 1))
        total = total * tl.exp2((largest - larger) * _LOG2_E) + tl.sum(
            tl.exp2((current - larger[:, None]) * _LOG2_E), 1
        )
        largest = larger
    top = tl.max(largest, 0)
    rest = tl.log(tl.sum(total * tl.exp2((largest - top) * _LOG2_E), 0))
    target = tl.load(targets + row)
    score = tl.load(scores + target, (target >= 0) & (target < classes), float("nan")).to(tl.float32)
    tl.store(normalisers + 2 * row, top)  # Added up, they would lose the smaller one's last digits.
    tl.store(normalisers + 2 * row + 1, rest)
    tl.store(losses + row, tl.where(target == ignored, 0.0, top - score + rest))


@triton.jit(do_not_specialize=["rows", "ignored"])
def reduce_losses(
    losses: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    ignored: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        sums += tl.load(losses + row, row < rows, 0.0)
        counts += ((tl.load(targets + row, row < rows, 0) != ignored) & (row < rows)).to(tl.int32)
    total, counted = tl.sum(sums, 0), tl.sum(counts, 0).to(tl.float32)
    tl.store(loss, (total / counted if MEAN else total).to(loss.dtype.element_ty))
    tl.store(count, counted.to(count.dtype.element_ty))


@triton.jit(do_not_specialize=["classes", "ignored"])
def softmax_less_target(
    scores: tl.tensor,
    targets: tl.tensor,
    normalisers: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    result: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """The last rows come first, since the forward pass has just left them in L2."""
    classes, program = classes // VECTOR * VECTOR, tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = tl.cdiv(classes, BLOCK)
    row, place = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + row * classes + place, place < classes).to(tl.float32)
    target, scale = tl.load(targets + row), tl.load(gradient).to(tl.float32)
    if count is not None:
        scale /= tl.load(count).to(tl.float32)
    top, rest = tl.load(normalisers + 2 * row), tl.load(normalisers + 2 * row + 1)
    chance = tl.exp2((score - top) * _LOG2_E - rest * _LOG2_E)
    value = tl.where(place == target.to(tl.int32), chance - 1, chance) * tl.where(target == ignored, 0.0, scale)
    tl.store(result + row * classes + place, value.to(result.dtype.element_ty), place < classes)
