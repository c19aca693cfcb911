"""Defines each element of an operation's results, for pointwise operations, reductions and concatenations."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch

from ...device.torch_private import parameter_names
from ...tape.tape import ExternKernel, Operation, View
from ..channelwise.sums import add_up
from ..flow import Flow, Position
from ..layouts import DTYPES, MAX_ELEMENTS
from .expressions import Condition, Definition, ElementReader, Expression, Space, UnfusableError, apply, as_expression
from .formulas import POINTWISE, ROW_WISE, WITH_PARAMETER_GRADIENTS, activated
from .indexing import Coordinates, Index, address_of, broadcast, divide, row_major_coordinates

MAX_ROW_LENGTH = 8192  # A program holds a whole row.
_MAX_SUMMED_COLUMNS = 2**15  # `sum_partial` is made for tall matrices.
_MAX_UNROLLED_TERMS = 8
_MAX_PIECES = 8
_aten = torch.ops.aten


def definitions_of(flow: Flow, position: Position) -> list[Definition]:
    """Return a definition of each result that the step needs, or none if a chain cannot hold the operation."""
    operation = flow[position]
    define = _DEFINERS.get(operation.operator)
    if not define or operation.origin.phase == "update" or operation.origin.keeps_kernel:
        return []
    needed = [view for view in operation.results if view and flow.is_needed(view, ignoring=[position])]
    if not all(view.buffer in operation.allocates and flow.fills_buffer(view) for view in needed):
        return []
    if not needed or not all(_is_supported(flow, view) for view in (*inputs_of(operation), *needed)):
        return []
    try:
        definitions = [definition for definition in define(operation) if definition.result in needed]
    except UnfusableError:
        return []
    return definitions if len(definitions) == len(needed) else []


def inputs_of(operation: Operation) -> list[View]:
    """Return the views that the operation reads. An empty one, as a new key-value cache holds, does not count."""
    return [view for view in operation.views() if view.count and view not in operation.creates]


def _is_supported(flow: Flow, view: View) -> bool:
    return (
        view.dtype in (*DTYPES, torch.bool)
        and not view.negative
        and view.count > 0
        and max(view.count, view.byte_range[1] // view.dtype.itemsize) <= MAX_ELEMENTS
        and flow.is_on_device(view)
    )


def _arguments(operation: Operation) -> list[Any]:
    """Return all arguments in the order of the schema, with defaults filled in."""
    if isinstance(operation.operator, ExternKernel):
        return list(operation.args)
    return [operation.argument(name) for name in parameter_names(operation.operator)]


def _try_formula(formula: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Raise UnfusableError now if the formula would raise it for these arguments later."""
    formula(*(Expression("", dtype=value.dtype) if isinstance(value, View) else value for value in arguments))


def _elements(read: ElementReader, arguments: Sequence[Any], coordinates: Coordinates) -> Iterator[Any]:
    """Yield the arguments, with each tensor broadcast and replaced by its element."""
    for value in arguments:
        yield read(value, broadcast(coordinates, value.sizes)) if isinstance(value, View) else value


def _first_result(operation: Operation) -> View:
    result = operation.results[0]
    assert result
    return result


def _define_pointwise(operation: Operation) -> list[Definition]:
    formula = POINTWISE[operation.operator]
    arguments = [None if value in operation.creates else value for value in _arguments(operation)]
    _try_formula(formula, arguments)

    def element(read: ElementReader, coordinates: Coordinates) -> Expression:
        return as_expression(formula(*_elements(read, arguments, coordinates)))

    return [Definition(_first_result(operation), element)]


def _define_add_up(operation: Operation) -> list[Definition]:
    """Lanework's own sum of several tensors, or of a convolution's result and its bias."""
    terms, bias, activation, result = operation.args

    def element(read: ElementReader, coordinates: Coordinates) -> Expression:
        total = reduce(lambda a, b: (a + b).rounded(result.dtype), (read(term, coordinates) for term in terms))
        if bias:
            total += read(bias.flat(), coordinates[1:2])
        return activated(total, activation) if activation else total

    return [Definition(result, element)]


def _reduced_dims(operation: Operation) -> list[int]:
    """Return the dimensions of the first argument that the operation reduces, apart from those of size 1."""
    sizes = operation.args[0].sizes
    dims = operation.argument("dim")
    if isinstance(dims, int):
        dims = [dims]
    elif not dims:
        dims = range(-len(operation.argument("normalized_shape") or sizes), 0)
    return [dim for dim, size in enumerate(sizes) if size > 1 and (dim in dims or dim - len(sizes) in dims)]


def _define_row_wise(operation: Operation) -> list[Definition]:
    source: View = operation.args[0]
    last = len(source.sizes) - 1
    if _reduced_dims(operation) != [last] or source.sizes[last] > MAX_ROW_LENGTH or source.strides[last] > 1:
        raise UnfusableError
    space = Space(rows=source.count // source.sizes[last], columns=source.sizes[last])
    formula, arguments = partial(ROW_WISE[operation.operator], space.columns), _arguments(operation)
    _try_formula(formula, arguments)
    full_size = [result for result in operation.results[:1] if result and result.count == source.count]
    if any(result.strides[last] != 1 for result in full_size):
        raise UnfusableError
    if any(len(view.sizes) not in (1, last + 1) for view in operation.views()):
        raise UnfusableError

    def row_term(number: int, read: ElementReader, coordinates: Coordinates) -> Expression:
        row = row_major_coordinates(space.row, source.sizes[:last])
        return formula(*_elements(read, arguments, (*row, space.col)))[number]

    def element(number: int, read: ElementReader, coordinates: Coordinates) -> Expression:
        row, column = coordinates[:last], coordinates[last:]
        if any("col" in index.axes for index in row):
            raise UnfusableError
        result = operation.results[number]
        if result and result.count == source.count and column != (space.col,):
            raise UnfusableError
        return formula(*_elements(read.under(), arguments, (*row, space.col)))[number]

    definitions = []
    for number, result in enumerate(operation.results):
        if result and number and operation.operator in WITH_PARAMETER_GRADIENTS:
            definitions.append(Definition(result, partial(row_term, number), space, sums_rows=True))
        elif result and len(result.sizes) >= last:  # Otherwise dimensions of size 1 were reduced away too.
            definitions.append(Definition(result, partial(element, number), space))
    return definitions


def _define_sum(operation: Operation) -> list[Definition]:
    """A sum is along each row, or has few terms, as for heads that share their keys, or else adds up the rows."""
    source, result, dims = operation.args[0], _first_result(operation), _reduced_dims(operation)
    if dims == [len(source.sizes) - 1] and source.strides[-1] <= 1:
        return _define_row_wise(operation)
    kept_dims = [dim for dim, size in enumerate(source.sizes) if size > 1 and dim not in dims]
    sizes = tuple(source.sizes[dim] for dim in dims)
    space = Space(rows=math.prod(sizes), columns=result.count)

    def term(read: ElementReader, coordinates: Coordinates, summed: Coordinates) -> Expression:
        kept = (index for index, size in zip(coordinates, result.sizes, strict=True) if size > 1)
        by_dim = dict(zip((*kept_dims, *dims), (*kept, *summed), strict=True))
        return read(source, tuple(by_dim.get(dim, Index()) for dim in range(len(source.sizes))))

    def unrolled(read: ElementReader, coordinates: Coordinates) -> Expression:
        places = product(*(map(Index, range(size)) for size in sizes))
        return reduce(operator.add, (term(read, coordinates, place) for place in places))

    def row_term(read: ElementReader, coordinates: Coordinates) -> Expression:
        return term(read, coordinates, row_major_coordinates(space.row, sizes))

    if space.rows <= _MAX_UNROLLED_TERMS:
        return [Definition(result, unrolled, reads_per_input=space.rows)]
    is_contiguous = bool(kept_dims) and source.strides[kept_dims[-1]] == 1
    if not is_contiguous or space.columns > _MAX_SUMMED_COLUMNS or result.dtype not in DTYPES:
        raise UnfusableError
    return [Definition(result, row_term, space, sums_rows=True)]


class _Piece(NamedTuple):
    """A tensor that fills part of a result."""

    view: View
    starts: Mapping[int, int]  # By dimension. It spans the other dimensions.
    step: int = 1


def _define_by_pieces(operation: Operation, pieces: Sequence[_Piece], fill: float = 0) -> list[Definition]:
    """Define a result that is made of these pieces, and is `fill` elsewhere."""
    pieces = [piece for piece in pieces if piece.view.count]
    if len(pieces) > _MAX_PIECES:
        raise UnfusableError

    def element(read: ElementReader, coordinates: Coordinates) -> Expression:
        value = as_expression(fill)
        for piece in pieces:
            in_piece, conditions = list(coordinates), []
            for dim, start in piece.starts.items():
                in_piece[dim], more = _index_in_piece(coordinates[dim], start, piece.view.sizes[dim], piece.step)
                conditions += [condition for condition in more if not condition.always_holds]
            if any(condition.never_holds for condition in conditions):
                continue
            inside = read.under(*read.conditions, *conditions)(piece.view, tuple(in_piece))
            test = " & ".join(map(str, conditions))
            value = apply(f"tl.where({test}, {{}}, {{}})", inside, value) if conditions else inside
        return value

    return [Definition(_first_result(operation), element)]


def _index_in_piece(index: Index, start: int, length: int, step: int) -> tuple[Index, list[Condition]]:
    """Return an index into a piece, and the conditions for being in it. Outside it, the index wraps around."""
    index, phase = divide(index, step)
    start, start_phase = divmod(start, step)
    # Whole blocks are inside or outside. Triton vectorises a load only if it can see that.
    block_size = math.gcd(start, length)
    block, within = divide(index, block_size)
    first, count = start // block_size, length // block_size
    _, wrapped = divide(address_of((block,), (1,), -first % count), count)
    conditions = [Condition(block, first, first + count), Condition(phase, start_phase, start_phase + 1)]
    return address_of((wrapped, within), (block_size, 1)), conditions


def _unsqueezed(view: View, dim: int) -> View:
    sizes, strides = ((*values[:dim], 1, *values[dim:]) for values in (view.sizes, view.strides))
    return replace(view, sizes=sizes, strides=strides)


def _define_concatenation(operation: Operation) -> list[Definition]:
    views, dim = inputs_of(operation), operation.argument("dim") % len(_first_result(operation).sizes)
    if operation.kind == "stack":
        views = [_unsqueezed(view, dim) for view in views]
    starts = accumulate((view.sizes[dim] for view in views), initial=0)
    return _define_by_pieces(operation, [_Piece(view, {dim: next(starts)}) for view in views])


def _define_slice_backward(operation: Operation) -> list[Definition]:
    gradient, sizes, dim, start, stop, step = operation.args
    start, _, _ = slice(start, stop, step).indices(sizes[dim])
    return _define_by_pieces(operation, [_Piece(gradient, {dim % len(sizes): start}, step)])


def _define_select_backward(operation: Operation) -> list[Definition]:
    gradient, sizes, dim, index = operation.args
    dim %= len(sizes)
    return _define_by_pieces(operation, [_Piece(_unsqueezed(gradient, dim), {dim: index % sizes[dim]})])


def _define_padding(operation: Operation) -> list[Definition]:
    """The padding is given in pairs, from the last dimension on. A negative one crops."""
    source, padding, fill = _arguments(operation)
    starts = {}
    for dim, before, after in zip(reversed(range(len(source.sizes))), padding[::2], padding[1::2], strict=False):
        source = source.narrow(dim, max(-before, 0), max(source.sizes[dim] + min(before, 0) + min(after, 0), 0))
        starts[dim] = max(before, 0)
    return _define_by_pieces(operation, [_Piece(source, starts)], fill)


def _define_roll(operation: Operation) -> list[Definition]:
    source, shifts, dims = _arguments(operation)
    if not dims:  # It would roll the flattened tensor.
        raise UnfusableError

    def element(read: ElementReader, coordinates: Coordinates) -> Expression:
        rolled = list(coordinates)
        for shift, dim in zip(shifts, dims, strict=True):
            size = source.sizes[dim]
            _, rolled[dim] = divide(address_of((rolled[dim],), (1,), -shift % size), size)
        return read(source, tuple(rolled))

    return [Definition(_first_result(operation), element)]


_REARRANGING: dict[Any, Callable[[Operation], list[Definition]]] = {
    _aten.cat.default: _define_concatenation,
    _aten.stack.default: _define_concatenation,
    _aten.slice_backward.default: _define_slice_backward,
    _aten.select_backward.default: _define_select_backward,
    _aten.constant_pad_nd.default: _define_padding,
    _aten.roll.default: _define_roll,
}
_DEFINERS: dict[Any, Callable[[Operation], list[Definition]]] = {
    **dict.fromkeys(POINTWISE, _define_pointwise),
    **dict.fromkeys(ROW_WISE, _define_row_wise),
    _aten.sum.dim_IntList: _define_sum,
    add_up: _define_add_up,
    **_REARRANGING,
}


def distinct_elements(view: View) -> int:
    return math.prod(size for size, stride in zip(view.sizes, view.strides, strict=True) if stride)


def uses_per_element(operation: Operation, view: View) -> float:
    """Return at how many places the operation uses each element of one of its inputs, by broadcasting it."""
    distinct = distinct_elements(view)
    if operation.operator in _REARRANGING:
        return view.count / distinct
    return max(other.count for other in (*inputs_of(operation), *filter(None, operation.results))) / distinct
