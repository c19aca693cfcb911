"""Follow a gradient into the sum that autograd adds it to, and take it out of that sum."""

from collections.abc import Iterator

import torch

from ..flow import Flow, Position
from ..rule import aten_call
from ..transformer.matrices import are_matrices

_aten = torch.ops.aten


def are_summed(flow: Flow, positions: list[Position]) -> bool:
    """Return whether these operations' results are all added up, and are seen by nothing else until then."""
    last = set(_casts_and_adds_after(flow, positions[-1]))
    return all(not last.isdisjoint(_casts_and_adds_after(flow, position)) for position in positions)


def drop_term(flow: Flow, position: Position) -> None:
    """Remove one of the operations that `are_summed` accepted, as if its result were zero."""
    for reader in list(_casts_and_adds_after(flow, position)):
        term = flow.result(position)
        flow.remove(position)
        if flow.kind(reader) == "add":
            _replace_with_other_addend(flow, reader, term.buffer)
            return
        position = reader


def _replace_with_other_addend(flow: Flow, position: Position, dropped_buffer: int) -> None:
    add, total = flow[position], flow.result(position)
    (other,) = (addend for addend in add.args if addend.buffer != dropped_buffer)
    can_stand_in = (
        other.dtype == total.dtype
        and not flow.outlives_step(total)
        and flow.writers(total) == [position]
        and not flow.outlives_step(other)
        and flow.users(other)[-1] == position
    )
    if can_stand_in:
        flow.remove(position)
        flow.redirect(total, other.buffer, after=position)
    else:
        flow.put(position, aten_call(_aten._to_copy.default, [other], total, add.origin, dtype=total.dtype))


def _casts_and_adds_after(flow: Flow, position: Position) -> Iterator[Position]:
    """Yield the casts and adds that an operation's result goes through, for as long as each is its only reader."""
    while True:
        value = flow.result(position)
        users = flow.users(value)
        if len(users) != 2 or flow.outlives_step(value) or not _is_cast_or_add(flow, users[1]):
            return
        position = users[1]
        yield position


def _is_cast_or_add(flow: Flow, position: Position) -> bool:
    operation = flow[position]
    is_add = operation.operator == _aten.add.Tensor and operation.argument("alpha") == 1
    if not flow.kind(position) or not (is_add or operation.operator == _aten._to_copy.default):
        return False
    if not are_matrices(flow, flow.result(position), *operation.args):
        return False
    return len({view.buffer for view in operation.args}) == len(operation.args)
