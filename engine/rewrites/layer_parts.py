"""The intra-layer rewrite: split heavy convolutions and matrix products into parts that can overlap.

The parts are joined before anything reads the result, so BatchNorm still sees the whole batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, count
from statistics import fmean

import torch

from ..tape.tape import Operation, Tape, View
from ..tape.work import flops
from .rewrite import rewrite

_HEAVY_SHARE = 0.5  # An operation is heavy from this share of the mean FLOPs of those that can be split.
_aten = torch.ops.aten

NewView = Callable[[View], View]  # Returns a view with the same shape and strides, in a new buffer.


@rewrite(changes_rounding=True)
def cut_heavy_layers(tape: Tape, parts: int) -> Tape:
    """Split each heavy convolution by samples, and each heavy matrix product along the longer side of its result."""
    flops_at = {
        position: flops(operation) for position, operation in enumerate(tape.operations) if _can_split(operation)
    }
    if parts < 2 or not flops_at:
        return tape
    min_flops = _HEAVY_SHARE * fmean(flops_at.values())
    buffer_bytes = dict(tape.buffer_bytes)
    new_buffers = count(max(tape.buffer_bytes) + 1)

    def new_view(like: View) -> View:
        view = replace(like, buffer=next(new_buffers), offset=0)
        buffer_bytes[view.buffer] = view.byte_range[1]
        return view

    operations: list[Operation] = []
    for position, operation in enumerate(tape.operations):
        if position not in flops_at or flops_at[position] < min_flops:
            operations.append(operation)
        elif operation.kind in ("mm", "addmm"):
            operations += _split_matmul(operation, parts, new_view)
        elif operation.kind == "convolution_backward" and not operation.argument("output_mask")[0]:
            operations += _split_weight_gradient(operation, parts, new_view)
        else:
            operations += _split_convolution(operation, parts, new_view)
    return replace(tape, operations=tuple(operations), buffer_bytes=buffer_bytes)


def _can_split(operation: Operation) -> bool:
    if operation.operator in (_aten.mm.default, _aten.addmm.default):
        return max(_result(operation).sizes) > 1
    if operation.operator == _aten.convolution_backward.default:
        # The parts of an input gradient are concatenated, and those of the other gradients are summed.
        needs_input, needs_weight, needs_bias = operation.argument("output_mask")
        if needs_input == needs_weight or (needs_input and needs_bias):
            return False
    elif operation.operator != _aten.convolution.default:
        return False
    return operation.args[0].sizes[0] > 1


def _split_convolution(whole: Operation, parts: int, new_view: NewView) -> list[Operation]:
    """Split a convolution or its input gradient by samples, and concatenate the results."""
    pieces = []
    for part, (start, length) in enumerate(_even_ranges(whole.args[0].sizes[0], parts)):
        results = tuple(new_view(view.narrow(0, start, length)) if view else None for view in whole.results)
        pieces.append(_part(whole, part, _args_for_samples(whole, start, length), results))
    return [*pieces, _concatenation(whole, pieces, 0)]


def _split_weight_gradient(whole: Operation, parts: int, new_view: NewView) -> Iterator[Operation]:
    """Split a weight gradient by samples, and add the other parts' results to the first's."""
    pieces = []
    for part, (start, length) in enumerate(_even_ranges(whole.args[0].sizes[0], parts)):
        results = tuple(new_view(view) if view and part > 0 else view for view in whole.results)
        pieces.append(_part(whole, part, _args_for_samples(whole, start, length), results))
    yield from pieces
    for piece in pieces[1:]:
        for total, addend in zip(whole.results, piece.results, strict=True):
            if total:
                yield Operation(_aten.add_.Tensor, (total, addend), {}, (total,), (), whole.origin, role="join")


def _args_for_samples(convolution: Operation, start: int, length: int) -> tuple[object, ...]:
    batched = 2 if convolution.kind == "convolution_backward" else 1  # This many leading arguments hold samples.
    return *(view.narrow(0, start, length) for view in convolution.args[:batched]), *convolution.args[batched:]


def _split_matmul(whole: Operation, parts: int, new_view: NewView) -> list[Operation]:
    """Split a matrix product by the rows or the columns of its result, whichever are more."""
    *biases, left, right = whole.args
    result = _result(whole)
    dim = 1 if result.sizes[1] > result.sizes[0] else 0
    pieces = []
    for part, (start, length) in enumerate(_even_ranges(result.sizes[dim], parts)):
        factors = (left, right.narrow(1, start, length)) if dim == 1 else (left.narrow(0, start, length), right)
        narrowed_biases = [_narrow_unless_broadcast(bias, dim, start, length) for bias in biases]
        rows, columns = result.narrow(dim, start, length).sizes
        view = new_view(replace(result, sizes=(rows, columns), strides=(columns, 1)))
        pieces.append(_part(whole, part, (*narrowed_biases, *factors), (view,)))
    return [*pieces, _concatenation(whole, pieces, dim)]


def _narrow_unless_broadcast(bias: View, result_dim: int, start: int, length: int) -> View:
    dim = len(bias.sizes) - 2 + result_dim
    return bias.narrow(dim, start, length) if dim >= 0 and bias.sizes[dim] > 1 else bias


def _even_ranges(size: int, parts: int) -> list[tuple[int, int]]:
    """Return the start and length of each part. The lengths differ by one at most."""
    lengths = [size // parts + (index < size % parts) for index in range(min(parts, size))]
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


def _result(operation: Operation) -> View:
    return next(filter(None, operation.results))


def _part(whole: Operation, part: int, args: tuple[object, ...], results: tuple[View | None, ...]) -> Operation:
    allocates = tuple(view.buffer for view in results if view)
    return replace(whole, args=args, results=results, allocates=allocates, part=part)


def _concatenation(whole: Operation, pieces: list[Operation], dim: int) -> Operation:
    result = _result(whole)
    args = ([_result(piece) for piece in pieces], dim)
    return Operation(_aten.cat.default, args, {}, (result,), (result.buffer,), whole.origin, role="join")
