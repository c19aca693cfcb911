"""A module's cache entry. It has one executor for each of its calls that wait for a backward pass at the same time."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...capture.arguments import Arguments
from ...capture.capturer import CapturedCall
from ...capture.data_dependent_reads import exact_value
from ...capture.passes.autograd_graph import Gradients
from ...capture.passes.forward import empty_with_strides, sources_of
from ...capture.passes.linked_outputs import INNER_GRADIENT, with_history
from ...capture.passes.output_copies import OutputCopier
from ...capture.passes.recomputation import RepeatableForward
from ...capture.passes.recording import (
    BATCHED_BACKWARD,
    CHANGED_STATE,
    DOUBLE_BACKWARD,
    FREED_GRAPH,
    OTHER_BACKWARD,
    REPEATED_BACKWARD,
    BackwardSignature,
    RecordedPasses,
    are_batched,
)
from ...capture.random_draws import is_rewind
from ...device.torch_private import backward_keeps_graph, count_cuda_reseedings, storage_identity
from ...errors import GraphBreak
from ...planning.races import check_races
from ...runtime.cuda_graph import GraphPool
from ...runtime.passes import PassExecutor
from ...runtime.snapshot import Snapshot, set_generator_state
from ...runtime.step import default_generators
from ...tape.effects import accesses, draws_random, persistent_writes, written_parameters
from ...tape.passes import split_passes
from ...tape.tape import Tape, Tensors, bytes_over
from ..audit import AuditClock
from ..cache_entry import CacheEntry, FailedSpeculation
from ..compiled_program import CompiledProgram
from ..shared_gradients import GradientMemory
from .gradient_delivery import GradientDelivery

_RECORDINGS_PER_AUDIT = 4  # An audit also checks its recording, and starts the executors again.
_MIN_AUDIT_S = 0.5


class ActivationMemory(GraphPool):
    """Memory for the activations of one call at a time, whatever its cache entry."""

    def __init__(self) -> None:
        super().__init__()
        self.user: Callable[[], ReplayedCall | None] = _nobody  # A weak reference.


class PassEntry(CacheEntry):
    def __init__(
        self,
        captured: CapturedCall,
        compiled: CompiledProgram,
        *,
        keep_gradients: bool,
        gradient_memory: GradientMemory,
    ) -> None:
        super().__init__(captured, compiled, keep_gradients=keep_gradients)
        call = captured.call
        assert isinstance(call, RecordedPasses)
        self.call = call
        self.started: dict[GraphPool, StartedPasses] = {}
        self.gradient_memory = gradient_memory
        piece = captured.program.pieces[0]
        key_of = {view: key for key, view in piece.call_views.items()}
        # The compiled tape has one output for each view, where the call may have several.
        self.compiled_keys = {key: key_of[view] for key, view in captured.program.tape.outputs.items()}
        self.speculations = {key_of[view]: value for view, value in call.reads.speculations.items()}
        self.written = persistent_writes(call.tape)
        forward, backward = split_passes(call.tape)
        self.rewinds_in_backward = any(map(is_rewind, backward))
        self.generators: Sequence[torch.Generator] = ()
        if any(map(draws_random, forward)):
            self.generators = (default_generators(call.tape.device)[-1], *call.tape.generators)
        self.restart_audit_clock()

    @property
    def was_reseeded(self) -> bool:
        """Whether the dropout of a cuDNN RNN on its tape is to get a new random state, which the tape does not read."""
        return self.call.reseedings is not None and self.call.reseedings != count_cuda_reseedings()

    def guards_hold(self) -> bool:
        return self.specialization.guards.hold() and not self.was_reseeded

    def restart_audit_clock(self) -> None:
        self.audit_clock = AuditClock(max(_RECORDINGS_PER_AUDIT * self.captured.recording_s, _MIN_AUDIT_S))

    @property
    def is_ready(self) -> bool:
        return bool(self.started)

    @property
    def can_overlap_calls(self) -> bool:
        """False on a CPU if the backward pass repeats random numbers, whose state the tape itself keeps there."""
        return not (self.rewinds_in_backward and self.specialization.device.type == "cpu")

    def start(self, pool: GraphPool) -> dict[Tensor, Tensor]:
        self.started[pool] = StartedPasses(self, pool)
        return {}

    def stop(self) -> None:
        """Let go of the executors. One that a backward pass still needs lives until that has come."""
        for pool, started in self.started.items():
            if not (isinstance(pool, ActivationMemory) and (user := pool.user()) and user.started is started):
                started.executor.__exit__()
        self.started = {}


class StartedPasses:
    """An entry's executor in one ActivationMemory, with static inputs of its own."""

    def __init__(self, entry: PassEntry, pool: GraphPool) -> None:
        call, segment, program = entry.call, entry.compiled.main, entry.captured.program
        self.call = call
        self.inputs = [empty_with_strides(static) for static in entry.specialization.inputs]
        pairs = zip(entry.specialization.inputs, self.inputs, strict=True)
        moved = {storage_identity(static): own.untyped_storage() for static, own in pairs}
        persistent = {
            buffer: moved.get(storage_identity(bytes_over(storage)), storage) if moved else storage
            for buffer, storage in segment.tape.persistent.items()
        }
        tape = replace(segment.tape, persistent=persistent)
        self._compiled_keys = keys = entry.compiled_keys
        self._gradient_keys = [key and keys[key] for key in call.gradient_keys]
        sources = sources_of(entry.specialization, self.inputs)
        self._argument_edges = [source for source in call.edges if source < len(self.inputs)]
        self._parameter_edges = [sources[source] for source in call.edges if len(self.inputs) <= source < len(sources)]
        self._cast_edges = [source - len(sources) for source in call.edges if source >= len(sources)]
        sources += entry.specialization.shared_casts
        edges = list(zip(self._gradient_keys, call.edges, strict=True))
        parameters = {
            key: sources[source]
            for key, source in edges
            if key and source >= len(self.inputs) and self._gradient_keys.count(key) == 1
        }
        self._delivery = GradientDelivery(tape, parameters, entry.gradient_memory)
        results = {key: tape.outputs[keys[key]] for key in call.tape.outputs if key.kind != "gradient"}
        others = {key: tape.outputs[key] for key in self._gradient_keys if key and key not in self._delivery.keys}
        self._result_keys = list(results)
        self._copy_results = OutputCopier(results, tape.buffer_bytes)
        self._copy_gradients = OutputCopier(others, tape.buffer_bytes)
        self._speculations = entry.speculations
        self._rewinds_in_backward = entry.rewinds_in_backward
        self._running_modes = program.running_modes
        self._example, self._autocast_dtype = entry.captured.example, entry.captured.autocast_dtype
        self._written = entry.written
        # On a CPU, bad data makes an operator raise. The script may catch that, and go on from eager's state.
        self._may_fail = bool(self._speculations) or tape.device.type == "cpu"
        saved = _forward_writes(call.tape) if self._may_fail else _state_that_decides_results(call.tape)
        self._state_before = Snapshot(saved, entry.generators, device=None)
        self._save_state = self._state_before.refresher() if saved or entry.generators else None
        check_races(segment.graph, segment.plan)
        self.executor = PassExecutor(self._delivery.tape, segment.plan, pool if tape.device.type == "cuda" else None)

    def forward(self, arguments: Arguments, casts: Sequence[Tensor], replayed: "ReplayedCall") -> Any:
        """Replay the forward pass, and return the call's result. Raises FailedSpeculation."""
        call = self.call
        for static, tensor in zip(self.inputs, arguments.tensors, strict=True):
            static.copy_(tensor.detach() if tensor.requires_grad else tensor)
        if self._save_state:
            self._save_state()
        outputs = self._run_forward()
        keys = self._compiled_keys
        results = self._copy_results({key: outputs[keys[key]] for key in self._result_keys})
        edges = [*map(arguments.tensors.__getitem__, self._argument_edges), *self._parameter_edges]
        edges += map(casts.__getitem__, self._cast_edges)
        attached = with_history([results[key] for key in call.differentiable], call.output_uses, edges, replayed)
        results.update(zip(call.differentiable, attached, strict=True))
        return call.side_effects.apply(arguments, results.__getitem__, clone_tensors=False)

    def backward(self, output_gradients: Gradients) -> Gradients:
        given = [gradient for gradient in output_gradients if gradient is not None]

        def run() -> Tensors:
            with self._running_modes(), self._generators_as_before_forward():
                return self.executor.backward(given)

        outputs, gradients = self._delivery.around(run)
        gradients |= self._copy_gradients(outputs)
        return [key and gradients[key] for key in self._gradient_keys]

    def repeatable(self, originals: Sequence[Tensor | None]) -> RepeatableForward:
        return RepeatableForward(
            self.call.specialization,
            self._example,
            self.inputs,
            originals,
            self._state_before,
            self._written,
            self._autocast_dtype,
        )

    def _run_forward(self) -> Tensors:
        try:
            with self._running_modes():
                outputs = self.executor.forward()
            if any(exact_value(outputs[key].item()) != value for key, value in self._speculations.items()):
                raise FailedSpeculation
        except Exception as error:
            if not self._may_fail:
                raise
            self._state_before.restore()  # A wrong speculation can also make an operator fail.
            raise FailedSpeculation from error
        return outputs

    def _generators_as_before_forward(self) -> AbstractContextManager[object]:
        """A checkpoint draws the forward pass's numbers again, and a CUDA graph counts from the state at its launch."""
        if not self._rewinds_in_backward:
            return nullcontext()
        states = self._state_before.generator_states
        current = Snapshot(generators=states)
        for generator, state in states.items():
            set_generator_state(generator, state)
        return current


class ReplayedCall:
    """One replayed forward pass. It keeps its memory until its backward pass has run, or its graph is dropped."""

    def __init__(
        self,
        started: StartedPasses,
        memory: ActivationMemory,
        arguments: Arguments,
        on_irregular: Callable[[GraphBreak], None],
        around_backward: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.started: StartedPasses | None = started
        self._memory = memory
        self._originals = [tensor if tensor.requires_grad else None for tensor in arguments.tensors]
        self._on_irregular = on_irregular
        self._around_backward = around_backward
        self._has_activations = True
        memory.user = weakref.ref(self)

    def backward(self, output_gradients: Gradients) -> Gradients:
        started = self.started
        if started is None:
            raise RuntimeError(FREED_GRAPH)
        if graph_break := self._why_not_replayable(started.call, output_gradients):
            self._on_irregular(graph_break)
            gradients = started.repeatable(self._originals).differentiate(output_gradients, started.call.edges)
        else:
            self._has_activations = False
            with self._around_backward():
                gradients = started.backward(output_gradients)
        may_get_another = started.call.has_separate_outputs and any(item is None for item in output_gradients)
        if not (may_get_another or backward_keeps_graph()):
            self.release()
        return gradients

    def backward_to_outputs(self, output_gradients: Gradients, edges: Sequence[int] | None) -> Gradients:
        started = self.started
        if started is None:
            raise RuntimeError(FREED_GRAPH)
        self._on_irregular(INNER_GRADIENT)
        repeatable = started.repeatable(self._originals)
        return repeatable.differentiate(output_gradients, edges or started.call.edges, cut=True)

    def release(self) -> None:
        self.started = None
        self._originals = []
        self._memory.user = _nobody

    def _why_not_replayable(self, call: RecordedPasses, output_gradients: Gradients) -> GraphBreak | None:
        if torch.is_grad_enabled():
            return DOUBLE_BACKWARD
        if not self._has_activations:
            return REPEATED_BACKWARD
        if are_batched(output_gradients):
            return BATCHED_BACKWARD
        if not call.backward_signature.covers(BackwardSignature.of(output_gradients, call.tape.device)):
            return OTHER_BACKWARD
        if call.backward_runs_python and not call.specialization.guards.hold():
            return CHANGED_STATE
        return None


def _forward_writes(tape: Tape) -> list[Tensor]:
    """Return the persistent tensors that the forward pass changes."""
    return persistent_writes(replace(tape, operations=tuple(split_passes(tape)[0])))


def _nobody() -> None:
    return None


def _state_that_decides_results(tape: Tape) -> list[Tensor]:
    """Return the tensors that the forward pass both changes and computes from, unlike BatchNorm's statistics."""
    forward, _ = split_passes(tape)
    changed: set[int] = set()
    used: set[int] = set()
    for operation in forward:
        touched = accesses(operation, tape)
        written = {access.buffer for access in touched if access.writes}
        changed |= written
        if "running_mean" in written_parameters(operation):
            continue
        used |= {access.buffer for access in touched if written != {access.buffer}}
    return [bytes_over(tape.persistent[buffer]) for buffer in changed & used & tape.persistent.keys()]
