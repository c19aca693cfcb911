"""A module's cache entry. It has one executor for each of its calls that wait for a backward pass at the same time."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...capture.arguments import Arguments
from ...capture.capturer import CapturedCall
from ...capture.data_dependent_reads import exact_value
from ...capture.draws.host_draws import GeneratorStates, set_states
from ...capture.passes.autocast_region import AutocastRegion
from ...capture.passes.autograd_graph import Gradients
from ...capture.passes.forward import empty_with_strides, sources_of
from ...capture.passes.hook_order import EdgeTargets, LateHooks
from ...capture.passes.linked_outputs import with_history
from ...capture.passes.output_copies import OutputCopier
from ...capture.passes.recomputation import RepeatableForward
from ...capture.passes.recorded_passes import RecordedPasses
from ...capture.passes.script_edits import ScriptTensors
from ...capture.random_draws import is_rewind
from ...checks.agreement import check_against_outcome
from ...checks.digests import Digests, digests_of
from ...device.torch_private import count_cuda_reseedings, storage_identity
from ...planning.races import check_races
from ...runtime.cuda_graph import GraphPool
from ...runtime.generators import RandomGenerator
from ...runtime.passes import PassExecutor
from ...runtime.snapshot import Snapshot, set_generator_state
from ...runtime.step import default_generators
from ...tape.effects import accesses, draws_random, persistent_writes, written_parameters
from ...tape.passes import split_passes
from ...tape.tape import Key, Tape, Tensors, bytes_over
from ..audit import AuditClock
from ..cache_entry import CacheEntry, FailedSpeculation
from ..compiled_program import CompiledProgram
from ..shared_gradients import GradientMemory
from .gradient_delivery import GradientDelivery
from .replayed_call import ActivationMemory, BackwardFacts, ReplayedCall

_RECORDINGS_PER_AUDIT = 4  # An audit also checks its recording, and starts the executors again.
_MIN_AUDIT_S = 0.5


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
        # What the backward pass reads of the script's tensors is copied again, in case it was changed through `.data`.
        read = _read_in_backward(call.tape)
        read_storages = _storages(call.tape, read)
        inputs = enumerate(self.specialization.inputs)
        self.inputs_read = [index for index, static in inputs if storage_identity(static) in read_storages]
        outputs = call.tape.outputs.items()
        self.results_read = {key for key, view in outputs if key.kind != "gradient" and view.buffer in read}
        recomputed = _storages(compiled.main.tape, _read_in_backward(compiled.main.tape)) - read_storages
        self.backward_facts = BackwardFacts(
            harmless_edits=call.harmless_edits,
            recomputes_from=frozenset(
                index for index, tensor in enumerate(call.state.tensors) if storage_identity(tensor) in recomputed
            ),
            has_kept_graph=call.keeps_graph,
        )
        self.generators: Sequence[RandomGenerator] = call.reads.draws.generators if call.reads.draws else ()
        if any(map(draws_random, forward)):
            self.generators = (default_generators(call.tape.device)[-1], *call.tape.generators, *self.generators)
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
        self.backward_facts = entry.backward_facts
        self.inputs = [empty_with_strides(static) for static in entry.specialization.inputs]
        drawn = list(call.reads.draws.static_buffers.values()) if call.reads.draws else []
        self._states_after_draws: GeneratorStates = {}
        self._drawn = [static.clone() for static in drawn]
        pairs = zip([*entry.specialization.inputs, *drawn], [*self.inputs, *self._drawn], strict=True)
        moved = {storage_identity(static): own.untyped_storage() for static, own in pairs}
        persistent = {
            buffer: moved.get(storage_identity(bytes_over(storage)), storage) if moved else storage
            for buffer, storage in segment.tape.persistent.items()
        }
        tape = replace(segment.tape, persistent=persistent)
        keys = entry.compiled_keys
        gradient_keys = [key and keys[key] for key in call.gradient_keys]
        sources = sources_of(entry.specialization, self.inputs)
        self._edge_targets = EdgeTargets(entry.specialization, call.edges, call.hook_order)
        sources += entry.specialization.shared_casts
        edges = list(zip(gradient_keys, call.edges, strict=True))
        parameters = {
            key: sources[source]
            for key, source in edges
            if key and source >= len(self.inputs) and gradient_keys.count(key) == 1
        }
        self._delivery = GradientDelivery(tape, parameters, entry.gradient_memory)
        results = {key: tape.outputs[keys[key]] for key in call.tape.outputs if key.kind != "gradient"}
        positions: dict[Key | None, int] = {key: position for position, key in enumerate(self._delivery.keys)}
        others = {key: tape.outputs[key] for key in gradient_keys if key and key not in positions}
        self._copied_keys = list(others)
        positions |= {key: position for position, key in enumerate([*others, None], len(positions))}
        self._gradient_positions = list(map(positions.__getitem__, gradient_keys))
        self._result_keys = {key: keys[key] for key in results}
        self._inputs_read, self._results_read = entry.inputs_read, entry.results_read
        self._copy_results = OutputCopier(results, tape.buffer_bytes)
        self._copy_gradients = OutputCopier(others, tape.buffer_bytes)
        self._speculations = entry.speculations
        self._rewinds_in_backward = entry.rewinds_in_backward
        self._running_modes = program.running_modes
        self._example = entry.captured.example
        self._written, self._precision = entry.written, program.precision
        # On a CPU, bad data makes an operator raise. The script may catch that, and go on from eager's state.
        self._may_fail = bool(self._speculations) or tape.device.type == "cpu"
        saved = _forward_writes(call.tape) if self._may_fail else _state_that_decides_results(call.tape)
        self._state_before = Snapshot(saved, entry.generators, device=None)
        self._save_state = self._state_before.refresher() if saved or entry.generators else None
        check_races(segment.graph, segment.plan)
        self.executor = PassExecutor(self._delivery.tape, segment.plan, pool if tape.device.type == "cuda" else None)

    def forward(self, arguments: Arguments, region: AutocastRegion, replayed: ReplayedCall) -> Any:
        """Replay the forward pass, and return the call's result. Raises FailedSpeculation."""
        call = self.call
        for static, tensor in zip(self.inputs, arguments.tensors, strict=True):
            static.copy_(tensor.detach() if tensor.requires_grad else tensor)
        if self._save_state:
            self._save_state()
        if draws := call.reads.draws:
            outcome = arguments.draws.outcomes[draws]
            draws.commit(outcome, self._drawn)
            self._states_after_draws = outcome.states
        outputs = self._run_forward()
        call.state.note_replay()
        statics = {key: outputs[compiled_key] for key, compiled_key in self._result_keys.items()}
        results = self._copy_results(statics)
        edges = self._edge_targets(arguments.tensors, region)
        differentiable = [results[key] for key in call.differentiable]
        attached = with_history(differentiable, call.output_uses, call.output_views, edges, replayed)
        results.update(zip(call.differentiable, attached, strict=True))
        script = replayed.script = ScriptTensors(call.state, arguments.tensors, results, self._results_read)
        replayed.results, replayed.late_hooks = statics, LateHooks(call.specialization, arguments.tensors)
        replayed.reloads = [(self.inputs[index], script.argument_values[index]) for index in self._inputs_read]
        replayed.reloads += [(statics[key], value) for key, value in script.output_values.items()]
        return call.side_effects.apply(arguments, results.__getitem__, clone_tensors=False)

    def backward(self, output_gradients: Gradients) -> Gradients:
        given = [gradient for gradient in output_gradients if gradient is not None]

        def run() -> Tensors:
            with self._running_modes(), self._generators_as_before_forward():
                return self.executor.backward(given)

        outputs, delivered = self._delivery.around(run)
        copies = self._copy_gradients(outputs) if self._copied_keys else {}
        gradients = [*delivered, *map(copies.__getitem__, self._copied_keys), None]
        return list(map(gradients.__getitem__, self._gradient_positions))

    def repeatable(self, script: ScriptTensors, results: Tensors) -> RepeatableForward:
        """`results` are the replayed forward pass's own, which the script cannot have changed."""
        return RepeatableForward(
            self.call.specialization,
            self._example,
            self.inputs,
            script,
            self._state_before,
            self._written,
            self.call.forward_modes,
            partial(self._gives_other_results, results),
        )

    def _gives_other_results(self, results: Tensors) -> bool:
        """Replay the forward pass again, and compare. That leaves the same activations, but changes the state."""

        def replay() -> Digests:
            self._state_before.restore()
            set_states(self._states_after_draws)
            with self._running_modes():
                outputs = self.executor.forward()
            return digests_of({key: outputs[compiled_key] for key, compiled_key in self._result_keys.items()})

        return not check_against_outcome(digests_of(results), replay, self._precision, "the first replay").passed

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


def _forward_writes(tape: Tape) -> list[Tensor]:
    """Return the persistent tensors that the forward pass changes."""
    return persistent_writes(replace(tape, operations=tuple(split_passes(tape)[0])))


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


def _read_in_backward(tape: Tape) -> set[int]:
    """Return the buffers that the backward pass uses."""
    return {access.buffer for operation in split_passes(tape)[1] for access in accesses(operation, tape)}


def _storages(tape: Tape, buffers: Iterable[int]) -> set[int]:
    """Return the identities of the persistent ones among these buffers."""
    return {storage_identity(bytes_over(tape.persistent[buffer])) for buffer in buffers if buffer in tape.persistent}
