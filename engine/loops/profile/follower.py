"""Follows a running script step by step, until there is enough to measure.

steps 1–2   3–4                  5–6 (up to 8)   the next 4 to 60
warm up     find the network     record          time the script's own step
"""

from collections.abc import Callable, Generator, Sequence

from torch import nn

from ...capture.program import Program
from ...errors import InputError
from ...experiment.failures import MEASUREMENT_ERRORS, explain
from ...experiment.listener import Progress, part_of
from ...runs.run import Run
from ...spec.schedules import FUSED, ScheduleSpec
from ...spec.settings import Settings
from .graph_breaks import graph_breaks_of
from .hooks import ScriptHooks
from .output import ScriptOutput
from .pace import MIN_TIMED_STEPS, StepTimer, survey_step
from .script_run import ProfiledScript, measure_script
from .script_step import ScriptStep, record_step

_MAX_RECORDINGS = 4
_MAX_UNTIMED_STEPS = 4 + _MAX_RECORDINGS
_ENOUGH_STEPS = _MAX_UNTIMED_STEPS + MIN_TIMED_STEPS
_FOLLOWING_SHARE = 0.3  # Of the progress bar. The rest is measuring.


class StopScript(BaseException):
    """Ends the script. It is not an Exception, so that the script's own handlers let it pass."""


class ScriptFollower:
    def __init__(
        self,
        settings: Settings,
        arguments: Sequence[str],
        output: ScriptOutput,
        progress: Progress,
        before_measuring: Callable[[], None],
        on_outcome: Callable[[Run | Exception], None],
    ) -> None:
        self.hooks = ScriptHooks(self._on_step)
        self._settings = settings
        self._arguments = tuple(arguments)
        self._output = output
        self._progress = progress
        self._before_measuring = before_measuring
        self._on_outcome = on_outcome
        self._following = self._follow()
        self._step_count = 0
        self._script: ProfiledScript | None = None
        self._outcome: Run | Exception | None = None

    def close(self) -> None:
        self._following.close()

    def result(self, name: str) -> Run:
        """Return the Run, once the script has ended or been stopped."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._outcome:
            return self._outcome
        if not self._step_count:
            raise InputError(
                f"{name} ended without stepping a torch.optim optimizer in its own process, so there is no step to "
                "measure. Give it the arguments that make it train, on one device."
            )
        if not self._script or self._script.timer.step_count < MIN_TIMED_STEPS:
            raise InputError(
                f"{name} ended too soon, after optimizer step {self._step_count}. "
                f"Let it take at least {_ENOUGH_STEPS}; Lanework ends it when it has seen enough."
            )
        return self._measure()

    def _on_step(self, has_new_optimizer: bool) -> None:
        if self._outcome is None:
            try:
                self._advance(has_new_optimizer)
            except Exception as error:  # noqa: BLE001 - `result` raises it, where the script cannot be blamed for it.
                self._outcome = error
        if self._outcome is not None:
            self._on_outcome(self._outcome)
            raise StopScript

    def _advance(self, has_new_optimizer: bool) -> None:
        if has_new_optimizer:  # What was seen so far was not a whole step.
            self.close()
            self._following = self._follow()
            self._step_count = 0
            self._script = None
        self._step_count += 1
        if self._step_count <= _MAX_UNTIMED_STEPS:  # Later, reporting would add to the timed steps.
            self._progress(_FOLLOWING_SHARE * self._step_count / _ENOUGH_STEPS, "recording and timing the script")
        try:
            next(self._following)
        except StopIteration:
            self._outcome = self._measure()

    def _follow(self) -> Generator[None, None, None]:
        """Starts when the first step has ended. Each `yield` lets the script take another."""
        for schedule in self._settings.schedules:
            ScheduleSpec.parse(schedule).require_device(self.hooks.device.type)
        yield
        surveys = [(yield from survey_step(self.hooks)), (yield from survey_step(self.hooks))]
        survey = min(surveys, key=lambda item: (item.samples, item.other_code_ms))  # One may hold an evaluation.
        step, earlier = yield from self._record_usual_step(survey.model)
        self._script = ProfiledScript(
            survey,
            step,
            self._program_of(step),
            step.observation.state_at_start(),
            graph_breaks_of(step, earlier),
            repeats=earlier is not None,
            timer=StepTimer(self.hooks),
        )
        yield from self._script.timer.time_steps()

    def _record_usual_step(self, model: nn.Module) -> Generator[None, None, tuple[ScriptStep, ScriptStep | None]]:
        """Return the first step whose operators an earlier step had too, and that step. Failing that, the shortest."""
        by_operators: dict[tuple[str, ...], ScriptStep] = {}
        for _ in range(_MAX_RECORDINGS):
            step = yield from record_step(self.hooks, model)
            operators = tuple(operation.kind for operation in step.tape.operations)
            if operators in by_operators:
                return step, by_operators[operators]
            by_operators[operators] = step
        return by_operators[min(by_operators, key=len)], None

    def _program_of(self, step: ScriptStep) -> Program | str:
        """Return the step's Program, or why it has none."""
        settings = self._settings
        fuses = settings.fuse or any(FUSED in ScheduleSpec.parse(name) for name in settings.schedules)
        try:
            with self.hooks.paused():
                program = step.to_program(exact_updates=not fuses)
        except MEASUREMENT_ERRORS as error:
            return explain(error)
        if program.communicates:
            return "The step calls torch.distributed. Run the script without that."
        return program

    def _measure(self) -> Run:
        assert self._script
        self._before_measuring()
        with self.hooks.paused():
            progress = part_of(self._progress, _FOLLOWING_SHARE, 1 - _FOLLOWING_SHARE)
            return measure_script(self._script, self._settings, self._arguments, self._output.tail(), progress)
