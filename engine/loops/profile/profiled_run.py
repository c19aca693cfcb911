"""From what was seen of a script to a Run."""

from dataclasses import dataclass, replace

import torch

from ...analysis.script_gain import gain_notes
from ...capture.collectives import is_collective
from ...compiler.compiler import Compiler
from ...errors import GraphBreak, LaneworkError, RunError
from ...experiment.alone import Measured, watch_steadily
from ...experiment.experiment import explain
from ...experiment.listener import Progress
from ...experiment.side_by_side import Comparison, compare
from ...runs.run import Check, Run, ScheduleResult, WorkloadFacts
from ...schedules.recipe import Options
from ...spec.schedules import BASELINE, EAGER, ScheduleSpec
from ...spec.settings import MAX_BATCH, Settings
from ..observation import by_way_of
from ..segment_step import bare
from .pace import Look, Pace, StepTimer
from .real_step import REFERENCE, RealStep

_ALONE_SHARE = 0.6  # Of the progress bar.
_FAILURES = (LaneworkError, RuntimeError, MemoryError)
_HELD_FIXED = (
    "The schedules repeat one recorded step, with its batch, its learning rate and all that Python read held fixed. "
    "They leave out fetching and copying the batch, logging, and the waits of .item(). Nothing was trained."
)


@dataclass(frozen=True)
class Seen:
    look: Look
    real: RealStep
    graph_breaks: tuple[GraphBreak, ...]
    repeats: bool  # Another recorded step had the same operators.
    timer: StepTimer


def measure_script(seen: Seen, settings: Settings, progress: Progress) -> Run:
    """A step that cannot be measured gives a failed Run, which still has eager and the graph_breaks."""
    step, pace, layers = seen.real.step, seen.timer.pace(), seen.real.recording.tape.layers
    facts = {"precision": step.precision, "batch": min(max(seen.look.samples, 1), MAX_BATCH)}
    settings = settings.model_copy(update=facts | {"steps": len(pace.steps_ms)})
    failures: list[str] = []
    comparison = Comparison(())
    with bare(step.device):
        try:
            schedules = _measure_each(seen.real, settings, progress, failures)
            for comparison in compare(  # noqa: B007 - if tracing fails, the timings stand.
                step,
                schedules,
                {},
                lambda done, doing: progress(_ALONE_SHARE + (1 - _ALONE_SHARE) * done, doing),
                profile=settings.profile,
            ):
                pass
        except _FAILURES as error:
            failures.append(explain(error))
        workload = WorkloadFacts(
            parameters=sum(layer.parameters for layer in layers),
            input_shapes=seen.look.input_shapes,
            data="the script's own",
            synthetic=False,
            held_out_samples=0,
            layers=layers,
        )
        ending = {"status": "failed", "error": "\n".join(failures)} if failures else {}
        comparison = replace(comparison, results=(_eager(pace, comparison), *comparison.results))
        run = comparison.as_run(step, settings, (), workload=workload, wrapped=True, profiled=True, **ending)
    paragraphs = (_notes(seen, pace, run), gain_notes(run, seen.look.between_ms), _to_do(seen.graph_breaks))
    notes = (*run.notes, *("\n".join(lines) for lines in paragraphs if lines))
    return run.model_copy(update={"notes": notes})


def _measure_each(real: RealStep, settings: Settings, progress: Progress, failures: list[str]) -> list[Measured]:
    step, names = real.step, [name for name in settings.schedules if name != EAGER]
    progress(0.0, f"checking the recording against {REFERENCE}")
    if any(is_collective(one.operator) for one in real.recording.tape.operations):
        raise RunError("The step calls torch.distributed, so it cannot be measured. Run the script without that.")
    if not (recorded := real.check(step.run)).passed:
        raise RunError(f"The recording does not repeat {REFERENCE}, so no schedule was timed. {recorded.message}")
    step.restore(real.start)  # The weights that the held values belong to.
    faster = real.as_accelerated if real.as_accelerated and real.check(real.as_accelerated.run).passed else None
    plain, measured = Compiler(step), []
    others = Compiler(faster) if faster else plain
    for index, name in enumerate(names):
        progress(_ALONE_SHARE * index / len(names), f"{name}: planning and checking")
        try:
            compiler = plain if name == BASELINE else others
            compiled = compiler.compile(ScheduleSpec.parse(name), Options.of(settings, step.device))
            with compiled.start() as executor:
                if compiled.changes_rounding or not (check := real.check(executor.run)).passed:
                    check = by_way_of(recorded, [compiled.check(executor)])  # That allows for other kernels.
                facts = compiled.facts() | watch_steadily(step, executor, profile=settings.profile)
        except _FAILURES as error:
            if name == BASELINE or isinstance(error, torch.AcceleratorError):
                raise
            failures.append(f"{name}: {explain(error)}")
            continue
        if not check.passed:
            failures.append(f"{name}: The numerical check failed. {check.message}")
        facts |= {"schedule": name, "check": check}
        facts |= {"same_maths": compiled.maths_note is None, "maths_note": compiled.maths_note}
        measured.append(Measured(ScheduleResult.model_validate(facts), compiled))
    return measured


def _eager(pace: Pace, others: Comparison) -> ScheduleResult:
    """It was timed before the others, not in rounds with them, so its speedup has no interval."""
    serial = next((result for result in others.results if result.schedule == BASELINE), None)
    return ScheduleResult(
        schedule=EAGER,
        step_ms=pace.step_ms,
        rounds_ms=pace.steps_ms,
        speedup=serial.step_ms / pace.step_ms if serial else None,
        data_wait_ms=pace.data_wait_ms,
        check=Check(passed=True, bit_identical=True, message=f"This is {REFERENCE} itself.", reference=REFERENCE),
        timeline_note="the script's own steps are timed, but not traced",
    )


def _notes(seen: Seen, pace: Pace, run: Run) -> list[str]:
    reasons = dict.fromkeys(result.fusion_note for result in run.results if result.fusion_note)
    notes = [f"Fusion is not available, so the schedules ran unfused: {reason}." for reason in reasons]
    if seen.look.backward_passes > 1:
        notes.append(f"A step has {seen.look.backward_passes} backward passes.")
    if not seen.repeats:
        notes.append("No two recorded steps ran the same operators. The schedules repeat the shortest.")
    if pace.unusual:
        notes.append(f"{EAGER} leaves out unusually long steps ({pace.unusual}), such as those with an evaluation.")
    return notes + [_HELD_FIXED] * bool(run.baseline)


def _to_do(graph_breaks: tuple[GraphBreak, ...]) -> list[str]:
    if not graph_breaks:
        return ["No line was seen that would block accelerate. It makes further checks of its own."]
    lines = (
        "\n  ".join([*map(str, one.lines or [one.subject]), f"{one.cause[0].upper()}{one.cause[1:]}."])
        for one in graph_breaks
    )
    return ["These would block accelerate. Change each, or leave it outside the function that you wrap:", *lines]
