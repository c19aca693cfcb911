"""The Run of a profiled script."""

from dataclasses import dataclass

from ...analysis.script_gain import gain_notes
from ...capture.program import Program
from ...capture.segment_step import replay_modes
from ...compiler.compiler import Compiler
from ...errors import GraphBreak
from ...experiment.listener import Listener, Progress, part_of
from ...experiment.measurement import Measurement, Subject, reference_check
from ...runs.run import Run, ScheduleResult, WorkloadFacts
from ...runtime.snapshot import Snapshot
from ...schedules.recipe import Options
from ...spec.schedules import EAGER
from ...spec.settings import MAX_BATCH, Settings
from .pace import Pace, StepSurvey, StepTimer
from .script_step import DESCRIPTION, ScriptStep

_COMPARISON_SHARE = 0.4  # Of the progress bar.
_HELD_FIXED = (
    "The schedules repeat one recorded step, with its batch and every value that Python read held fixed. "
    "They leave out fetching and copying the batch, logging, and the waits of .item(). Nothing was trained."
)


@dataclass(frozen=True)
class ProfiledScript:
    survey: StepSurvey
    step: ScriptStep
    program: Program | str  # Or why there is none.
    start: Snapshot  # The state that the recorded step's values belong to.
    graph_breaks: tuple[GraphBreak, ...]
    repeats: bool  # Another recorded step had the same operators.
    timer: StepTimer


def measure_script(script: ProfiledScript, settings: Settings, progress: Progress) -> Run:
    """Measure the schedules. If there is no Program, the Run fails, but still has eager and the graph breaks."""
    pace = script.timer.pace()
    tape = script.step.tape
    batch = min(max(script.survey.samples, 1), MAX_BATCH)
    settings = settings.model_copy(
        update={"precision": script.step.context.precision, "batch": batch, "steps": len(pace.steps_ms)}
    )
    workload = WorkloadFacts(
        parameters=sum(layer.parameters for layer in tape.layers),
        input_shapes=script.survey.input_shapes,
        data="the script's own",
        synthetic=False,
        held_out_samples=0,
        layers=tape.layers,
    )
    measurement = Measurement(tape.device, settings, workload, Listener(), wrapped=True, profiled=True)
    if isinstance(script.program, str):
        measurement.failures.append(f"No schedule was timed. {script.program}")
    else:
        script.start.restore()
        subject = Subject(script.program, Compiler.for_program(script.program), Options.of(settings, tape.device))
        names = [name for name in settings.schedules if name != EAGER]
        with replay_modes(tape.device), measurement.ending_on_failure():
            measurement.measure_each(subject, names, part_of(progress, 0.0, 1 - _COMPARISON_SHARE))
            if measurement.schedules:
                measurement.compare(subject, part_of(progress, 1 - _COMPARISON_SHARE, _COMPARISON_SHARE))
    run = measurement.to_run()
    run = run.model_copy(update={"results": (_eager_result(pace, run.baseline), *run.results)})
    paragraphs = [_notes(script, pace, run), gain_notes(run, script.survey.other_code_ms), _advice(script.graph_breaks)]
    return run.model_copy(update={"notes": (*run.notes, *("\n".join(lines) for lines in paragraphs if lines))})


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


def _notes(script: ProfiledScript, pace: Pace, run: Run) -> list[str]:
    notes = []
    if script.survey.backward_passes > 1:
        notes.append(f"A step has {script.survey.backward_passes} backward passes.")
    if not script.repeats:
        notes.append("No two recorded steps ran the same operators. The schedules repeat the shortest.")
    if pace.outliers:
        notes.append(f"{EAGER} leaves out unusually long steps ({pace.outliers}), such as those with an evaluation.")
    if run.baseline:
        notes.append(_HELD_FIXED)
    return notes


def _advice(graph_breaks: tuple[GraphBreak, ...]) -> list[str]:
    if not graph_breaks:
        return ["No graph break was seen. accelerate makes further checks of its own."]
    lines = ["accelerate would refuse these lines. Change each, or leave it outside the function that you wrap:"]
    for graph_break in graph_breaks:
        places = [str(line) for line in graph_break.lines] or [graph_break.subject]
        lines.append("\n  ".join([*places, f"{graph_break.cause[0].upper()}{graph_break.cause[1:]}."]))
    return lines
