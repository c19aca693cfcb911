"""Branches write straight into their channels of a concatenation, and the backward pass reads them from there."""

from dataclasses import replace

import torch

from ..tape.tape import Operation, View, map_leaves
from .batch_norm import batch_norm, batch_norm_backward
from .biases import sum_rows
from .channels import are_rows, is_slice_of
from .flow import Flow, Position
from .rule import KernelRule, call
from .sums import add_up

_EMPTY = torch.ops.aten.empty_strided.default
_TAKE_ANY_PITCH = (batch_norm, batch_norm_backward, sum_rows, add_up, _EMPTY)


def _concatenate(flow: Flow, at: Position) -> None:
    """The result is allocated before the first branch that writes into it. `allocate_late` finds it a better place."""
    joining = flow[at]
    pieces, whole = joining.args[0], joining.results[0]
    if not (whole and joining.allocates and are_rows(whole) and joining.argument("dim") % len(whole.sizes) == 1):
        return
    if flow.writers(whole) != [at] or not all(are_rows(piece) and piece.dtype == whole.dtype for piece in pieces):
        return
    movable = [piece for piece in pieces if pieces.count(piece) == 1 and can_be_written_in_place(flow, piece, at)]
    if not movable:
        return
    first, copies, start = min(flow.users(piece)[0] for piece in movable), [], 0
    for piece in pieces:
        place = whole.narrow(1, start, piece.sizes[1])
        start += piece.sizes[1]
        if piece in movable:
            for user in flow.users(piece):
                if user != at:
                    flow.put(user, *_moved(flow[user], piece, place))
        else:
            copies.append(replace(call(add_up, joining.origin, [], terms=[piece], result=place), results=(place,)))
    flow.put(at, *copies)
    options = {"dtype": whole.dtype, "device": flow.device}
    empty = Operation(_EMPTY, (whole.sizes, whole.strides), options, (whole,), (whole.buffer,), joining.origin)
    flow.put(first, empty, *([flow[first]] if first in flow else []))


def can_be_written_in_place(flow: Flow, piece: View, joined_at: Position) -> bool:
    """Only Lanework's kernels touch it, as it is or by channels, and none changes it afterwards."""
    if flow.outlives_step(piece) or not flow.fills_buffer(piece) or flow.writers(piece)[-1] > joined_at:
        return False
    if any(view.buffer == piece.buffer and view != piece for view in flow[joined_at].views()):
        return False
    users = [flow[at] for at in flow.users(piece) if at != joined_at]
    views = {view for operation in users for view in operation.views() if view.buffer == piece.buffer}
    return all(one.operator in _TAKE_ANY_PITCH for one in users) and all(is_slice_of(view, piece) for view in views)


def _moved(operation: Operation, piece: View, place: View) -> list[Operation]:
    def moved(view: View) -> View:
        return place.narrow(1, view.offset, view.sizes[1]) if view.buffer == piece.buffer else view

    if operation.operator == _EMPTY:  # The piece is a concatenation itself.
        return []
    return [
        replace(
            operation,
            args=map_leaves(operation.args, View, moved),
            results=map_leaves(operation.results, View, moved),
            allocates=tuple(buffer for buffer in operation.allocates if buffer != piece.buffer),
            creates=tuple(view for view in operation.creates if view.buffer != piece.buffer),
        )
    ]


RULE = KernelRule({"cat"}, _concatenate)
