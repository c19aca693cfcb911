"""Two runs side by side, for the Runs page and `lanework compare` alike."""

from lanework.engine.analysis.speedup import marks
from lanework.engine.analysis.two_runs import Change, changes
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import EAGER

from . import wording
from .charts.timeline import measured_panel, timeline_payload
from .render import render
from .tables import Table
from .wording import DASH, number, times

NOISE = (
    "The change is in the time for a sample, so above 0 is slower. Its interval comes from each run's own rounds; "
    "it does not cover a machine whose speed drifted between the runs."
)
_MARKS = {
    "disturbed": "disturbed: other programs took cores during its timing",
    "cancelled": "cancelled: it was stopped before its end",
    "incomplete": "incomplete: it has not ended",
    "failed": "marked as failed",
}


def two_runs_html(first: Run, second: Run, key: str) -> str:
    panels = [
        measured_panel(run, result, f"{_title(name, run)}: {result.schedule}")
        for name, run in {"A": first, "B": second}.items()
        for result in run.results
        if result.timeline and result.schedule != EAGER
    ]
    return render(
        "two_runs",
        subject=f"A {wording.subject(first)}; B {wording.subject(second)}",
        warnings=warnings(first, second),
        setting=setting(first, second),
        table=side_by_side(first, second),
        noise=NOISE,
        timeline=timeline_payload(panels, key) if panels else None,
    )


def warnings(first: Run, second: Run) -> list[str]:
    found = []
    for name, run in {"A": first, "B": second}.items():
        cause = f" {run.error}" if run.error and run.status == "failed" else ""
        found += [f"{name} is {_MARKS[mark]}.{cause * (mark == 'failed')}" for mark in marks(run)]
    if _machine(first) != _machine(second):
        found.append(
            f"The hardware differs: A ran on {_machine(first)}, and B on {_machine(second)}. "
            "Their step times say more about the machines than about the settings."
        )
    if (first.workload.parameters, first.workload.input_shapes) != (
        second.workload.parameters,
        second.workload.input_shapes,
    ):
        found.append(f"The networks differ: A is {_network(first)}, and B is {_network(second)}.")
    if lost := [result.schedule for result in first.results if not second.result(result.schedule)]:
        found.append(f"B did not run {', '.join(lost)}.")
    return found


def setting(first: Run, second: Run) -> str:
    where = f"Both ran on {_machine(first)}. " if _machine(first) == _machine(second) else ""
    found = "; ".join(differences(first, second))
    return where + (f"A and B differ in: {found}." if found else "A and B have the same settings.")


def side_by_side(first: Run, second: Run) -> Table:
    changed, sound = {change.schedule: change for change in changes(first, second)}, not (marks(first) or marks(second))
    on_gpu = "cuda" in (first.device.type, second.device.type)
    rows = []
    for schedule in dict.fromkeys(result.schedule for run in (first, second) for result in run.results):
        both = first.result(schedule), second.result(schedule)
        rows.append(
            [
                schedule,
                *(number(result.step_ms if result else None) for result in both),
                *_change_cells(changed.get(schedule), sound),
                " / ".join(times(result.speedup if result else None) for result in both),
                *[" / ".join(number(result.peak_memory_mib if result else None) for result in both)] * on_gpu,
            ]
        )
    steps = f"{_title('A', first)} step (ms)", f"{_title('B', second)} step (ms)"
    change = "Change" if first.settings.batch == second.settings.batch else "Change per sample"
    headers = ["Schedule", *steps, change, "95% interval", "B is", "Speedup, A\xa0/\xa0B"]
    return Table([*headers, *["Memory (MiB), A\xa0/\xa0B"] * on_gpu], rows)


def signed(ratio: float) -> str:
    return f"{round(ratio - 1, 3) + 0:+.1%}"


def differences(first: Run, second: Run) -> list[str]:
    ours, theirs = (
        run.settings.model_dump(exclude={"schedules", "plain_graph", "compiled_peers", "over", "values"}) | run.versions
        for run in (first, second)
    )
    return [
        f"{name.replace('_', ' ')} {'default' if value is None else value} "
        f"and {'default' if theirs[name] is None else theirs[name]}"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]


def _change_cells(change: Change | None, sound: bool) -> list[str]:
    if change is None or change.interval is None:
        return [signed(change.ratio) if change else DASH, DASH, "not judged" if change else DASH]
    word = "slower" if change.slower_by_more_than(0) else "faster" if change.clearly_faster else "within noise"
    return [signed(change.ratio), " to ".join(map(signed, change.interval)), word if sound else "not judged"]


def _title(name: str, run: Run) -> str:
    return f"{name} ({', '.join(marks(run))})" if marks(run) else name


def _machine(run: Run) -> str:
    return wording.hardware(run) + (f", on {wording.count(run.ranks, 'rank')}" if run.ranks else "")


def _network(run: Run) -> str:
    inputs = " and ".join(map(wording.shape, run.workload.input_shapes))
    return f"{wording.name(run)} ({run.workload.parameters:,} parameters, input {inputs})"
