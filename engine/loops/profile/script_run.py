"""The Run of a profiled script."""

from dataclasses import dataclass

from ...analysis.script_gain import estimate_train, script_notes, split_step
from ...capture.gradients import gradients_on_host
from ...capture.segment_step import replay_modes
from ...compiler.compiler import Compiler
from ...errors import GraphBreak, UnreplayableError
from ...experiment.listener import Listener, Progress, part_of
from ...experiment.measurement import Measurement, Subject, reference_check
from ...runs.run import Run, ScheduleResult, ScriptFacts, WorkloadFacts
from ...schedules.recipe import Options
from ...spec.schedules import EAGER
from ...spec.settings import MAX_BATCH, Settings
from ..script.pace import Pace
from ..script.quoting import lines_to_change
from .findings import about_outliers
from .held_state import WeightLocations
from .network_calls import Batch
from .script_program import PreparedReplay
from .script_step import DESCRIPTION, ScriptStep
from .step_timer import StepTimer
from .survey import StepSurvey
from .train_trial import TrainTrial

_COMPARISON_SHARE = 0.4  # Of the progress bar.
_NOT_TIMED = "No schedule was timed."
_HELD_FIXED = (
    "The schedules repeat one recorded step, with its batch, its shapes and what Python read held fixed. "
    "They leave out fetching and copying the batch, logging, and the waits of .item(). Nothing was trained."
)


@dataclass(frozen=True)
class ProfiledScript:
    survey: StepSurvey
    step: ScriptStep
    replay: PreparedReplay
    locations: WeightLocations
    batch: Batch
    graph_breaks: list[GraphBreak]
    findings: tuple[str, ...]
    timers: list[StepTimer]  # From before the trial, and from after it.
    trial: TrainTrial


def measure_script(
    script: ProfiledScript, settings: Settings, arguments: tuple[str, ...], output: str, progress: Progress
) -> Run:
    """Measure the schedules. If there is no Program, the Run fails, but still has eager and the graph breaks."""
    pace = max(script.timers, key=lambda timer: timer.step_count).pace()
    script.locations.restore()
    tape, program = script.step.tape, script.replay.program
    batch = min(max(script.batch.samples, 1), MAX_BATCH)
    settings = settings.model_copy(
        update={"precision": script.step.context.precision, "batch": batch, "steps": len(pace.steps_ms)}
    )
    workload = WorkloadFacts(
        parameters=sum(weight.numel() for weight in script.step.context.weights.values()),
        input_shapes=script.batch.sample_shapes,
        data="the script's own",
        synthetic=False,
        held_out_samples=0,
        layers=tape.layers,
    )
    measurement = Measurement(tape.device, settings, workload, Listener(), wrapped=True, profiled=True)
    if isinstance(program, str):
        measurement.failures.append(f"{_NOT_TIMED} {program}")
    else:
        assert script.step.start
        script.step.start.restore()
        subject = Subject(program, Compiler.for_program(program), Options.of(settings, tape.device))
        names = [name for name in settings.schedules if name != EAGER]
        without_gradients = gradients_on_host(program.context.parameters.values(), tape)
        with replay_modes(tape.device), measurement.ending_on_failure(), without_gradients:
            measurement.measure_each(subject, names, part_of(progress, 0.0, 1 - _COMPARISON_SHARE))
            if measurement.schedules:
                measurement.compare(subject, part_of(progress, 1 - _COMPARISON_SHARE, _COMPARISON_SHARE))
    graph_breaks = script.graph_breaks
    if not measurement.schedules and script.replay.graph_breaks:
        measurement.failures = [f"{_NOT_TIMED} {UnreplayableError(script.replay.graph_breaks)}"]
        graph_breaks = [*graph_breaks, *script.replay.graph_breaks]
    run = measurement.to_run()
    run = run.model_copy(update={"results": (_eager_result(pace, run.baseline), *run.results)})
    split = split_step(run, script.survey.other_code_ms)
    facts = ScriptFacts(
        arguments=arguments,
        split=split,
        lines_to_change=lines_to_change(graph_breaks, "The step"),
        findings=(*script.findings, *about_outliers(pace), *([_HELD_FIXED] if run.baseline else [])),
        output=output,
        train=script.trial.estimate(pace.step_ms) or estimate_train(run, split),
    )
    run = run.model_copy(update={"script": facts})
    return run.model_copy(update={"notes": (*run.notes, *script_notes(run))})


def _eager_result(pace: Pace, serial: ScheduleResult | None) -> ScheduleResult:
    """The script's own steps were not timed in paired rounds with the others, so their speedup has no interval."""
    return ScheduleResult(
        schedule=EAGER,
        step_ms=pace.step_ms,
        rounds_ms=pace.steps_ms,
        speedup=serial.step_ms / pace.step_ms if serial else None,
        data_wait_ms=pace.data_wait_ms,
        check=reference_check(DESCRIPTION),
        timeline_note="the script's own steps are timed, but not traced",
    )
