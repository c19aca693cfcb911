"""Values that a step's Python reads from tensors. A tape holds the path that Python took for those values.

if torch.rand([]) < p: …   follows from draws on the host: a guard of those (`draws/`)
if mask.all(): …           follows from the batch: a value guard, computed before each replay
if loss.isfinite(): …      a yes or no in mid-step: a speculation, verified before any optimizer steps
x / x.max().item()         anything else that can change: a graph break
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import GraphBreak, SourceLine
from ..runtime.buffers import Buffers
from ..tape.effects import accesses, draws_random
from ..tape.tape import Operation, Origin, Tape, View, map_leaves
from .collectives import collectives_on
from .segments import HOST_CALL

if TYPE_CHECKING:
    from .draws.host_draws import DrawGuard, HostDraws

ExactValue = str | bytes

CHECKS_FOR_ERRORS = "raises an error for some values of a tensor"

_INFINITY_CHECK = "_amp_foreach_non_finite_check_and_unscale_"  # GradScaler reads its result as 0.0 or 1.0.


@dataclass(frozen=True)
class DataDependentRead:
    """Python read the values in some buffers, or those values decided a tensor's shape."""

    buffers: tuple[int, ...]
    origin: Origin
    how: str  # A phrase for messages, such as "copies a tensor to the CPU".
    lines: tuple[SourceLine, ...]
    previous: Operation | None = field(repr=False)  # The last operation on the tape before the read.
    operation: Operation | None = None  # It returns what Python saw. None if the values decided a shape.
    value: ExactValue = field(default="", repr=False)
    check: Operation | None = field(default=None, repr=False)  # The error check on the tape that this value decides.


def whole_tensor_read(view: View, origin: Origin) -> Operation:
    """Return an operation that stands for reading the whole of a tensor."""
    return Operation(torch.ops.aten.alias.default, (view,), {}, (), (), origin)


def exact_value(value: Any) -> ExactValue:
    """Encode a number or a tensor so that only the same bits compare equal: NaN equals NaN, and -0.0 is not 0.0."""
    if not isinstance(value, Tensor):
        return repr(value)
    values = value.detach().resolve_conj().resolve_neg().cpu().flatten()
    return torch.empty(values.shape, dtype=values.dtype).copy_(values).view(torch.uint8).numpy().tobytes()


def is_boolean(value: ExactValue) -> bool:
    return value in ("True", "False")


class ValueGuard:
    """A value that Python read, and that can be computed before the step. A replay is right only if it is the same."""

    def __init__(self, computation: Tape, read: DataDependentRead) -> None:
        """The last operation of `computation` returns the value."""
        self.expected = read.value
        self.origin = read.origin
        self.lines = read.lines
        self._operations = computation.operations
        self._buffers = Buffers(computation)

    def compute(self) -> ExactValue:
        """Return the value for the batch that is now in the static inputs. This waits for the GPU."""
        *operations, read = self._operations
        for operation in operations:
            self._buffers.run(operation)
        value = exact_value(read.operator(*map_leaves(read.args, View, self._buffers.tensor), **read.kwargs))
        self._buffers.drop_temporaries()
        return value


@dataclass(frozen=True)
class ClassifiedReads:
    value_guards: tuple[ValueGuard, ...] = ()  # In the order in which Python read them.
    speculations: dict[View, ExactValue] = field(default_factory=dict)  # Scalar tensors, and their recorded values.
    graph_breaks: tuple[GraphBreak, ...] = ()
    verified_checks: tuple[Operation, ...] = ()  # Error checks that the value guards and speculations stand in for.
    draws: "HostDraws | None" = None  # They run first, with guards of their own.

    def without_verified_checks(self, tape: Tape) -> Tape:
        """Return the tape without those checks. A batch that fails one runs eagerly, and raises there."""
        verified = set(map(id, self.verified_checks))
        return replace(tape, operations=tuple(op for op in tape.operations if id(op) not in verified))

    @property
    def values(self) -> tuple[ExactValue, ...]:
        """The recorded values, which tell one path through the step's Python from another."""
        return *(guard.expected for guard in self.guards), *self.speculations.values()

    @property
    def guards(self) -> "tuple[DrawGuard | ValueGuard, ...]":
        return *(self.draws.guards if self.draws else ()), *self.value_guards

    @property
    def drawn_path(self) -> tuple[ExactValue, ...]:
        """Those of the recorded values that come from draws on the host."""
        return tuple(guard.expected for guard in self.draws.guards) if self.draws else ()

    def first_failed_guard(self) -> tuple[ValueGuard, ExactValue] | None:
        """Return the first value guard that the loaded batch fails, with its actual value.

        Later guards are not computed, since they may be invalid on another path, as an index out of range is.
        """
        for guard in self.value_guards:
            value = guard.compute()
            if value != guard.expected:
                return guard, value
        return None


def classify_reads(
    tape: Tape,
    reads: Sequence[DataDependentRead],
    input_buffers: Collection[int],
    trained: Collection[Tensor],
    draws: "HostDraws | None" = None,
) -> ClassifiedReads:
    """Make each read a value guard, a speculation or a graph break. A read of constants needs none of them."""
    if not reads:
        return ClassifiedReads(draws=draws)
    flow = _DataFlow(tape, {*input_buffers, *(draws.static_buffers if draws else ())}, trained)
    value_guards = []
    speculations = {}
    graph_breaks = []
    verified_checks = []
    for read in reads:
        flow.advance_to(read)
        if flow.varying.isdisjoint(read.buffers):
            pass
        elif read.operation and flow.is_known_before_step(read):
            value_guards.append(ValueGuard(flow.computation_of(read.operation), read))
        elif read.operation and flow.can_speculate(read):
            speculations[read.operation.args[0]] = read.value
        elif read.check:
            continue  # The replay runs the check itself.
        else:
            graph_breaks.append(_graph_break(read))
        if read.check:
            verified_checks.append(read.check)
    return ClassifiedReads(tuple(value_guards), speculations, tuple(graph_breaks), tuple(verified_checks), draws)


def _graph_break(read: DataDependentRead) -> GraphBreak:
    if read.previous and read.previous.kind == "_is_all_true":
        cause = "torch.distributions reads its arguments' values to validate them. Pass validate_args=False"
        return GraphBreak(cause, str(read.origin), read.lines)
    advice = "Keep the shape fixed, and multiply by a mask"
    if read.operation:
        advice = (
            "Keep the choice in tensors, as torch.where(mask, a, b) does. "
            "To log a value, return the tensor and read it outside the step"
        )
    if read.how == CHECKS_FOR_ERRORS:
        advice = "Check before the optimizer steps, or use the function that does not check, such as linalg.cholesky_ex"
    cause = f"it {read.how}. Those values change from step to step, and a replay would freeze them. {advice}"
    return GraphBreak(cause, str(read.origin), read.lines)


class _DataFlow:
    """Walks a tape once, and tracks where the values in each buffer come from."""

    def __init__(self, tape: Tape, input_buffers: Collection[int], trained: Collection[Tensor]) -> None:
        self._tape = tape
        self._accesses = [accesses(operation, tape) for operation in tape.operations]
        self._positions = {id(operation): position for position, operation in enumerate(tape.operations)}
        self._writers: dict[int, list[int]] = defaultdict(list)
        for position, operation_accesses in enumerate(self._accesses):
            for buffer in {access.buffer for access in operation_accesses if access.writes}:
                self._writers[buffer].append(position)
        self._position = 0
        self._after_host_call = False
        # A message to another rank cannot be taken back, and an inlined update would be too costly to.
        has_update = any(op.origin.phase == "update" and op.operator is not HOST_CALL for op in tape.operations)
        self._irreversible = has_update or bool(collectives_on(tape))

        addresses = {tensor.untyped_storage().data_ptr() for tensor in trained}
        # The user may change any persistent tensor between calls, so each of them counts as varying.
        self.varying = set(tape.persistent).difference(tape.constants).union(input_buffers)
        self._from_state = self.varying.difference(input_buffers)
        self._from_step = {  # What only running the step can tell: weights, changed state and random numbers.
            buffer
            for buffer in self._from_state
            if buffer in self._writers or tape.persistent[buffer].data_ptr() in addresses
        }

    def advance_to(self, read: DataDependentRead) -> None:
        """Follow the operations that ran before the read."""
        end = self._positions[id(read.previous)] + 1 if read.previous else 0
        for position in range(self._position, end):
            self._follow(position)
        self._position = max(self._position, end)

    def is_known_before_step(self, read: DataDependentRead) -> bool:
        # A host call may change any state, and value guards are computed before every host call.
        if self._after_host_call and not self._from_state.isdisjoint(read.buffers):
            return False
        return self._from_step.isdisjoint(read.buffers)

    def can_speculate(self, read: DataDependentRead) -> bool:
        """Return whether the read is a yes-or-no scalar that keeps its value until the first host call can check it."""
        if (
            self._irreversible
            or self._after_host_call
            or not read.operation
            or read.operation.kind != "_local_scalar_dense"
        ):
            return False
        writers = [position for buffer in read.buffers for position in self._writers.get(buffer, ())]
        if any(position >= self._position for position in writers):
            return False
        operations = self._tape.operations
        return is_boolean(read.value) or any(operations[position].kind == _INFINITY_CHECK for position in writers)

    def computation_of(self, read: Operation) -> Tape:
        """Return a tape of just the operations that lead to the read, and then the read."""
        needed: set[int] = set()
        waiting = [(view.buffer, self._position) for view in read.views()]
        while waiting:
            buffer, before = waiting.pop()
            writers = self._writers.get(buffer, [])
            for position in set(writers[: bisect_left(writers, before)]) - needed:
                needed.add(position)
                waiting += [(access.buffer, position) for access in self._accesses[position]]
        operations = (*(self._tape.operations[position] for position in sorted(needed)), read)
        buffers = {view.buffer for operation in operations for view in operation.views()}
        persistent = {buffer: self._tape.persistent[buffer] for buffer in buffers if buffer in self._tape.persistent}
        return replace(self._tape, operations=operations, persistent=persistent, outputs={}, layers=())

    def _follow(self, position: int) -> None:
        operation = self._tape.operations[position]
        self._after_host_call |= operation.operator is HOST_CALL
        touched = {access.buffer for access in self._accesses[position]}
        written = {access.buffer for access in self._accesses[position] if access.writes}
        # A guard that drew random numbers or changed an input would disturb the replay that follows it.
        has_side_effect = draws_random(operation) or any(buffer in self._tape.persistent for buffer in written)
        if has_side_effect or not touched.isdisjoint(self._from_step):
            self._from_step |= written
        if has_side_effect or not touched.isdisjoint(self.varying):
            self.varying |= written
        if not touched.isdisjoint(self._from_state):
            self._from_state |= written
