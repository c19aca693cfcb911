"""Takes the host's draws off a recorded tape, together with what is computed from them there.

    recorded    rand ─▶ < p ─▶ if      randperm ─▶ to(GPU) ─▶ index ─▶ layers
    HostDraws   rand ─▶ < p ─▶ guard   randperm ─┐
    tape                                         └▶ static buffer ─▶ to(GPU) ─▶ index ─▶ layers

In a GPU step, those are the operations that ran on the CPU. In a CPU step, `cpu_steps.py` chooses them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from ...errors import GraphBreak
from ...runtime.generators import RandomGenerator
from ...runtime.snapshot import HOST
from ...tape.effects import accesses, draws_random
from ...tape.passes import BOUNDARY
from ...tape.tape import Key, Operation, Origin, Tape, View, map_leaves
from ..data_dependent_reads import DataDependentRead, exact_value, is_boolean
from ..random_draws import generator_of, is_state_transfer
from ..segments import HOST_CALL
from .cpu_steps import ReadsByPosition, early_operations, layout_argument
from .host_draws import DrawGuard, DrawnBuffers, GeneratorStates, HostDraws
from .host_scalars import UNSUPPORTED_SCALAR, with_device_scalars

_CLONE = torch.ops.aten.clone.default
_CONTINUOUS_VALUE = (
    "it reads a random number in Python, and a replay would repeat that one. "
    "Keep it in a tensor, or only compare it, as `if torch.rand([]) < p` does"
)
_SHARED_WITH_HOST_CALL = (
    "it draws on the CPU after an optimizer or a scheduler that draws from the same generator, so a replay cannot draw "
    "ahead. Use a torch.Generator of its own"
)
_HOST_OUTPUT = "it returns a tensor that it drew on the CPU. Move that to the GPU first"
_HOST_WRITE = "it copies values from the GPU into a tensor that it drew on the CPU. Move that tensor to the GPU first"
_NOT_REPEATABLE = "what it draws on the CPU came out otherwise from the same random state"


@dataclass(frozen=True)
class RecordedDraws:
    """What the recorder knows of a step's draws, beyond the tape."""

    host_buffers: Collection[int]  # In a GPU step, those of the CPU tensors that come from draws.
    start_states: GeneratorStates
    used_by_host_calls: Collection[RandomGenerator]
    idle_draws: Collection[int]  # The ids of operations that leave the CPU's generator alone, despite their tag.
    static_buffers: DrawnBuffers


@dataclass(frozen=True)
class HoistedTape:
    tape: Tape
    reads: Sequence[DataDependentRead]  # Those that are no guards of the draws.
    draws: HostDraws | None = None
    graph_breaks: Sequence[GraphBreak] = ()


def hoist_draws(
    tape: Tape, reads: Sequence[DataDependentRead], input_buffers: Collection[int], recorded: RecordedDraws
) -> HoistedTape:
    """Return the tape without its draws on the host. Its new static buffers hold what the recorded call drew."""
    positions = {id(operation): position for position, operation in enumerate(tape.operations, 1)}
    reads_at = defaultdict(list)
    for read in reads:
        reads_at[positions[id(read.previous)] if read.previous else 0].append(read)
    if tape.device.type == "cpu":
        hoisted = early_operations(tape, reads_at, input_buffers, recorded.used_by_host_calls, recorded.idle_draws)
    else:
        hoisted = set(_host_operations(tape, recorded.host_buffers))
        tape = replace(tape, generators=tuple(item for item in tape.generators if item.device.type != "cpu"))
    return _Hoister(tape, hoisted, recorded).split(reads_at) if hoisted else HoistedTape(tape, reads)


def _host_operations(tape: Tape, host_buffers: Collection[int]) -> Iterator[int]:
    on_host = {*host_buffers, *(buffer for buffer, storage in tape.persistent.items() if storage.device.type == "cpu")}
    for position, operation in enumerate(tape.operations if host_buffers else ()):
        if is_state_transfer(operation):
            if generator_of(operation).device.type == "cpu":
                yield position
        elif (used := accesses(operation, tape)) and all(access.buffer in on_host for access in used):
            yield position


class _Hoister:
    """Deals a tape's operations out to two new ones, and passes buffers from the host's to the step's."""

    def __init__(self, tape: Tape, hoisted: Collection[int], recorded: RecordedDraws) -> None:
        self._tape = tape
        self._hoisted = hoisted
        self._recorded = recorded
        self._buffer_bytes = dict(tape.buffer_bytes)
        self._new_numbers = count(max(self._buffer_bytes) + 1)
        self._last_writes = {
            buffer: position for position in sorted(hoisted) for buffer in _written(tape.operations[position], tape)
        }
        self._position = 0
        self._after_host_call = self._in_backward = False
        self._graph_breaks: list[GraphBreak] = []
        # The step's tape.
        self._operations: list[Operation] = []
        self._reads: list[DataDependentRead] = []
        self._checks: dict[int, Operation | None] = {}  # What has become of each error check, by its id.
        self._static_buffers: dict[int, Tensor] = {}
        # The host's tape.
        self._host_operations: list[Operation] = []
        self._guards: list[DrawGuard] = []
        self._uploads: list[View] = []
        self._generators: dict[RandomGenerator, None] = {}  # An ordered set.
        self._key = 0
        self._ordinals: dict[int, int] = {}  # Buffer numbers differ between paths, and these do not.
        self._can_look_ahead = True
        self._crosses_host_call = self._runs_in_backward = False
        # The buffers that the host has, and the step's tape does not.
        self._on_host: set[int] = set()
        self._drawn: set[int] = set()
        self._uploaded: dict[int, int] = {}  # The static buffer that has one's present values.

    def split(self, reads_at: ReadsByPosition) -> HoistedTape:
        operations = self._tape.operations
        for self._position in range(len(operations) + 1):
            for read in reads_at.get(self._position, ()):
                self._place_read(read)
            if self._position in self._hoisted:
                self._hoist(operations[self._position])
            elif self._position < len(operations):
                self._keep(operations[self._position])
        for view in self._tape.outputs.values():
            if view.buffer in self._on_host:
                self._hand_over(view, operations[-1], _HOST_OUTPUT)
        draws = self._host_draws()
        if not self._graph_breaks and not draws.load_recorded():
            self._graph_breaks.append(GraphBreak(_NOT_REPEATABLE, lines=self._host_operations[0].lines))
        reads = [replace(read, check=self._checks.get(id(read.check), read.check)) for read in self._reads]
        return HoistedTape(self._step_tape(draws.tape), reads, draws, self._graph_breaks)

    def _hoist(self, operation: Operation) -> None:
        written = _written(operation, self._tape)
        if draws_random(operation):
            generator = generator_of(operation)
            self._generators[generator] = None
            self._crosses_host_call |= self._after_host_call
            self._runs_in_backward |= self._in_backward
            if self._after_host_call and generator in self._recorded.used_by_host_calls:
                self._add_graph_break(_SHARED_WITH_HOST_CALL, operation)
        if like := layout_argument(operation):
            blank = replace(like, buffer=self._new_buffer(like.byte_range[1]), offset=0)
            layout = {"dtype": like.dtype, "device": HOST}
            empty = torch.ops.aten.empty_strided.default
            self._add_host_operation(
                Operation(empty, (like.sizes, like.strides), layout, (blank,), (blank.buffer,), operation.origin)
            )
            operation = replace(operation, args=(blank, *operation.args[1:]))
        self._add_host_operation(operation)
        if draws_random(operation) or any(view.buffer in self._drawn for view in operation.views()):
            self._drawn |= written
        self._on_host |= written
        for buffer in written:
            self._uploaded.pop(buffer, None)

    def _keep(self, operation: Operation) -> None:
        self._after_host_call |= operation.operator is HOST_CALL
        self._in_backward |= operation.operator is BOUNDARY
        if id(operation) in self._checks:  # A guard stands in for it.
            return
        if not any(view.buffer in self._on_host for view in operation.views()):
            self._operations.append(operation)
            return
        written = _written(operation, self._tape)
        for view in operation.views():
            if view.buffer in self._on_host and view.buffer in written:
                self._hand_over(view, operation, _HOST_WRITE)
            elif view.buffer in self._on_host and view.buffer in self._tape.kept and self._is_final(view.buffer):
                self._hand_over(view, operation, _HOST_OUTPUT)
        kept = self._checks[id(operation)] = self._on_static_buffers(operation)
        replacement: Sequence[Operation] | None = [kept]
        if self._tape.device.type != "cpu":
            scalars = [view for view in kept.views() if view.buffer in self._static_buffers and not view.sizes]
            replacement = with_device_scalars(kept, scalars, self._new_buffer)
        if replacement is None:
            self._add_graph_break(UNSUPPORTED_SCALAR.format(operation.name), operation)
        self._operations += replacement or [kept]

    def _place_read(self, read: DataDependentRead) -> None:
        on_host = self._on_host.intersection(read.buffers)
        if read.operation and on_host and on_host.union(self._tape.constants).issuperset(read.buffers):
            self._add_guard(read, replace(read.operation, lines=read.lines))
            return
        if on_host:
            operation = read.operation and self._on_static_buffers(read.operation)
            whole = (View(buffer, 0, (), (), torch.uint8) for buffer in read.buffers)
            read = replace(read, operation=operation, buffers=tuple(self._static_view(view).buffer for view in whole))
        self._reads.append(replace(read, previous=self._operations[-1] if self._operations else None))

    def _add_guard(self, read: DataDependentRead, operation: Operation) -> None:
        if not self._drawn.isdisjoint(read.buffers) and _is_continuous(read, operation):
            self._add_graph_break(_CONTINUOUS_VALUE, operation)
        if read.check:
            self._checks[id(read.check)] = None
        key = hash((self._key, self._describe(operation)))
        self._guards.append(DrawGuard(len(self._host_operations), operation, read.value, key))

    def _hand_over(self, view: View, user: Operation, cause_on_gpu: str) -> None:
        """Let the step's tape allocate the buffer, as a copy of the host's. It may then change or return it."""
        if self._tape.device.type != "cpu":
            self._add_graph_break(cause_on_gpu, user)
        whole = self._whole_buffer(view)
        self._operations.append(_clone(self._static_view(whole), whole, user.origin))
        self._on_host.remove(view.buffer)

    def _on_static_buffers(self, operation: Operation) -> Operation:
        kwargs = {name: map_leaves(value, View, self._static_view) for name, value in operation.kwargs.items()}
        return replace(operation, args=map_leaves(operation.args, View, self._static_view), kwargs=kwargs)

    def _static_view(self, view: View) -> View:
        """Return where the step's tape finds a view's present values."""
        if view.buffer not in self._on_host:
            return view
        if view.buffer not in self._uploaded:
            source = self._whole_buffer(view)
            size_bytes = self._buffer_bytes[view.buffer]
            if not self._is_final(view.buffer):
                copy = replace(source, buffer=self._new_buffer(size_bytes))
                self._add_host_operation(_clone(source, copy, self._host_operations[-1].origin))
                source = copy
            number = sum((other.count, other.dtype) == (source.count, source.dtype) for other in self._uploads)
            self._uploads.append(source)
            self._can_look_ahead &= not self._guards
            static = self._uploaded[view.buffer] = self._new_buffer(size_bytes)
            self._static_buffers[static] = self._recorded.static_buffers.get(source, number, self._tape.device)
        return replace(view, buffer=self._uploaded[view.buffer])

    def _is_final(self, buffer: int) -> bool:
        return self._last_writes[buffer] < self._position

    def _whole_buffer(self, view: View) -> View:
        return View(view.buffer, 0, (self._buffer_bytes[view.buffer] // view.dtype.itemsize,), (1,), view.dtype)

    def _new_buffer(self, size_bytes: int) -> int:
        buffer = next(self._new_numbers)
        self._buffer_bytes[buffer] = size_bytes
        return buffer

    def _add_host_operation(self, operation: Operation) -> None:
        self._host_operations.append(operation)
        self._key = hash((self._key, self._describe(operation)))

    def _describe(self, operation: Operation) -> str:
        """Return what decides an operation's result, in terms that other recordings of the step share."""

        def describe_view(view: View) -> object:
            memory: object
            if view.buffer in self._tape.constants:
                memory = hash(exact_value(self._tape.constants[view.buffer]))
            elif view.buffer in self._tape.persistent:
                memory = self._tape.persistent[view.buffer].data_ptr()
            else:
                memory = self._ordinals.setdefault(view.buffer, len(self._ordinals))
            return memory, replace(view, buffer=0)

        views = map_leaves((operation.args, tuple(operation.kwargs.items()), operation.results), View, describe_view)
        return repr((operation.operator, views))

    def _host_draws(self) -> HostDraws:
        operations = (*self._host_operations, *(guard.read for guard in self._guards))
        used = {view.buffer for operation in operations for view in operation.views()}
        tape = Tape(
            HOST,
            tuple(self._host_operations),
            self._buffer_bytes,
            persistent={buffer: storage for buffer, storage in self._tape.persistent.items() if buffer in used},
            constants={buffer: tensor for buffer, tensor in self._tape.constants.items() if buffer in used},
            outputs={Key("result", f"draw {number}"): view for number, view in enumerate(self._uploads)},
        )
        return HostDraws(
            tape,
            self._guards,
            self._static_buffers,
            {generator: self._recorded.start_states[generator] for generator in self._generators},
            can_look_ahead=self._can_look_ahead,
            crosses_host_call=self._crosses_host_call,
            runs_in_backward=self._runs_in_backward,
        )

    def _step_tape(self, host_tape: Tape) -> Tape:
        tape = self._tape
        used = {view.buffer for operation in self._operations for view in operation.views()}
        used |= tape.kept | {buffer for read in self._reads for buffer in read.buffers}
        unused = host_tape.persistent.keys() - used
        persistent = {buffer: storage for buffer, storage in tape.persistent.items() if buffer not in unused}
        return replace(
            tape,
            operations=tuple(self._operations),
            buffer_bytes=self._buffer_bytes,
            persistent=persistent | {buffer: item.untyped_storage() for buffer, item in self._static_buffers.items()},
            constants={buffer: tensor for buffer, tensor in tape.constants.items() if buffer not in unused},
        )

    def _add_graph_break(self, cause: str, operation: Operation) -> None:
        self._graph_breaks.append(GraphBreak(cause, str(operation.origin), operation.lines))


def _written(operation: Operation, tape: Tape) -> set[int]:
    return {access.buffer for access in accesses(operation, tape) if access.writes}


def _clone(source: View, result: View, origin: Origin) -> Operation:
    return Operation(_CLONE, (source,), {}, (result,), (result.buffer,), origin)


def _is_continuous(read: DataDependentRead, operation: Operation) -> bool:
    """Return whether Python read a fraction, which will hardly come again."""
    view = next(operation.views())
    if not view.dtype.is_floating_point or is_boolean(read.value) or not read.value:
        return False
    if isinstance(read.value, str):
        return not float(read.value).is_integer()
    return bool(torch.frombuffer(bytearray(read.value), dtype=view.dtype).float().frac().any())
