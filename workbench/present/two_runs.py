"""Compares two runs, called A and B, for the Runs page and `lanework compare`."""

from typing import Any

from lanework.engine.analysis.speedup import reasons_to_distrust
from lanework.engine.analysis.two_runs import Change, changes
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import EAGER

from . import wording
from .charts.timeline import measured_panel, timeline_payload
from .render import render
from .tables import Table
from .wording import DASH, number, times

NOISE = (
    "The change is in time per sample, so a positive change means that B is slower. Its interval comes from each "
    "run's own timing rounds, and does not allow for the machine's speed drifting between the runs."
)
_MARK_EXPLANATIONS = {
    "disturbed": "disturbed: other programs were using the CPU while it was timed",
    "cancelled": "cancelled: it was stopped before it finished",
    "incomplete": "incomplete: it has not finished",
    "failed": "marked as failed",
}
# These choose what a run measures, and do not affect any one schedule's time.
_IGNORED_SETTINGS = {"schedules", "plain_graph", "compiled_peers", "over", "values"}


def two_runs_html(first: Run, second: Run, key: str) -> str:
    """Return the HTML that compares two runs. The timeline keeps its zoom and selection in the URL under `key`."""
    panels = [
        measured_panel(run, result, f"{_title(letter, run)}: {result.schedule}")
        for letter, run in (("A", first), ("B", second))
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
    """Return the reasons why comparing these runs may mislead."""
    messages = []
    for letter, run in (("A", first), ("B", second)):
        for mark in reasons_to_distrust(run):
            message = f"{letter} is {_MARK_EXPLANATIONS[mark]}."
            if mark == "failed" and run.error:
                message += f" {run.error}"
            messages.append(message)
    if _machine(first) != _machine(second):
        messages.append(
            f"The hardware differs: A ran on {_machine(first)}, and B on {_machine(second)}. "
            "Their step times say more about the machines than about the settings."
        )
    same_size = first.workload.parameters == second.workload.parameters
    same_inputs = first.workload.input_shapes == second.workload.input_shapes
    if not (same_size and same_inputs):
        messages.append(f"The networks differ: A is {_network(first)}, and B is {_network(second)}.")
    missing = [result.schedule for result in first.results if not second.result(result.schedule)]
    if missing:
        messages.append(f"B did not run {', '.join(missing)}.")
    return messages


def setting(first: Run, second: Run) -> str:
    """Say which settings and library versions differ, and name the machine if the runs shared one."""
    machine = f"Both ran on {_machine(first)}. " if _machine(first) == _machine(second) else ""
    differences = _differences(first, second)
    if not differences:
        return f"{machine}A and B have the same settings."
    return f"{machine}A and B differ in: {'; '.join(differences)}."


def side_by_side(first: Run, second: Run) -> Table:
    """Return a row for each schedule in either run, with its two step times and the change between them."""
    change_by_schedule = {change.schedule: change for change in changes(first, second)}
    reliable = not (reasons_to_distrust(first) or reasons_to_distrust(second))
    show_memory = "cuda" in (first.device.type, second.device.type)

    headers = [
        "Schedule",
        f"{_title('A', first)} step (ms)",
        f"{_title('B', second)} step (ms)",
        "Change" if first.settings.batch == second.settings.batch else "Change per sample",
        "95% interval",
        "B is",
        "Speedup, A\xa0/\xa0B",
    ]
    if show_memory:
        headers.append("Memory (MiB), A\xa0/\xa0B")

    rows = []
    for schedule in dict.fromkeys(result.schedule for result in (*first.results, *second.results)):
        results = [first.result(schedule), second.result(schedule)]
        row = [schedule]
        row += [number(result.step_ms) if result else DASH for result in results]
        row += _change_cells(change_by_schedule.get(schedule), reliable)
        row.append(" / ".join(times(result.speedup) if result else DASH for result in results))
        if show_memory:
            row.append(" / ".join(number(result.peak_memory_mib) if result else DASH for result in results))
        rows.append(row)
    return Table(headers, rows)


def signed(ratio: float) -> str:
    """Format a ratio as a change: 1.05 becomes `+5.0%`."""
    change = round(ratio - 1, 3) + 0  # Adding 0 turns -0.0 into 0.0.
    return f"{change:+.1%}"


def _differences(first: Run, second: Run) -> list[str]:
    """Return a phrase such as `batch 32 and 64` for each setting or version that both runs have and that differs."""
    in_second = _settings_and_versions(second)
    return [
        f"{name.replace('_', ' ')} {value} and {in_second[name]}"
        for name, value in _settings_and_versions(first).items()
        if name in in_second and in_second[name] != value
    ]


def _settings_and_versions(run: Run) -> dict[str, Any]:
    settings = run.settings.model_dump(exclude=_IGNORED_SETTINGS)
    return {name: "default" if value is None else value for name, value in settings.items()} | run.versions


def _change_cells(change: Change | None, reliable: bool) -> list[str]:
    """Return the cells for the change, its interval, and the verdict on B."""
    if change is None:
        return [DASH, DASH, DASH]
    if change.interval is None:
        return [signed(change.ratio), DASH, "not judged"]
    if not reliable:
        verdict = "not judged"
    elif change.slower_by_more_than(0):
        verdict = "slower"
    elif change.clearly_faster:
        verdict = "faster"
    else:
        verdict = "within noise"
    return [signed(change.ratio), " to ".join(map(signed, change.interval)), verdict]


def _title(letter: str, run: Run) -> str:
    return f"{letter} ({', '.join(reasons_to_distrust(run))})" if reasons_to_distrust(run) else letter


def _machine(run: Run) -> str:
    if run.ranks:
        return f"{wording.hardware(run)}, on {wording.count(run.ranks, 'rank')}"
    return wording.hardware(run)


def _network(run: Run) -> str:
    inputs = " and ".join(map(wording.shape, run.workload.input_shapes))
    return f"{wording.name(run)} ({run.workload.parameters:,} parameters, input {inputs})"
