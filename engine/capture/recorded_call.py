"""Records one real call of a step function, and finds the graph breaks in it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..device.torch_private import StorageWeakRef, copy_all, storage_identity
from ..errors import GraphBreak, SourceLine
from ..runs.run import LOSS, Check
from ..tape.effects import accesses, written_parameters
from ..tape.tape import Key, Origin, Tape, Tensors
from .argument_copies import ArgumentCopies
from .arguments import Arguments
from .data_dependent_reads import ClassifiedReads, classify_reads
from .gradients import EarlierGradients
from .host_calls import HostCallRecorder, Stepper
from .observation import Observation
from .recorder import has_begun_backward, own_failure, recording, set_paused
from .replayable import differences_between, unsupported_operations
from .side_effects import SideEffects
from .specialization import Specialization
from .templates import ByIdentity, Template, plain_tensor
from .watchers import HiddenWriteDetector, Watcher

_OUTSIDE_ANY_LAYER = str(Origin(LOSS, "loss"))
_DRAWS_FROM_GRADIENT = GraphBreak("it decides a random branch by an earlier call's gradient. Use torch.where")


@dataclass(frozen=True)
class RecordedCall:
    specialization: Specialization
    tape: Tape  # Its outputs are the tensors in the side effects, and the gradients as the call left them.
    steppers: tuple[Stepper, ...]  # One for each host call on the tape.
    side_effects: SideEffects
    reads: ClassifiedReads
    without_gradient: list[Tensor]  # The parameters that had no gradient when the call began, and must have none.
    static_gradients: dict[Tensor, Tensor]  # By parameter, the earlier gradients that the tape uses.
    graph_breaks: tuple[GraphBreak, ...] = ()
    observation: Observation | Check | None = None  # Of an observed call: what to check against, or the check itself.

    @cached_property
    def written_buffers(self) -> set[int]:
        """The persistent buffers that the tape changes."""
        tape = self.tape
        in_place = (operation for operation in tape.operations if written_parameters(operation))
        written = {access.buffer for operation in in_place for access in accesses(operation, tape) if access.writes}
        return written.intersection(tape.persistent)

    @cached_property
    def changed_inputs(self) -> list[int]:
        """The indices of the tensor arguments that the call changes in place."""
        written = {StorageWeakRef(self.tape.persistent[buffer]).cdata for buffer in self.written_buffers}
        return [index for index, static in enumerate(self.specialization.inputs) if storage_identity(static) in written]

    @property
    def torch_generators(self) -> list[torch.Generator]:
        """Those that it draws from, for a later recording to follow from its start."""
        generators = (*self.tape.generators, *(self.reads.draws.generators if self.reads.draws else ()))
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def gradients_match(self) -> bool:
        """Return whether each gradient that the call added to exists, and each one that it created does not."""
        if any(parameter.grad is not None for parameter in self.without_gradient):
            return False
        return all(parameter.grad is not None for parameter in self.static_gradients)

    def draws_hold(self, arguments: Arguments) -> bool:
        """Return whether the call's random numbers would take the recorded branches."""
        return self.reads.draws is None or self.reads.draws.hold(arguments.draws)

    def value_guards_hold(self, arguments: Arguments) -> bool:
        """Attempt the call's draws. If there are value guards too, load the static inputs and compute the guards."""
        if not self.draws_hold(arguments):
            return False
        if not self.reads.value_guards:
            return True
        if draws := self.reads.draws:
            draws.upload(arguments.draws.outcomes[draws])
        self.specialization.load_inputs(arguments)
        return self.reads.first_failed_guard() is None

    def with_gradients(self, gradients: Mapping[Tensor, Tensor | None]) -> "RecordedCall":
        """Return the recording as if it had found these earlier gradients, by parameter, where their layout allows."""
        static_gradients = dict(self.static_gradients)
        storages = {}
        for parameter, recorded in self.static_gradients.items():
            gradient = gradients.get(parameter)
            if gradient is None or not (fills_storage(recorded) and fills_storage(gradient)):
                continue
            if gradient.stride() == recorded.stride() and gradient.dtype == recorded.dtype:
                static_gradients[parameter] = gradient.detach()
                storages[recorded.data_ptr()] = gradient.untyped_storage()
        persistent = {buffer: storages.get(item.data_ptr(), item) for buffer, item in self.tape.persistent.items()}
        return replace(self, tape=replace(self.tape, persistent=persistent), static_gradients=static_gradients)

    def with_current_gradients(self) -> "RecordedCall":
        return self.with_gradients({parameter: parameter.grad for parameter in self.static_gradients})

    def load_static_gradients(self) -> None:
        """Move gradients that an earlier call began to accumulate into the memory that this tape adds to."""
        moved = {
            parameter: static
            for parameter, static in self.static_gradients.items()
            if parameter.grad is not None and parameter.grad.data_ptr() != static.data_ptr()
        }
        if moved:
            with torch.no_grad():
                copy_all(list(moved.values()), [parameter.grad for parameter in moved])  # type: ignore[misc]
        for parameter, static in moved.items():
            parameter.grad = static

    def write_back_inputs(self, arguments: Arguments) -> None:
        """Repeat in the caller's tensors what the step changed in their static copies."""
        for index in self.changed_inputs:
            with torch.no_grad():
                plain_tensor(arguments.tensors[index]).copy_(self.specialization.inputs[index])


def record_call(
    specialization: Specialization,
    arguments: Arguments,
    earlier: RecordedCall | None = None,
    observation: Observation | None = None,
) -> tuple[Any, RecordedCall]:
    """Take the step under the recorder, and return its result and the recording.

    The first recording of a specialization also traces the code and looks for writes that bypass the dispatcher. A
    later one is compared with the `earlier` one instead. Only the step's own errors are raised. If recording
    fails, the step is still taken, exactly once, and the failure is a graph break.
    """
    copies = ArgumentCopies(specialization, arguments)
    try:
        return _record_on_copies(copies, earlier, observation)
    except Exception as error:
        if copies.has_raised:
            copies.hand_back_unrecorded()
            raise
        failure = own_failure(error)
    return copies.hand_back_unrecorded(), unrecorded_call(specialization, [failure])


def unrecorded_call(specialization: Specialization, graph_breaks: Iterable[GraphBreak]) -> RecordedCall:
    """Return a recording that has nothing but its graph breaks."""
    nothing = SideEffects(Template.of((None, {}, {}, [], []), ByIdentity), stored=())
    tape = Tape(specialization.device, (), {}, {}, {}, {})
    return RecordedCall(specialization, tape, (), nothing, ClassifiedReads(), [], {}, graph_breaks=tuple(graph_breaks))


def _record_on_copies(
    copies: ArgumentCopies, earlier: RecordedCall | None, observation: Observation | None
) -> tuple[Any, RecordedCall]:
    specialization, arguments = copies.specialization, copies.original
    step, device, tracer = specialization.step, specialization.device, specialization.tracer
    watchers: list[Watcher] = [observation] if observation else []
    hidden_writes = None
    if earlier:
        earlier.load_static_gradients()
    passed, tracker = copies.make()
    if not earlier and specialization.may_hide_writes:
        hidden_writes = HiddenWriteDetector(t for t, _ in specialization.guards.tensors if t.device == device)
        watchers.append(hidden_writes)
    earlier_gradients = EarlierGradients(specialization.parameters.values())
    names = {tensor: name for name, tensor in specialization.parameters.items()}
    host_calls = HostCallRecorder(tracer, names, specialization.steppers)

    with recording(
        specialization.model,
        specialization.inputs,
        device,
        generators=earlier.torch_generators if earlier else specialization.guards.generators,
        watchers=watchers,
        code=None if earlier else tracer,
        drawn_buffers=specialization.drawn_buffers,
        locate_python_random=specialization.draws_python_random,
    ) as finish_recording:
        with (
            specialization.guards.watching_iterators() as advanced_iterators,
            earlier_gradients.watching(has_begun_backward),
            host_calls.intercepting(step.optimizers, inline_fused=step.constant_hyperparameters),
        ):
            result = copies.call_step()
        set_paused(True)
        tracer.ignore(True)

    python_state_breaks = specialization.review_python_state(advanced_iterators)
    side_effects, made = tracker.finish(result, specialization.stored, host_calls.state.remaining_stores())
    outputs = made | gradients_of(specialization.parameters)
    recorded = finish_recording(outputs)
    if observation:
        observation.finish(outputs)
    trained = [parameter for parameter in specialization.parameters.values() if parameter.requires_grad]
    # Earlier gradients reach their buffers only after the value guards have run, so those must not read them.
    trained += earlier_gradients.used_by(recorded.tape).values()
    reads = classify_reads(recorded.tape, recorded.reads, recorded.input_buffers, trained, recorded.draws)
    tape = reads.without_verified_checks(recorded.tape)
    call = RecordedCall(
        specialization,
        tape,
        tuple(host_calls.steppers),
        side_effects,
        reads,
        without_gradient=earlier_gradients.required_absent(tape, has_random_branches=bool(reads.drawn_path)),
        static_gradients=earlier_gradients.used_by(tape),
    )
    call.write_back_inputs(arguments)
    result = copies.hand_back(side_effects, made)

    graph_breaks = [
        *recorded.graph_breaks,
        *unsupported_operations(tape),
        *call.reads.graph_breaks,
        *([_DRAWS_FROM_GRADIENT] if reads.draws and earlier_gradients.used_by(reads.draws.tape) else ()),
        *(hidden_writes.graph_breaks() if hidden_writes else ()),
        *tracker.graph_breaks,
        *host_calls.graph_breaks,
        *python_state_breaks,
        *_call_breaks(call, arguments),
        *copies.graph_breaks,
        *note_written_state(call, arguments),
    ]
    if not graph_breaks and not earlier:
        specialization.rebuild_guards(arguments, passed)
    elif not graph_breaks and earlier and earlier.reads.values == call.reads.values:
        graph_breaks += recordings_differ(earlier, call)
    graph_breaks = [
        replace(item, subject=item.subject.replace(_OUTSIDE_ANY_LAYER, "the step")) for item in graph_breaks
    ]
    return result, replace(call, graph_breaks=tuple(graph_breaks))


def fills_storage(gradient: Tensor) -> bool:
    """False for a gradient that shares its storage, as one in a bucket of DistributedDataParallel does."""
    return gradient.layout == torch.strided and gradient.nbytes == gradient.untyped_storage().nbytes() > 0


def gradients_of(parameters: dict[str, Tensor]) -> Tensors:
    """Return the dense gradients. A sparse one is a graph break where it is computed."""
    gradients = {Key("gradient", name): tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}
    return {key: gradient for key, gradient in gradients.items() if gradient.layout == torch.strided}


def _call_breaks(call: RecordedCall, arguments: Arguments) -> Iterator[GraphBreak]:
    if not call.steppers and not any(operation.origin.phase == "backward" for operation in call.tape.operations):
        yield GraphBreak("it did not call optimizer.step() or backward(). Wrap the whole training step")
    if call.changed_inputs and arguments.share_memory():
        yield GraphBreak(
            "it changes an argument in place that shares memory with another. Pass a clone",
            lines=_lines_that_write(call, call.specialization.inputs),
        )


def note_written_state(call: RecordedCall, arguments: Arguments) -> Iterator[GraphBreak]:
    """Note the state that no argument may be copied from. It is a graph break if one of this call's was."""
    step, tape = call.specialization.step, call.tape
    inputs = set(map(storage_identity, call.specialization.inputs))
    conflicting = tape.persistent.keys() if call.changed_inputs else call.written_buffers
    storages = (tape.persistent[buffer] for buffer in conflicting)
    step.state.add_memory(storage for storage in storages if StorageWeakRef(storage).cdata not in inputs)
    if any(map(step.state.holds_memory_of, arguments.tensors)):
        cause = "an argument shares memory with the step's state, and it changes one of them. Pass a clone"
        yield GraphBreak(cause, lines=_lines_that_write(call, [*call.specialization.inputs, *arguments.tensors]))


def _lines_that_write(call: RecordedCall, tensors: Iterable[Tensor]) -> tuple[SourceLine, ...]:
    """Return the lines of the first operation that changes the memory of one of these tensors."""
    tape, identities = call.tape, set(map(storage_identity, tensors))
    buffers = {buffer for buffer, storage in tape.persistent.items() if StorageWeakRef(storage).cdata in identities}
    for operation in tape.operations:
        if any(access.writes and access.buffer in buffers for access in accesses(operation, tape)):
            return operation.lines
    return ()


def recordings_differ(first: RecordedCall, second: RecordedCall) -> Iterator[GraphBreak]:
    draws, second_draws = first.reads.draws, second.reads.draws
    if draws and second_draws:
        yield from differences_between(draws.tape, second_draws.tape)
    yield from differences_between(first.tape, second.tape)

    def visible_behaviour(call: RecordedCall) -> tuple[object, ...]:
        persistent = call.tape.persistent
        output_addresses = [persistent[buffer].data_ptr() for buffer in sorted(call.tape.kept) if buffer in persistent]
        return call.reads.draws is None, call.steppers, call.side_effects, call.tape.outputs, output_addresses

    if visible_behaviour(first) != visible_behaviour(second):
        yield GraphBreak("what it returns or stores, or which optimizers it steps, changes from one call to the next")
