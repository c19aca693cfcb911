"""Follows a running script step by step, until there is enough to measure.

steps 1–2         3–4                 5–6                7–8 (up to 10)   the next 2 to 60
find the cycle    find the network    trace its Python   record           time the script's own step

A trial of `train` comes after the first few timed steps. The timing then starts again, if the script lasts.
"""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from torch import nn

from ...errors import InputError
from ...experiment.listener import Progress, part_of
from ...runs.run import Run, Shape
from ...spec.schedules import FUSED, ScheduleSpec
from ...spec.settings import Settings
from ..script.cycle import MAX_CYCLE_LENGTH, CycleFinder
from ..script.hooks import ScriptHooks, Update
from ..script.pace import MIN_TIMED_STEPS
from . import findings
from .graph_breaks import graph_breaks_of
from .held_state import WeightLocations
from .network_calls import batch_of, input_shapes_of
from .output import ScriptOutput
from .python_state import PythonState, StoredValue, review_python_state
from .script_program import prepare_replay
from .script_run import ProfiledScript, measure_script
from .script_step import ScriptStep, record_step
from .step_timer import StepTimer
from .survey import survey_step
from .train_trial import TrainTrial

_MAX_RECORDINGS = 4
_MAX_UNTIMED_STEPS = 6 + _MAX_RECORDINGS
_ENOUGH_STEPS = _MAX_UNTIMED_STEPS + MIN_TIMED_STEPS
_TIMED_STEPS_BEFORE_TRIAL = 8
_MAX_CYCLE_CHANGES = 24
_MAX_UPDATES_IN_STEP = 16 * MAX_CYCLE_LENGTH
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
        *,
        try_train: bool,
    ) -> None:
        self.hooks = ScriptHooks(self._on_update)
        self._settings = settings
        self._arguments = tuple(arguments)
        self._output = output
        self._progress = progress
        self._before_measuring = before_measuring
        self._on_outcome = on_outcome
        self._try_train = try_train
        self._cycles = CycleFinder[Update]()
        self._following: Generator[None, bool, None] | None = None
        self._update_count = 0
        self._step_count = 0
        self._input_shapes: Counter[tuple[Shape, ...]] = Counter()  # Of the steps in which the network was watched.
        self._script: ProfiledScript | None = None
        self._outcome: Run | Exception | None = None

    def close(self) -> None:
        if self._following:
            self._following.close()
            self._following = None

    def result(self, name: str) -> Run:
        """Return the Run, once the script has ended or been stopped."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._outcome:
            return self._outcome
        if not self._update_count:
            raise InputError(
                f"{name} ended without stepping an optimizer, or changing its weights in place, in its own process. "
                "So there is no step to measure. Give it the arguments that make it train, on one device."
            )
        if not self._script or self._script.timers[0].step_count < MIN_TIMED_STEPS:
            length = len(self._cycles.cycle)
            needed = f"{_ENOUGH_STEPS} more steps of {length} updates each" if length > 1 else _ENOUGH_STEPS
            raise InputError(
                f"{name} ended too soon, after optimizer step {self._update_count}. "
                f"Let it take at least {needed}; Lanework ends it when it has seen enough."
            )
        return self._measure()

    def _on_update(self, update: Update) -> None:
        if self._outcome is None:
            try:
                self._advance(update)
            except Exception as error:  # noqa: BLE001 - `result` raises it, where the script cannot be blamed for it.
                self._outcome = error
        if self._outcome is not None:
            self.close()
            self._on_outcome(self._outcome)
            raise StopScript

    def _advance(self, update: Update) -> None:
        cycles = self._cycles
        previous_cycle = cycles.cycle
        self._update_count += 1
        cycles.add(update)
        if cycles.change_count > _MAX_CYCLE_CHANGES or cycles.updates_in_step > _MAX_UPDATES_IN_STEP:
            raise InputError(
                f"The script's first {self._update_count} optimizer steps form no steady cycle of up to "
                f"{MAX_CYCLE_LENGTH}, so there is no one step to measure. It may keep making new optimizers."
            )
        if cycles.cycle != previous_cycle:  # What was seen so far was not a whole step.
            self.close()
            self._step_count = 1
            self._script = None
            self._input_shapes.clear()
        if cycles.updates_in_step:
            return
        self._step_count += 1
        if self._step_count <= _MAX_UNTIMED_STEPS and not self._script:  # Reporting would add to the timed steps.
            self._progress(_FOLLOWING_SHARE * self._step_count / _ENOUGH_STEPS, "recording and timing the script")
        try:
            if self._following:
                self._following.send(cycles.step_was_regular)
            else:
                self._following = self._follow()
                next(self._following)
        except StopIteration:
            self._outcome = self._measure()

    def _follow(self) -> Generator[None, bool, None]:
        """Starts at the end of a step. Each `yield` lets the script take another."""
        hooks, settings = self.hooks, self._settings
        schedules = [ScheduleSpec.parse(name) for name in settings.schedules]
        for schedule in schedules:
            schedule.require_device(hooks.device.type)
        surveys = [(yield from survey_step(hooks)), (yield from survey_step(hooks))]
        self._input_shapes.update(input_shapes_of(survey.calls) for survey in surveys)
        # One may hold an evaluation.
        survey = min(surveys, key=lambda item: (item.backward_passes, len(item.calls), item.other_code_ms))
        # A library's loop cannot be wrapped, whatever it does to its own counters.
        python_state = PythonState() if survey.graph_breaks else (yield from review_python_state(hooks, survey))
        step, other, repeats = yield from self._record_usual_step(survey.model, python_state.stored)
        with hooks.paused():
            fuses = settings.fuse or any(FUSED in schedule for schedule in schedules)
            replay = prepare_replay(step, exact_updates=not fuses)
        self._script = ProfiledScript(
            survey,
            step,
            replay,
            WeightLocations([*hooks.parameters, *survey.model.parameters()], hooks.optimizers),
            batch_of(step.calls),
            [*survey.graph_breaks, *python_state.graph_breaks, *graph_breaks_of(step, other, repeats=repeats)],
            findings=() if repeats else (findings.OPERATORS_VARY,),
            timers=[StepTimer(hooks)],
            trial=TrainTrial(hooks, settings),
        )
        del other
        if self._try_train:
            yield from self._script.timers[0].time_steps(_TIMED_STEPS_BEFORE_TRIAL)
            self._progress(_FOLLOWING_SHARE, "trying the script with its modules replayed")
            yield from self._script.trial.run([call.module for item in surveys for call in item.calls])
            self._script.timers.append(StepTimer(hooks))
        yield from self._script.timers[-1].time_steps()

    def _record_usual_step(
        self, model: nn.Module, stored: Sequence[StoredValue]
    ) -> Generator[None, bool, tuple[ScriptStep, ScriptStep, bool]]:
        """Return a usual step, another to compare it with, and whether those two ran the same operators.

        A usual step has an earlier step's operators, and no rarer a shape, as an epoch's last batch has. Failing that,
        it is of median length. The first recording is only for comparison, which saves copying the state.
        """
        steps: list[ScriptStep] = []
        shapes = self._input_shapes
        for number in range(_MAX_RECORDINGS):
            step = yield from record_step(self.hooks, model, stored, observe=number > 0)
            shapes[input_shapes_of(step.calls)] += 1
            earlier = next((other for other in steps if other.operators == step.operators), None)
            is_rare = shapes[input_shapes_of(step.calls)] == 1 and max(shapes.values()) > 2
            if earlier and (not is_rare or number == _MAX_RECORDINGS - 1):
                return step, earlier, True
            steps.append(step)
        observed = sorted(steps[1:], key=lambda step: len(step.operators))
        median = observed[len(observed) // 2]
        twin = next((step for step in steps if step is not median and step.operators == median.operators), None)
        return median, twin or steps[0], twin is not None

    def _measure(self) -> Run:
        script, hooks = self._script, self.hooks
        assert script
        self._before_measuring()
        shapes = max(hooks.batch_shapes, self._input_shapes, key=len)
        optimizers = [*hooks.optimizers, *hooks.idle_optimizers]
        found = (
            *findings.about_updates(self._cycles.cycle, optimizers, script.survey.backward_passes),
            *findings.about_shapes(shapes, input_shapes_of(script.step.calls)),
            *script.findings,
        )
        progress = part_of(self._progress, _FOLLOWING_SHARE, 1 - _FOLLOWING_SHARE)
        with hooks.paused():
            return measure_script(
                replace(script, findings=found), self._settings, self._arguments, self._output.tail(), progress
            )
