"""The caveats that a saved picture of a run must carry, since it travels without the page around it."""

from collections.abc import Iterable, Iterator

from lanework.engine.runs.run import Run, ScheduleResult, Sweep

from .prediction_wording import unfamiliar_warning


def run_caveats(run: Run) -> list[str]:
    """Return one sentence for each reason not to take the run's figures at face value."""
    caveats = []
    if run.status != "complete":
        status = "marked as failed" if run.status == "failed" else run.status
        caveats.append(f"This run is {status}. {run.error or ''}".strip())
    if run.disturbed:
        figures = "times and speedups" if run.baseline else "times"
        caveats.append(f"This run was timed on a busy machine, so its {figures} are unreliable.")
    if warning := unfamiliar_warning(run):
        caveats.append(warning)
    caveats += result_caveats(run.results)
    for sweep in run.sweeps:
        caveats += _sweep_caveats(sweep)
    return caveats


def result_caveats(results: Iterable[ScheduleResult]) -> list[str]:
    """Return a sentence for each schedule that failed its numerical check or changes the result."""
    caveats = []
    for result in results:
        if result.failed_check:
            caveats.append(f"The numerical check failed for {result.schedule}.")
        if result.maths_note:
            caveats.append(f"{result.schedule} changes the result: {result.maths_note}.")
    return caveats


def _sweep_caveats(sweep: Sweep) -> Iterator[str]:
    failed = ", ".join(str(point.value) for point in sweep.points if point.failed_check)
    if failed:
        yield f"The numerical check failed for {sweep.schedule} at {sweep.over} {failed}."
    changed = ", ".join(str(point.value) for point in sweep.points if not point.same_maths)
    if changed:
        yield f"{sweep.schedule} changes the result at {sweep.over} {changed}."
