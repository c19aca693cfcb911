"""A cache entry: a compiled program, with the guards and side effects that let it stand in for a call."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from ..capture.arguments import Arguments
from ..capture.capturer import CapturedCall
from ..capture.data_dependent_reads import exact_value
from ..capture.draws.host_draws import have_states
from ..capture.specialization import Modes
from ..runtime.cuda_graph import GraphPool
from ..runtime.signals import postponing_signals
from ..runtime.snapshot import Snapshot
from ..runtime.step import default_generators
from ..tape.effects import persistent_writes
from ..tape.tape import Tape, View
from .audit import AuditClock
from .compiled_program import CompiledProgram, ProgramExecutor
from .shared_gradients import EntryGradients, GradientMemory

_PARTLY_APPLIED = (
    "Lanework's replay failed part-way, and the optimizer's update was partly applied. Restore a checkpoint to go on."
)


class FailedSpeculation(Exception):
    """A tensor had another value in mid-step than when the step was recorded. The replay has been rolled back."""


class CacheEntry:
    def __init__(
        self,
        captured: CapturedCall,
        compiled: CompiledProgram,
        executor: ProgramExecutor | None = None,
        *,
        keep_gradients: bool,
        gradient_memory: GradientMemory | None = None,
    ) -> None:
        """Without an `executor`, call `start` before replaying. One that is given stays the caller's to close."""
        self.captured = captured
        self.compiled = compiled
        self.executor = executor
        self.is_borrowed = executor is not None
        self.specialization = captured.call.specialization
        self.shapes = tuple(tensor.shape for tensor in self.specialization.inputs)
        self.drawn_path = captured.call.reads.drawn_path
        self.audit_clock = AuditClock(captured.recording_s)
        self.replays = 0
        self.failed_speculations = 0  # Less one for each replay that succeeded, but never below zero.
        self.fusion_cost_s: float | None = None  # Set if it runs unfused until fusing it would have paid.
        self._call = captured.call
        self._program = captured.program
        self._gradients = EntryGradients(self._call, compiled, gradient_memory or GradientMemory(), keep=keep_gradients)
        self._rollback: Snapshot | None = None
        self._is_verified = False  # Whether the latest replay's speculations held.
        if executor:
            self._prepare_rollback(self._program.segments[0].tape)

    @property
    def is_ready(self) -> bool:
        """Whether it can replay without `start`."""
        return self.is_borrowed or (self.executor is not None and not self._gradients.needs_restart())

    def start(self, pool: GraphPool) -> dict[Tensor, Tensor]:
        """Start the executor. Return, by parameter, gradient buffers that are free until the first replay."""
        self.stop()
        self.executor, placed = self._gradients.start(pool)
        if first := placed.segments[0]:
            self._prepare_rollback(first.tape)
        return self._gradients.unused_tensors()

    def stop(self) -> None:
        """Close the executor, which frees its memory."""
        if self.executor and not self.is_borrowed:
            self.executor.close()
            self.executor = self._rollback = None
            self._gradients.release()

    def guards_hold(self) -> bool:
        """Return whether all that the program took from Python is as it was recorded."""
        return self.specialization.guards.hold() and self._program.updates_are_valid()

    def accepts(self, arguments: Arguments, modes: Modes) -> bool:
        """Return whether `replay` would do what this call would."""
        call = self._call
        # Entries that differ only in their random branches are many, so their draws come before their other guards.
        if not call.draws_hold(arguments):
            return False
        if not (self.specialization.matches(arguments, modes) and self.guards_hold() and call.gradients_match()):
            return False
        if call.changed_inputs and arguments.share_memory():
            return False
        if call.reads.value_guards:
            # The GPU idles from the guards' result until the launch, so whatever can be done earlier is.
            for update in self._program.segments[0].updates[:1]:
                update.load()
        return call.value_guards_hold(arguments)

    def why_not(self, arguments: Arguments, modes: Modes) -> str:
        """Explain why `accepts` has returned False."""
        if reason := self.specialization.why_no_match(arguments, modes):
            return reason
        if not self._program.updates_are_valid():
            return "an optimizer's options, hooks or state changed"
        if not self._call.gradients_match():
            return "other parameters have a gradient at the start of the call"
        if self._call.changed_inputs and arguments.share_memory():
            return "two arguments share memory"
        return "a value guard failed, or its random numbers take another branch"

    def replay(self, arguments: Arguments) -> object:
        """Take the step, right after `accepts` has returned True, and return its result. Raises FailedSpeculation."""
        call, executor, gradients = self._call, self.executor, self._gradients
        assert executor
        draws = call.reads.draws
        already_loaded = bool(call.reads.value_guards)
        if not already_loaded:
            self.specialization.load_inputs(arguments)
        # Launching a CUDA graph is atomic for Python, but a CPU replay is not, and a speculation may be undone.
        is_interruptible = self._rollback or self._program.device.type == "cpu"
        with postponing_signals() if is_interruptible else nullcontext(), gradients.replaying():
            if self._rollback:
                self._save_for_rollback()
                self._is_verified = False
            if draws:
                draws.commit(arguments.draws.outcomes[draws])
            try:
                outputs = executor.replay(
                    self._verify_speculations, first_update_loaded=already_loaded, lending=gradients.lending
                )
            except Exception as error:
                # A wrong speculation can also make an operator fail.
                if self._rollback and not (self._is_verified or executor.has_begun_update):
                    self._rollback.restore()
                    self.failed_speculations += 1
                    raise FailedSpeculation from error
                if executor.has_begun_update:
                    _say_partly_applied(error)
                raise
            self.replays += 1
            self.failed_speculations = max(self.failed_speculations - 1, 0)
            call.write_back_inputs(arguments)
            gradients.hand_over(outputs)
            return call.side_effects.apply(arguments, lambda key: outputs[call.tape.outputs[key]])

    def host_call_has_drawn(self, arguments: Arguments) -> bool:
        """After a replay, return whether a host call used a generator from which the replay had drawn ahead of it."""
        draws = self._call.reads.draws
        if not (draws and draws.crosses_host_call and self._program.host_calls):
            return False
        return not have_states(arguments.draws.outcomes[draws].states)

    def _prepare_rollback(self, tape: Tape) -> None:
        program = self._program
        # On a CPU, bad data makes an operator raise. Eager would not have drawn the rest of the step's numbers by then.
        if program.reads.speculations or (program.reads.draws and program.device.type == "cpu"):
            passes = tuple(operation for operation in tape.operations if operation.origin.phase != "update")
            generators = (*default_generators(program.device), *program.generators)
            self._rollback = Snapshot(persistent_writes(replace(tape, operations=passes)), generators, device=None)
            self._save_for_rollback = self._rollback.refresher()

    def _verify_speculations(self, outputs: Mapping[View, Tensor]) -> None:
        speculations = self._program.reads.speculations.items()
        if any(exact_value(outputs[view].item()) != value for view, value in speculations):
            raise FailedSpeculation
        self._is_verified = True


def _say_partly_applied(error: Exception) -> None:
    """Add that to the error's message. Its type stays, since the loop may be catching it."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{_PARTLY_APPLIED}",)
    else:
        error.add_note(_PARTLY_APPLIED)
