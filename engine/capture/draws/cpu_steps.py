"""Chooses the operations of a CPU step that must run before its replay, so that a branch on a draw can be guarded.

In a CPU step, dropout draws from the same generator as LayerDrop. So the number that decides about the second layer is
known only once the first layer's mask has been drawn. That can be done early too, since a mask needs only a shape:

    rand ─▶ < p ─▶ if      layer 1: empty_like ─▶ bernoulli_ ─▶ div_ ─▶ mul      rand ─▶ < p ─▶ if
    └─── hoisted ───┘               └─────── hoisted ──────┘                     └─── hoisted ───┘

A draw that needs an activation, as sampling from logits does, stays on the tape, and so do all later ones from its
generator. A read of those is a speculation or a graph break.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from ...runtime.generators import GlobalGenerator, RandomGenerator
from ...tape.effects import accesses, draws_random
from ...tape.passes import BOUNDARY
from ...tape.tape import ExternKernel, Operation, Tape, View
from ..data_dependent_reads import DataDependentRead
from ..operator_reads import buffers_read_by_python
from ..random_draws import generator_of, is_rewind
from ..segments import HOST_CALL

ReadsByPosition = Mapping[int, Sequence[DataDependentRead]]  # By how many operations ran before them.

_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def early_operations(
    tape: Tape,
    reads: ReadsByPosition,
    input_buffers: Collection[int],
    used_by_host_calls: Collection[RandomGenerator],
    idle_draws: Collection[int],
) -> set[int]:
    """Return the positions of the operations to hoist. For the last two arguments, see `RecordedDraws`."""
    draws = [operation for operation in tape.operations if draws_random(operation)]
    if not (draws and reads):
        return set()
    rewound = {generator_of(operation) for operation in draws if is_rewind(operation)}
    excluded: set[RandomGenerator] = set()
    while True:
        flow = _EarlyFlow(tape, input_buffers, rewound, excluded, used_by_host_calls, idle_draws)
        flow.walk(reads)
        # The tape could not rewind to a hoisted state, nor would a later segment begin in the state that it had.
        split = (flow.blocked - excluded) & (rewound | flow.drawn_after_host_call)
        if not split:
            return flow.hoisted()
        excluded |= split


def layout_argument(operation: Operation) -> View | None:
    """Return the argument of which a factory such as `empty_like` or `new_zeros` reads only the layout."""
    is_factory = operation.kind.endswith("_like") or operation.kind.startswith("new_")
    return operation.args[0] if is_factory and getattr(operation.operator, "namespace", None) == "aten" else None


class _EarlyFlow:
    """Walks a tape, and tracks which buffers could be computed before the step, and from which generators."""

    def __init__(
        self,
        tape: Tape,
        input_buffers: Collection[int],
        rewound: Collection[RandomGenerator],
        excluded: Collection[RandomGenerator],
        used_by_host_calls: Collection[RandomGenerator],
        idle_draws: Collection[int],
    ) -> None:
        self.blocked = set(excluded)  # The generators with a draw that must stay on the tape.
        self.drawn_after_host_call: set[RandomGenerator] = set()
        self._tape = tape
        self._rewound = rewound
        self._idle_draws = idle_draws
        self._used_by_host_calls = used_by_host_calls
        self._after_host_call = self._in_backward = False
        self._writers: dict[int, list[int]] = defaultdict(list)
        for position, operation in enumerate(tape.operations):
            for buffer in {access.buffer for access in accesses(operation, tape) if access.writes}:
                self._writers[buffer].append(position)
        self._state = tape.persistent.keys() - tape.constants.keys()
        unchanged = tape.persistent.keys() - self._writers.keys() - set(input_buffers)
        self._sources: dict[int, frozenset[RandomGenerator]] = dict.fromkeys(unchanged, frozenset())
        self._draws: dict[RandomGenerator, list[int]] = defaultdict(list)  # Those that can be hoisted.
        self._needed: set[RandomGenerator] = set()
        self._read_positions: list[tuple[int, int]] = []  # Each buffer that a guard reads, and where.

    def walk(self, reads: ReadsByPosition) -> None:
        operations = self._tape.operations
        for position in range(len(operations) + 1):
            for read in reads.get(position, ()):
                if read.operation and (sources := self._sources_of(read.buffers)):
                    self._needed |= sources
                    self._read_positions += [(buffer, position) for buffer in read.buffers]
            if position < len(operations):
                self._follow(position, operations[position])

    def hoisted(self) -> set[int]:
        """Return the needed generators' draws, and all that those and the guarded values are computed from."""
        found: set[int] = set()
        waiting = [position for generator in self._needed for position in self._draws[generator]]
        for buffer, position in self._read_positions:
            waiting += self._writers_before(buffer, position)
        while waiting:
            if (position := waiting.pop()) in found:
                continue
            found.add(position)
            operation = self._tape.operations[position]
            if draws_random(operation) and (generator := generator_of(operation)) not in self._needed:
                self._needed.add(generator)
                waiting += self._draws[generator]
            for buffer in _buffers_used(operation):
                waiting += self._writers_before(buffer, position)
        return found

    def _follow(self, position: int, operation: Operation) -> None:
        if operation.operator is HOST_CALL or operation.operator is BOUNDARY:  # Other code runs, and may change state.
            self._after_host_call |= operation.operator is HOST_CALL
            self._in_backward |= operation.operator is BOUNDARY
            for buffer in self._state:
                self._sources.pop(buffer, None)
        written = {access.buffer for access in accesses(operation, self._tape) if access.writes}
        sources = self._sources_of(_buffers_used(operation)) if _can_run_early(operation) else None
        if id(operation) in self._idle_draws:
            sources = None
        elif draws_random(operation):
            generator = generator_of(operation)
            if sources is None or not self._can_draw_early(generator):
                self.blocked.add(generator)
                sources = None
            else:
                sources |= {generator}
                self._note_draw(generator, position)
        for buffer in written:
            if sources is None:
                self._sources.pop(buffer, None)
            else:
                self._sources[buffer] = sources

    def _can_draw_early(self, generator: RandomGenerator) -> bool:
        if isinstance(generator, GlobalGenerator):  # It cannot stay on a tape.
            return True
        if self._after_host_call and generator in self._used_by_host_calls:
            return False
        return generator not in self.blocked and (not self._in_backward or generator in self._rewound)

    def _note_draw(self, generator: RandomGenerator, position: int) -> None:
        self._draws[generator].append(position)
        if isinstance(generator, GlobalGenerator):
            self._needed.add(generator)
        if self._after_host_call:
            self.drawn_after_host_call.add(generator)

    def _sources_of(self, buffers: Iterable[int]) -> frozenset[RandomGenerator] | None:
        """Return the generators that the buffers' values come from, or None if only running the step can tell them."""
        sources: frozenset[RandomGenerator] = frozenset()
        for buffer in buffers:
            if buffer not in self._sources:
                return None
            sources |= self._sources[buffer]
        return sources

    def _writers_before(self, buffer: int, position: int) -> list[int]:
        writers = self._writers.get(buffer, [])
        return writers[: bisect_left(writers, position)]


def _buffers_used(operation: Operation) -> list[int]:
    """Return the buffers whose values the operation reads, or that it changes in place."""
    return [view.buffer for view in operation.views()][1 if layout_argument(operation) else 0 :]


def _can_run_early(operation: Operation) -> bool:
    if isinstance(operation.operator, ExternKernel):
        return draws_random(operation)
    if operation.operator.namespace != "aten":
        return False
    if operation.kind == "index":  # It carries the tag even for integer indices.
        return not buffers_read_by_python(operation)
    return _NEEDS_VALUES.isdisjoint(operation.tags)
