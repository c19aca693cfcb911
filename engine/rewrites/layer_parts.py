"""The intra-layer rewrite: cut heavy convolutions and matrix products into parts, and join them.

Each part is joined before anything reads the result, so BatchNorm still sees the whole batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, count
from statistics import fmean

import torch

from ..tape.tape import Operation, Tape, View
from ..tape.work import flops
from .rewrite import rewrite

_HEAVY_SHARE = 0.5  # Of the mean arithmetic of those that could be cut.
_aten = torch.ops.aten

NewView = Callable[[View], View]  # The same shape and layout, in a buffer of its own.


@rewrite(changes_rounding=True)
def cut_heavy_layers(tape: Tape, parts: int) -> Tape:
    """A convolution is cut by samples, and a matrix product along the longer side of its result."""
    work = {at: flops(operation) for at, operation in enumerate(tape.operations) if _can_cut(operation)}
    if parts < 2 or not work:
        return tape
    least = _HEAVY_SHARE * fmean(work.values())
    buffer_bytes, numbers = dict(tape.buffer_bytes), count(max(tape.buffer_bytes) + 1)

    def new_view(like: View) -> View:
        view = replace(like, buffer=next(numbers), offset=0)
        buffer_bytes[view.buffer] = view.byte_range[1]
        return view

    operations: list[Operation] = []
    for at, operation in enumerate(tape.operations):
        cut = _cut_product if operation.kind.endswith("mm") else _cut_convolution
        operations += cut(operation, parts, new_view) if at in work and work[at] >= least else [operation]
    return replace(tape, operations=tuple(operations), buffer_bytes=buffer_bytes)


def _can_cut(operation: Operation) -> bool:
    if operation.operator in (_aten.mm.default, _aten.addmm.default):
        return max(_result(operation).sizes) > 1
    if operation.operator == _aten.convolution_backward.default:
        wants_input, wants_weight, wants_bias = operation.argument("output_mask")
        if wants_input == wants_weight or (wants_input and wants_bias):
            return False
    elif operation.operator != _aten.convolution.default:
        return False
    return operation.args[0].sizes[0] > 1


def _result(operation: Operation) -> View:
    return next(filter(None, operation.results))


def _ranges(size: int, parts: int) -> list[tuple[int, int]]:
    """Starts and lengths, as even as can be."""
    lengths = [size // parts + (index < size % parts) for index in range(min(parts, size))]
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


def _cut_convolution(whole: Operation, parts: int, new_view: NewView) -> Iterator[Operation]:
    by_sample = 2 if whole.kind == "convolution_backward" else 1  # So many leading arguments hold samples.
    sums = by_sample == 2 and not whole.argument("output_mask")[0]  # A weight gradient adds over the samples.
    pieces = []
    for part, (start, length) in enumerate(_ranges(whole.args[0].sizes[0], parts)):
        args = (*(view.narrow(0, start, length) for view in whole.args[:by_sample]), *whole.args[by_sample:])
        if sums:
            results = tuple(view and new_view(view) for view in whole.results) if part else whole.results
        else:
            results = tuple(view and new_view(view.narrow(0, start, length)) for view in whole.results)
        pieces.append(_part(whole, part, args, results))
    yield from pieces
    if not sums:
        yield _concatenation(whole, pieces, 0)
        return
    for piece in pieces[1:]:
        for total, share in zip(whole.results, piece.results, strict=True):
            if total:
                yield Operation(_aten.add_.Tensor, (total, share), {}, (total,), (), whole.origin, "join")


def _cut_product(whole: Operation, parts: int, new_view: NewView) -> Iterator[Operation]:
    *biases, left, right = whole.args
    result = _result(whole)
    side = int(result.sizes[1] > result.sizes[0])
    pieces = []
    for part, (start, length) in enumerate(_ranges(result.sizes[side], parts)):
        factors = (left, right.narrow(1, start, length)) if side else (left.narrow(0, start, length), right)
        added = [
            bias.narrow(own, start, length)
            if (own := len(bias.sizes) - 2 + side) >= 0 and bias.sizes[own] > 1
            else bias
            for bias in biases
        ]
        rows, columns = result.narrow(side, start, length).sizes
        view = new_view(replace(result, sizes=(rows, columns), strides=(columns, 1)))
        pieces.append(_part(whole, part, (*added, *factors), (view,)))
    yield from pieces
    yield _concatenation(whole, pieces, side)


def _part(whole: Operation, part: int, args: tuple[object, ...], results: tuple[View | None, ...]) -> Operation:
    allocates = tuple(view.buffer for view in results if view)
    return replace(whole, args=args, results=results, allocates=allocates, part=part)


def _concatenation(whole: Operation, pieces: list[Operation], dimension: int) -> Operation:
    result = _result(whole)
    args = ([_result(piece) for piece in pieces], dimension)
    return Operation(_aten.cat.default, args, {}, (result,), (result.buffer,), whole.origin, "join")
