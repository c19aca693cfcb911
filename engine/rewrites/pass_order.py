"""Keeps a module's forward pass ahead of the boundary on its tape, where a rewrite may have moved work across it."""

from collections.abc import Sequence
from dataclasses import replace

import networkx as nx

from ..errors import UnavailableError
from ..planning.graph import Task, build_graph
from ..tape.effects import accesses, draws_random
from ..tape.passes import boundary_of, split_passes
from ..tape.tape import Operation, Tape


class MixedPassesError(UnavailableError):
    def __init__(self, how: str) -> None:
        super().__init__(f"its kernels mix the two passes: {how}")


def with_forward_first(fused: Tape, recorded: Tape) -> Tape:
    """Sort a fused tape's operations around its boundary. Inductor writes the state at the very end."""
    boundary = boundary_of(fused)
    if boundary is None:
        return fused
    operations = fused.operations
    graph = build_graph([Task(operation.kind, 0.0, accesses(operation, fused)) for operation in operations])
    results = _results_of_forward(fused, recorded)
    forward = {boundary}
    for position, operation in enumerate(operations):
        writes_result = any(access.writes and access.buffer in results for access in accesses(operation, fused))
        is_in_layer = operation.origin.phase != "backward" and operation.kind != "empty_strided"
        if writes_result or (position < boundary and (is_in_layer or draws_random(operation))):
            forward.add(position)
    for position in reversed(range(len(operations))):
        if position in forward:
            forward.update(graph.pred[position])
    if too_late := forward.intersection(nx.descendants(graph, boundary)):
        raise MixedPassesError(f"{operations[max(too_late)].label} needs {operations[min(too_late)].label}")
    order = [*sorted(forward - {boundary}), boundary, *sorted(set(graph) - forward)]
    fused = replace(fused, operations=tuple(operations[position] for position in order))
    require_same_passes(fused, recorded)
    return fused


def require_same_passes(rewritten: Tape, recorded: Tape) -> None:
    """Raise UnavailableError unless the script would find, between the passes, all that the recorded forward leaves."""
    if boundary_of(recorded) is None:
        return
    (forward, backward), (old_forward, old_backward) = split_passes(rewritten), split_passes(recorded)
    written_later = {item.buffer for operation in backward for item in accesses(operation, rewritten) if item.writes}
    results = {view.buffer for key, view in rewritten.outputs.items() if key.kind != "gradient"}
    # Another call of the module may change its buffers before this call's backward pass.
    changing = _addresses(recorded, old_forward, writes=True) - _addresses(recorded, old_backward, writes=False)
    if not results.isdisjoint(written_later):
        raise MixedPassesError("the backward pass writes a result")
    if _addresses(rewritten, forward, writes=True) != _addresses(recorded, old_forward, writes=True):
        raise MixedPassesError("the forward pass changes other buffers")
    if not changing.isdisjoint(_addresses(rewritten, backward, writes=False)):
        raise MixedPassesError("the backward pass reads a buffer that the forward pass changes")
    if any(map(draws_random, backward)) != any(map(draws_random, old_backward)):
        raise MixedPassesError("the other pass draws the random numbers")


def _results_of_forward(fused: Tape, recorded: Tape) -> set[int]:
    """Return the buffers of the forward pass's outputs, and of the state that only it changes."""
    forward, backward = split_passes(recorded)
    changed = _addresses(recorded, forward, writes=True) - _addresses(recorded, backward, writes=True)
    state = {buffer for buffer, storage in fused.persistent.items() if storage.data_ptr() in changed}
    return state | {view.buffer for key, view in fused.outputs.items() if key.kind != "gradient"}


def _addresses(tape: Tape, operations: Sequence[Operation], *, writes: bool) -> set[int]:
    """Return the addresses of the persistent buffers that the operations write or, without `writes`, use at all."""
    touched = (access for operation in operations for access in accesses(operation, tape))
    buffers = {access.buffer for access in touched if access.writes or not writes}
    return {tape.persistent[buffer].data_ptr() for buffer in buffers & tape.persistent.keys()}
