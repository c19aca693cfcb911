"""BatchNorm, biases and sums, over rows of channels. A matrix is a pointer and its pitch (see channels.py).

BatchNorm has three stages: each program SUMS its own tiles; one order of adding those up FINISHES the statistics; and
each program APPLIES them. A launch runs one stage or several (see tiling.py). No sum is atomic and there is no counter
to reset, so the bits are the same on every run. The sums go up the rows and the rest down, to find them still in L2.

A CHAINED kernel may start while the one before it ends, so it first waits for that one's results.
A sum of gradients is rounded after each term, as by PyTorch's separate kernels.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from .activations_triton import activated, through_activation

# Sizes stay arguments, so that one compiled kernel serves every layer.
_SIZES = ["rows", "channels", "parts"]


@triton.jit
def _wait(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_wait()


@triton.jit
def _let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_launch_dependents()


@triton.jit
def _channels(channels: tl.tensor, CHANNELS: tl.constexpr, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, channel < channels // VECTOR * VECTOR  # Knowing a multiple, Triton loads VECTOR values at once.


@triton.jit
def _tile(
    index: tl.tensor, rows: tl.tensor, channel: tl.tensor, live: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    row = index * ROWS + tl.arange(0, ROWS)
    return row[:, None], channel[None, :], (row < rows)[:, None] & live[None, :]


@triton.jit
def _pitch(matrix: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return (matrix[1] // (16 * VECTOR) * VECTOR).to(tl.int32)


@triton.jit
def _addresses(matrix: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return matrix[0] + (tile[0] * _pitch(matrix, VECTOR) + tile[1])


@triton.jit
def _load(matrix: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(matrix, tile, VECTOR), tile[2], 0.0)


@triton.jit
def _store(matrix: tl.tuple, tile: tl.tuple, value: tl.tensor, VECTOR: tl.constexpr) -> None:
    tl.store(_addresses(matrix, tile, VECTOR), value.to(matrix[0].dtype.element_ty), tile[2])


@triton.jit
def _load_sum(terms: tl.tuple, tile: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    total = _load(terms[0], tile, VECTOR)
    for index in tl.static_range(1, len(terms)):
        total = (total.to(tl.float32) + _load(terms[index], tile, VECTOR).to(tl.float32)).to(total.dtype)
    return total


@triton.jit
def _store_partial(
    partial: tl.tensor, value: tl.tensor, channel: tl.tensor, live: tl.tensor, channels: tl.tensor
) -> None:
    tl.store(partial + tl.program_id(1) * channels + channel, value, live)


@triton.jit
def _totals(
    partial: tl.tensor,
    parts: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`partial` has `parts` rows of one sum and then, for a PAIR, as many of another."""
    first = tl.zeros((ROWS, channel.shape[0]), tl.float32)
    second = tl.zeros((ROWS, channel.shape[0]), tl.float32)
    pitch = channels // VECTOR * VECTOR
    for index in range(tl.cdiv(parts, ROWS)):
        part, column, inside = _tile(index, parts, channel, live, ROWS)
        first += tl.load(partial + part * pitch + column, inside, 0.0)
        if PAIR:
            second += tl.load(partial + (parts + part) * pitch + column, inside, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _normalised(centred: tl.tensor, weight: tl.tensor, inverse_deviation: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Both passes come here, so that they agree on which side of a ReLU a value falls."""
    return tl.fma(centred * weight[None, :], inverse_deviation[None, :], bias[None, :])


@triton.jit
def _typical(source: tl.tuple, rows: tl.tensor, channel: tl.tensor, live: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The median of three rows. Taken from each value first, it keeps a large mean from swamping the variance."""
    step = rows * 0.29
    pitch = _pitch(source, VECTOR)
    a = tl.load(source[0] + step.to(tl.int32) * pitch + channel, live, 0.0).to(tl.float32)
    b = tl.load(source[0] + (2 * step).to(tl.int32) * pitch + channel, live, 0.0).to(tl.float32)
    c = tl.load(source[0] + (3 * step).to(tl.int32) * pitch + channel, live, 0.0).to(tl.float32)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit(do_not_specialize=_SIZES)
def batch_norm(
    source: tl.tuple,
    residual: tl.tuple,
    result: tl.tuple,
    weights: tl.tensor,
    biases: tl.tensor,
    running_means: tl.tensor,
    running_variances: tl.tensor,
    counter: tl.tensor,
    means: tl.tensor,
    inverse_deviations: tl.tensor,
    partial: tl.tensor,
    parts: tl.tensor,
    momentum: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SUMS: tl.constexpr,
    FINISHES: tl.constexpr,
    APPLIES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    _wait(CHAINED)
    channel, live = _channels(channels, CHANNELS, VECTOR)
    part, stride, tiles = tl.program_id(1), tl.num_programs(1), tl.cdiv(rows, ROWS)
    if SUMS or FINISHES:
        shift = _typical(source, rows, channel, live, VECTOR)
    if running_means is not None:  # Early, so that nothing waits for them.
        running_mean = tl.load(running_means + channel, live & (part == 0))
        running_variance = tl.load(running_variances + channel, live & (part == 0))
    if APPLIES:
        weight, bias = tl.load(weights + channel, live), tl.load(biases + channel, live)
    if SUMS:
        sums = tl.zeros((ROWS, CHANNELS), tl.float32)
        squares = tl.zeros((ROWS, CHANNELS), tl.float32)
        ahead = _load(source, _tile(tiles - 1 - part, rows, channel, live, ROWS), VECTOR)
        for index in range(part, tiles, stride):
            current = ahead
            later = tl.where(index + stride < tiles, tiles - 1 - index - stride, tiles)
            ahead = _load(source, _tile(later, rows, channel, live, ROWS), VECTOR)
            inside = _tile(tiles - 1 - index, rows, channel, live, ROWS)[2]
            shifted = tl.where(inside, current.to(tl.float32) - shift[None, :], 0.0)
            sums += shifted
            squares += shifted * shifted
        _let_next_start(CHAINED and not APPLIES)
        total, total_square = tl.sum(sums, 0), tl.sum(squares, 0)
        if not FINISHES:
            _store_partial(partial, total, channel, live, channels)
            _store_partial(partial + parts * channels, total_square, channel, live, channels)
    if APPLIES:
        ahead = _load(source, _tile(part, rows, channel, live, ROWS), VECTOR)
    if FINISHES:
        _let_next_start(CHAINED and not APPLIES)
        if not SUMS:
            total, total_square = _totals(partial, parts, channel, live, channels, True, ROWS // 2, VECTOR)
        share = 1 / rows.to(tl.float32)
        offset = total * share
        mean, variance = shift + offset, total_square * share - offset * offset
        variance = tl.where(variance < 0, 0.0, variance)
        inverse_deviation = tl.rsqrt(variance + epsilon)
        if part == 0:
            tl.store(means + channel, mean, live)
            tl.store(inverse_deviations + channel, inverse_deviation, live)
            if running_means is not None:
                unbiased = variance * (rows / (rows - 1))
                tl.debug_barrier()  # Several threads hold each channel, and all must have read it.
                tl.store(running_means + channel, (1 - momentum) * running_mean + momentum * mean, live)
                tl.store(running_variances + channel, (1 - momentum) * running_variance + momentum * unbiased, live)
            if counter is not None:
                tl.atomic_add(counter, 1, tl.program_id(0) == 0, sem="relaxed")
    elif APPLIES:
        mean, inverse_deviation = tl.load(means + channel, live), tl.load(inverse_deviations + channel, live)
    if APPLIES:
        for index in range(part, tiles, stride):
            current, tile = ahead, _tile(index, rows, channel, live, ROWS)
            ahead = _load(source, _tile(index + stride, rows, channel, live, ROWS), VECTOR)
            value = _normalised(current.to(tl.float32) - mean[None, :], weight, inverse_deviation, bias)
            if residual is not None:
                value += _load(residual, tile, VECTOR).to(tl.float32)
            _store(result, tile, activated(value, ACTIVATION), VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def batch_norm_backward(
    gradients: tl.tuple,
    source: tl.tuple,
    saved: tl.tuple,
    inner: tl.tuple,
    result: tl.tuple,
    weights: tl.tensor,
    biases: tl.tensor,
    means: tl.tensor,
    inverse_deviations: tl.tensor,
    weight_gradients: tl.tensor,
    bias_gradients: tl.tensor,
    partial: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SUMS: tl.constexpr,
    FINISHES: tl.constexpr,
    APPLIES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The activation's input is `saved` or, without that, computed again. `inner` keeps the gradient behind it."""
    _wait(CHAINED)
    channel, live = _channels(channels, CHANNELS, VECTOR)
    part, stride, tiles = tl.program_id(1), tl.num_programs(1), tl.cdiv(rows, ROWS)
    mean, inverse_deviation = tl.load(means + channel, live, 0.0), tl.load(inverse_deviations + channel, live, 0.0)
    weight = tl.load(weights + channel, live, 0.0)
    bias = weight if biases is None else tl.load(biases + channel, live, 0.0)
    if SUMS:
        sums = tl.zeros((ROWS, CHANNELS), tl.float32)
        products = tl.zeros((ROWS, CHANNELS), tl.float32)
        for index in range(part, tiles, stride):
            tile = _tile(tiles - 1 - index, rows, channel, live, ROWS)
            centred = _load(source, tile, VECTOR).to(tl.float32) - mean[None, :]
            if saved is None:
                value = _normalised(centred, weight, inverse_deviation, bias)
            else:
                value = _load(saved, tile, VECTOR).to(tl.float32)
            gradient = through_activation(_load_sum(gradients, tile, VECTOR), value, ACTIVATION)
            if inner is not None:
                _store(inner, tile, gradient, VECTOR)
            sums += gradient.to(tl.float32)
            products += gradient.to(tl.float32) * centred
        _let_next_start(CHAINED and not APPLIES)
        total, total_product = tl.sum(sums, 0), tl.sum(products, 0)
        if not FINISHES:
            _store_partial(partial, total, channel, live, channels)
            _store_partial(partial + parts * channels, total_product, channel, live, channels)
    if APPLIES:
        if SUMS:
            tl.debug_barrier()
        incoming = gradients[0] if inner is None else inner
        first = _tile(part, rows, channel, live, ROWS)
        source_ahead, gradient_ahead = _load(source, first, VECTOR), _load(incoming, first, VECTOR)
    if FINISHES:
        _let_next_start(CHAINED and not APPLIES)
        if not SUMS:
            total, total_product = _totals(partial, parts, channel, live, channels, True, ROWS // 2, VECTOR)
        weight_gradient = total_product * inverse_deviation
        if part == 0:
            tl.store(weight_gradients + channel, weight_gradient, live)
            tl.store(bias_gradients + channel, total, live)
    elif APPLIES:
        weight_gradient, total = tl.load(weight_gradients + channel, live), tl.load(bias_gradients + channel, live)
    if APPLIES:
        share = 1 / rows.to(tl.float32)
        slope, average, scale = weight_gradient * inverse_deviation * share, total * share, weight * inverse_deviation
        for index in range(part, tiles, stride):
            centred, gradient = source_ahead.to(tl.float32) - mean[None, :], gradient_ahead
            later = _tile(index + stride, rows, channel, live, ROWS)
            source_ahead, gradient_ahead = _load(source, later, VECTOR), _load(incoming, later, VECTOR)
            if inner is None:
                value = _normalised(centred, weight, inverse_deviation, bias)
                gradient = through_activation(gradient, value, ACTIVATION)
            value = (gradient.to(tl.float32) - average[None, :] - centred * slope[None, :]) * scale[None, :]
            _store(result, _tile(index, rows, channel, live, ROWS), value, VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def elementwise_sum(
    terms: tl.tuple,
    result: tl.tuple,
    biases: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    _wait(CHAINED)
    channel, live = _channels(channels, CHANNELS, VECTOR)
    if biases is not None:
        bias = tl.load(biases + channel, live).to(tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        tile = _tile(index, rows, channel, live, ROWS)
        value = _load_sum(terms, tile, VECTOR).to(tl.float32)
        if biases is not None:
            value += bias[None, :]
        _store(result, tile, activated(value, ACTIVATION), VECTOR)


@triton.jit(do_not_specialize=_SIZES)
def reduce_rows(
    gradients: tl.tuple,
    saved: tl.tuple,
    inner: tl.tuple,
    partial: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Partial sums of a gradient, which may first go back through an activation, and into `inner`."""
    _wait(CHAINED)
    channel, live = _channels(channels, CHANNELS, VECTOR)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        tile = _tile(index, rows, channel, live, ROWS)
        gradient = _load_sum(gradients, tile, VECTOR)
        if saved is not None:
            gradient = through_activation(gradient, _load(saved, tile, VECTOR).to(tl.float32), ACTIVATION)
            _store(inner, tile, gradient, VECTOR)
        sums += gradient.to(tl.float32)
    _store_partial(partial, tl.sum(sums, 0), channel, live, channels)


@triton.jit(do_not_specialize=_SIZES)
def reduce_partial(
    partial: tl.tensor, results: tl.tuple, parts: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    channel, live = _channels(channels, CHANNELS, 1)
    total, _ = _totals(partial + tl.program_id(1) * parts * channels, parts, channel, live, channels, False, 256, 1)
    for index in tl.static_range(len(results)):
        tl.store(
            results[index] + channel, total.to(results[index].dtype.element_ty), live & (tl.program_id(1) == index)
        )
