"""Kernels that reduce along each row of a dense matrix: LayerNorm's backward, and cross-entropy."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LEAST = tl.constexpr(-3.4028234e38)  # Finite, so that it can be taken from a score of minus infinity.


@triton.jit
def _load_chunks(start: tl.tensor, channel: tl.tensor, length: tl.tensor, CHUNKS: tl.constexpr) -> tl.tuple:
    """`start` points at each row's first chunk, whose channels are `channel`."""
    chunks = ()
    for index in tl.static_range(CHUNKS):
        offset = index * channel.shape[1]
        chunks += (tl.load(start + offset, channel < length - offset, 0.0).to(tl.float32),)
    return chunks


@triton.jit
def _store_chunks(start: tl.tensor, chunks: tl.tuple, channel: tl.tensor, length: tl.tensor) -> None:
    for index in tl.static_range(len(chunks)):
        offset = index * channel.shape[1]
        tl.store(start + offset, chunks[index].to(start.dtype.element_ty), channel < length - offset)


@triton.jit
def _plus(chunks: tl.tuple, others: tl.tuple) -> tl.tuple:
    sums = ()
    for index in tl.static_range(len(chunks)):
        sums += (chunks[index] + others[index],)
    return sums


@triton.jit
def _times(chunks: tl.tuple, others: tl.tuple) -> tl.tuple:
    products = ()
    for index in tl.static_range(len(chunks)):
        products += (chunks[index] * others[index],)
    return products


@triton.jit
def _row_sums(chunks: tl.tuple) -> tl.tensor:
    total = chunks[0]
    for index in tl.static_range(1, len(chunks)):
        total += chunks[index]
    return tl.sum(total, 1, keep_dims=True)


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
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A row is a tuple of chunks, each of four values a thread. So few warps share a row, and little is padding."""
    channels = channels // VECTOR * VECTOR  # Knowing a multiple, Triton loads VECTOR values at once.
    channel, part, parts = tl.arange(0, CHUNK)[None, :], tl.program_id(0), tl.num_programs(0)
    share, nowhere = 1 / channels.to(tl.float32), tl.zeros((ROWS, CHUNK), tl.int32)
    weight = _load_chunks(weights + (nowhere + channel), channel, channels, CHUNKS)
    for_weight = [tl.zeros_like(chunk) for chunk in weight]
    for_bias, of_output = for_weight, for_weight
    for index in range(part, tl.cdiv(rows, ROWS), parts):
        row = index * ROWS + tl.arange(0, ROWS)[:, None]
        at, length = row * channels + channel, tl.where(row < rows, channels, 0)
        values, gradient = (
            _load_chunks(source + at, channel, length, CHUNKS),
            _load_chunks(gradients[0] + at, channel, length, CHUNKS),
        )
        for term in tl.static_range(1, len(gradients)):
            gradient = _plus(gradient, _load_chunks(gradients[term] + at, channel, length, CHUNKS))
        if residual is not None:
            onward = _load_chunks(residual + at, channel, length, CHUNKS)
        mean = tl.load(means + row, row < rows, 0.0).to(tl.float32)
        inverse_deviation = tl.load(inverse_deviations + row, row < rows, 0.0).to(tl.float32)
        normalised = [(value - mean) * inverse_deviation for value in values]
        for_weight, for_bias = _plus(for_weight, _times(gradient, normalised)), _plus(for_bias, gradient)
        weighted = _times(gradient, weight)
        average, slope = _row_sums(weighted) * share, _row_sums(_times(weighted, normalised)) * share
        unscaled = _plus(weighted, [-(average + value * slope) for value in normalised])
        output = [value * inverse_deviation for value in unscaled]
        if residual is not None:
            output = _plus(output, onward)
        if result is not None:
            _store_chunks(result + at, output, channel, length)
        if narrow is not None:
            _store_chunks(narrow + at, output, channel, length)
        of_output = _plus(of_output, output)
    every = for_weight, for_bias, of_output
    for number in tl.static_range(SUMS):
        totals = [tl.sum(chunk, 0, keep_dims=True) for chunk in every[number]]
        _store_chunks(partial + ((number * parts + part) * channels + channel), totals, channel, channels)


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
