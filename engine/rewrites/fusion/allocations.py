"""Move allocations next to their first use.

Inductor allocates each buffer in a call of its own. Those calls depend on nothing, so a plan would run them all first.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...planning.graph import ancestor_bits
from ...tape.effects import accesses, operation_graph
from ...tape.tape import ExternKernel, Operation, Tape, View
from ..rewrite import rewrite

# It only allocates. Its argument makes it depend on the operation that wrote that view.
_ALLOCATE_AFTER = ExternKernel("empty", lambda after: None, ("after",))


@rewrite(changes_rounding=False)
def allocate_late(tape: Tape) -> Tape:
    """Let a buffer's first user allocate it. One that several branches fill is allocated where they fork."""
    graph = operation_graph(tape)
    ancestors = ancestor_bits(graph.pred[position] for position in graph)
    empties = {
        position: operation.results[0]
        for position, operation in enumerate(tape.operations)
        if operation.kind == "empty_strided"
    }
    other_bits = sum(1 << position for position in range(len(graph)) if position not in empties)

    moved: set[int] = set()
    created_by: dict[int, list[View]] = defaultdict(list)
    allocations_after: dict[int, list[Operation]] = defaultdict(list)
    for position, view in empties.items():
        users = sorted(graph.succ[position])
        if view is None or not users:
            continue
        first_user = users[0]
        if all(ancestors[user] & (1 << first_user) for user in users[1:]):
            created_by[first_user].append(view)
            moved.add(position)
            continue
        fork = _last_common_ancestor(users, ancestors, other_bits)
        if fork is not None and (written := _written_view(tape, fork)):
            origin = tape.operations[first_user].origin
            allocation = Operation(_ALLOCATE_AFTER, (written,), {}, (), (view.buffer,), origin, creates=(view,))
            allocations_after[fork].append(allocation)
            moved.add(position)

    operations = []
    for position, operation in enumerate(tape.operations):
        if position not in moved:
            allocates = (*operation.allocates, *(view.buffer for view in created_by[position]))
            creates = (*operation.creates, *created_by[position])
            operations += [replace(operation, creates=creates, allocates=allocates), *allocations_after[position]]
    return replace(tape, operations=tuple(operations))


def _last_common_ancestor(positions: Sequence[int], ancestors: Sequence[int], candidate_bits: int) -> int | None:
    """Return the last candidate that all these operations depend on. Sets of positions are the bits of integers."""
    common = candidate_bits
    for position in positions:
        common &= ancestors[position]
    return common.bit_length() - 1 if common else None


def _written_view(tape: Tape, position: int) -> View | None:
    """Return a view of a temporary buffer that the operation writes to."""
    operation = tape.operations[position]
    written = {access.buffer for access in accesses(operation, tape) if access.writes} - set(tape.persistent)
    return next((view for view in (*operation.results, *operation.views()) if view and view.buffer in written), None)
