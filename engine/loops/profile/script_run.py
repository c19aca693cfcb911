"""The Run of a profiled script."""

import linecache
from dataclasses import dataclass

from ...analysis.script_gain import script_notes, split_step
from ...capture.program import Program
from ...capture.segment_step import replay_modes
from ...compiler.compiler import Compiler
from ...errors import GraphBreak
from ...experiment.listener import Listener, Progress, part_of
from ...experiment.measurement import Measurement, Subject, reference_check
from ...runs.run import LineToChange, QuotedLine, Run, ScheduleResult, ScriptFacts, WorkloadFacts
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


def measure_script(
    script: ProfiledScript, settings: Settings, arguments: tuple[str, ...], output: str, progress: Progress
) -> Run:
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
    facts = ScriptFacts(
        arguments=arguments,
        split=split_step(run, script.survey.other_code_ms),
        lines_to_change=tuple(map(_line_to_change, script.graph_breaks)),
        findings=tuple(_findings(script, pace, run)),
        output=output,
    )
    run = run.model_copy(update={"script": facts})
    return run.model_copy(update={"notes": (*run.notes, *script_notes(run))})


def _line_to_change(graph_break: GraphBreak) -> LineToChange:
    return LineToChange(
        cause=f"{graph_break.cause[0].upper()}{graph_break.cause[1:]}.",
        subject=graph_break.subject,
        lines=tuple(
            QuotedLine(path=line.path, number=line.number, text=linecache.getline(*line).strip())
            for line in graph_break.lines
        ),
    )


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


def _findings(script: ProfiledScript, pace: Pace, run: Run) -> list[str]:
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
