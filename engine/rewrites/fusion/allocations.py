"""Inductor allocates each buffer in a call of its own. Depending on nothing, a plan would run all those first."""

from collections import defaultdict
from dataclasses import replace

from ...planning.graph import ancestor_bits
from ...tape.effects import accesses, operation_graph
from ...tape.tape import ExternKernel, Operation, Tape, View
from ..rewrite import rewrite

_RESERVE = ExternKernel("empty", lambda after: None, ("after",))


@rewrite(changes_rounding=False)
def allocate_late(tape: Tape) -> Tape:
    """A buffer's only writer allocates it. One that branches fill together is allocated where they part."""
    graph = operation_graph(tape)
    ancestors = ancestor_bits(graph.pred[index] for index in graph)
    empties = {at: op.results[0] for at, op in enumerate(tape.operations) if op.kind == "empty_strided"}
    real = sum(1 << at for at in range(len(graph)) if at not in empties)
    created: dict[int, list[View]] = defaultdict(list)
    reserved: dict[int, list[Operation]] = defaultdict(list)  # By the operation that they follow.
    for at, view in list(empties.items()):
        users = sorted(graph.succ[at])
        if view is None or not users:
            del empties[at]
        elif all(ancestors[user] >> users[0] & 1 for user in users[1:]):
            created[users[0]].append(view)
        else:
            common = real
            for user in users:
                common &= ancestors[user]
            fork = common.bit_length() - 1
            if fork < 0 or not (written := _written_view(tape, fork)):
                del empties[at]
                continue
            origin = tape.operations[users[0]].origin
            reserved[fork].append(Operation(_RESERVE, (written,), {}, (), (view.buffer,), origin, creates=(view,)))
    operations = []
    for at, operation in enumerate(tape.operations):
        if at not in empties:
            allocates = (*operation.allocates, *(view.buffer for view in created[at]))
            creates = (*operation.creates, *created[at])
            operations += [replace(operation, creates=creates, allocates=allocates), *reserved[at]]
    return replace(tape, operations=tuple(operations))


def _written_view(tape: Tape, position: int) -> View | None:
    operation = tape.operations[position]
    written = {access.buffer for access in accesses(operation, tape) if access.writes} - set(tape.persistent)
    return next((view for view in (*operation.results, *operation.views()) if view and view.buffer in written), None)
