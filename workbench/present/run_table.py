"""The table on the Runs page: one row for each run, with its best schedule, speedup and status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from lanework.engine.analysis.best_choice import best_choice, speedup_over_eager
from lanework.engine.analysis.figures import count
from lanework.engine.analysis.speedup import title_of
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import EAGER

from . import wording
from .prediction_wording import typical_error
from .render import render

IN_PROGRESS = "in progress"


@dataclass(frozen=True)
class RunRow:
    id: str
    name: str
    details: str
    status: str
    is_sound: bool  # Whether its figures can be taken at face value.
    is_readable: bool = True
    recorded: bool = False
    uploaded: bool = False
    predicted: bool = False
    may_change: bool = False
    owner: str = ""  # Whose it is, on the lecturer's page.
    is_shared: bool = False
    may_share: bool = False
    batch: int | None = None
    device: str = ""
    device_note: str = ""
    created: datetime | None = None
    best_schedule: str = ""
    schedule_note: str = ""
    step_ms: float | None = None
    speedup: float | None = None
    speedup_note: str = ""


def run_row(run_id: str, run: Run, *, recorded: bool) -> RunRow:
    """Return a run's row. A run that cannot be trusted has no best schedule and no speedup."""
    problems = wording.marks(run)
    if any(result.failed_check for result in run.results):
        problems.append("check failed")
    # If only eager could run, its time is still a full measurement.
    only_eager = len(run.results) == 1 and run.results[0].schedule == EAGER and bool(run.results[0].rounds_ms)
    choice = best_choice(run) if only_eager or not problems else None

    title, speedup, schedule_notes = "", None, []
    if choice:
        title = "the script as it is" if run.is_script and choice.schedule == EAGER else title_of(choice)
        speedup = speedup_over_eager(run, choice) if run.is_script else choice.speedup
        if choice.search:
            schedule_notes.append(f"chose {choice.search.chosen}")
        if not choice.same_maths:
            schedule_notes.append("changes the result")
        if only_eager:
            schedule_notes.append("no other ran")
    is_gpu = run.device.type == "cuda"
    speedup_note = ""
    if speedup and run.predicted:
        speedup_note = typical_error(run.predicted.speedup_error)
    elif speedup and run.is_script:
        speedup_note = "over the script"
    status_words = ["predicted", *problems] if run.predicted else problems
    status = ", ".join(status_words) or "complete"
    if run.disturbed and len(problems) == 1:
        status = "finished, timing unreliable"
        schedule_notes.append(problems[0])
    return RunRow(
        id=run_id,
        name=wording.name(run),
        details=_details(run),
        status=status,
        is_sound=not problems,
        recorded=recorded,
        predicted=run.predicted is not None,
        batch=run.settings.batch,
        device=run.device.name if is_gpu else "CPU",
        device_note="" if is_gpu else count(run.device.cores or 1, "core"),
        created=run.created if recorded else run.created.astimezone(),
        best_schedule=title,
        schedule_note=", ".join(schedule_notes),
        step_ms=choice.step_ms if choice else None,
        speedup=speedup,
        speedup_note=speedup_note,
    )


def damaged_row(run_id: str, file_name: str, damage: str) -> RunRow:
    return RunRow(run_id, file_name, details=damage, status="cannot be opened", is_sound=False, is_readable=False)


def run_table_html(rows: Sequence[RunRow]) -> str:
    """Return the table's HTML. web/run_table_component.js sorts and searches it."""
    return render("run_table", rows=rows, in_progress=IN_PROGRESS)


def _details(run: Run) -> str:
    """Return what tells a run from others of the same network and batch size."""
    settings = run.settings
    parts = [wording.network_name(run.network)] if run.title else []
    if run.profiled:
        parts.append("profiled script")
    elif run.training:
        parts.append("trained script")
    elif run.wrapped:
        parts.append("saved from Lanework's accelerate()")
    parts.append(settings.precision)
    if settings.accumulate > 1:
        parts.append(f"{settings.accumulate} micro-batches")
    elif "pipelined" in settings.schedules:
        parts.append(count(settings.fragments, "fragment"))
    if settings.over:
        parts.append(f"swept over {', '.join(settings.over)}")
    if run.ranks:
        parts.append(count(run.ranks, "rank"))
    return " · ".join(parts)
