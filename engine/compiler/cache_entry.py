"""A cache entry: a compiled program, with the guards and side effects that let it stand in for a call."""

from torch import Tensor

from ..capture.arguments import Arguments
from ..capture.capturer import CapturedCall
from ..capture.data_dependent_reads import exact_value
from ..capture.specialization import Modes
from ..runtime.snapshot import Snapshot
from ..runtime.step import default_generators
from ..tape.effects import persistent_writes
from ..tape.tape import Key, View
from .audit import AuditClock
from .compiled_program import CompiledProgram, ProgramExecutor


class FailedSpeculation(Exception):
    """A tensor had another value in mid-step than when the step was recorded. The replay has been rolled back."""


class CacheEntry:
    def __init__(
        self, captured: CapturedCall, compiled: CompiledProgram, executor: ProgramExecutor, *, keep_gradients: bool
    ) -> None:
        self.captured = captured
        self.compiled = compiled
        self.executor = executor
        self.specialization = captured.call.specialization
        self.audit_clock = AuditClock(captured.recording_s)
        self.replays = 0
        self.failed_speculations = 0  # Less one for each replay that succeeded, but never below zero.
        self._call = captured.call
        self._program = program = captured.program
        self._gradient_views = [
            (parameter, self._call.tape.outputs.get(Key("gradient", name)) if keep_gradients else None)
            for name, parameter in self.specialization.parameters.items()
        ]
        self._rollback = None
        if program.reads.speculations:
            generators = (*default_generators(program.device), *program.generators)
            self._rollback = Snapshot(persistent_writes(program.segments[0].tape), generators, device=None)
            self._save_for_rollback = self._rollback.refresher()

    def guards_hold(self) -> bool:
        """Return whether all that the program took from Python is as it was recorded."""
        return self.specialization.guards.hold() and self._program.updates_are_valid()

    def accepts(self, arguments: Arguments, modes: Modes) -> bool:
        """Return whether `replay` would do what this call would."""
        call = self._call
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
        return "a value guard failed"

    def replay(self, arguments: Arguments) -> object:
        """Take the step, right after `accepts` has returned True, and return its result. Raises FailedSpeculation."""
        call = self._call
        already_loaded = bool(call.reads.value_guards)
        if not already_loaded:
            self.specialization.load_inputs(arguments)
        call.load_static_gradients()
        if self._rollback:
            self._save_for_rollback()
        outputs = self.executor.replay(self._verify_speculations, first_update_loaded=already_loaded)
        self.replays += 1
        self.failed_speculations = max(self.failed_speculations - 1, 0)
        call.write_back_inputs(arguments)
        for parameter, view in self._gradient_views:
            parameter.grad = outputs[view] if view else None
        return call.side_effects.apply(arguments, lambda key: outputs[call.tape.outputs[key]])

    def _verify_speculations(self, outputs: dict[View, Tensor]) -> None:
        speculations = self._program.reads.speculations.items()
        if self._rollback and any(exact_value(outputs[view].item()) != value for view, value in speculations):
            self._rollback.restore()
            self.failed_speculations += 1
            raise FailedSpeculation
