"""From the tensors that failed the local check, to the layers whose kernels may be at fault."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from ..runs.run import Check
from ..tape.effects import accesses, operation_graph
from ..tape.tape import Key, Origin, Tape

LAYERS_NAMED = 4
_WRONG_READINGS_TRACED = 20


@dataclass(frozen=True)
class Reading:
    """A tensor of the tape under test, and its distance from eager's, relative to the norm of eager's."""

    key: Key  # Of eager's probe, or of a result of the step.
    error: float
    value_count: int
    buffer: int | None
    position: int  # Of the operation that reads it. For a result of the step, the length of the tape.


class FailedLocalCheck(Check):
    """A failure that could be traced to some layers. A Run stores only what any Check has."""

    suspect_layers: tuple[str, ...]


def find_suspects(tape: Tape, wrong: Sequence[Reading], right: Sequence[Reading]) -> tuple[Reading, list[Origin]]:
    """Return the wrong tensor that was written first, and a few layers for each separate error.

    The first tensor's layers come first, and of those the most suspect.
    """
    graph = operation_graph(tape)
    writers: dict[int | None, list[int]] = defaultdict(list)
    for position, operation in enumerate(tape.operations):
        for access in accesses(operation, tape):
            if access.writes and operation.origin.phase != "update":
                writers[access.buffer].append(position)

    def writers_of(reading: Reading) -> list[int]:
        return [position for position in writers[reading.buffer] if position < reading.position]

    probes = [reading for reading in (*wrong, *right) if reading.position < len(tape.operations)]
    reset_to_eager = {position for reading in probes for position in writers_of(reading)}

    def operations_behind(readings: Sequence[Reading]) -> set[int]:
        """Return the operations that lead to the readings, back to the previous probes."""
        found = set()
        waiting = [position for reading in readings for position in writers_of(reading)]
        while waiting:
            position = waiting.pop()
            if position not in found:
                found.add(position)
                waiting += [earlier for earlier in graph.pred[position] if earlier not in reset_to_eager]
        return found

    behind_right = operations_behind(right)
    behind_each_wrong = [operations_behind([reading]) for reading in wrong[:_WRONG_READINGS_TRACED]]

    def innocence(position: int) -> tuple[bool, int, int]:
        wrong_readings_fed = sum(position in behind for behind in behind_each_wrong)
        return position in behind_right, -wrong_readings_fed, -position

    in_order = sorted(wrong, key=lambda reading: max(writers_of(reading), default=len(tape.operations)))
    suspects: dict[str, Origin] = {}  # By layer.
    for reading in in_order:
        origins = (tape.operations[position].origin for position in sorted(operations_behind([reading]), key=innocence))
        by_layer = {origin.layer: origin for origin in origins}
        if suspects.keys().isdisjoint(by_layer):  # Otherwise an earlier error may have spread to it.
            suspects |= islice(by_layer.items(), LAYERS_NAMED)
    return in_order[0], list(suspects.values())
