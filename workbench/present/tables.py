"""Builds a run's tables as plain strings, which the HTML and Markdown reports both use."""

from collections import defaultdict
from itertools import compress
from typing import NamedTuple

from lanework.engine.analysis import speedup
from lanework.engine.analysis.script_training import eager_reasons_text, merged_siblings
from lanework.engine.runs.run import Run, TrainingFacts
from lanework.engine.spec.schedules import OWN_KERNELS

from .wording import DASH, NOT_AVAILABLE, check_word, hardware, interval, number, percent, shape, swept_name, times

# Each field of `Nvml`, with its title and unit.
_NVML_COLUMNS = {
    "utilization_percent": ("Utilization", "%"),
    "sm_activity_percent": ("SM activity", "%"),
    "sm_occupancy_percent": ("Occupancy", "%"),
    "power_w": ("Power", "W"),
    "energy_j_per_step": ("Energy per step", "J"),
    "memory_mib": ("Memory in use", "MiB"),
}


class Table(NamedTuple):
    """A table whose cells are already formatted."""

    headers: list[str]
    rows: list[list[str]]


def factors(run: Run) -> Table:
    """Return each schedule's speedup, split into launch overhead, rewrites and overlap, followed by the baselines."""
    rows = []
    for result in run.results:
        split = speedup.factors(run, result)
        rows.append(
            [
                speedup.title_of(result),
                number(result.step_ms),
                times(split.launch),
                times(split.rewrites),
                times(split.overlap),
                times(result.speedup),
                interval(result),
                percent(result.overlap_share),
            ]
        )
    for baseline in run.peers:
        title = f"{baseline.name} (for comparison)"
        rows.append(
            [title, number(baseline.step_ms), DASH, DASH, DASH, times(baseline.speedup), interval(baseline), DASH]
        )
    replaces_kernels = any(result.fused or OWN_KERNELS in result.effective_spec for result in run.results)
    headers = [
        "Schedule",
        "Predicted step (ms)" if run.predicted else "Step (ms)",
        "Launch overhead",
        "Rewrites and kernels" if replaces_kernels else "Rewrites",
        "Overlap",
        "Over serial",
        "95% interval",
        "Time overlapped",
    ]
    table = Table(headers, rows)
    return _without_empty_columns(table) if run.predicted else table


def nvml(run: Run) -> Table:
    """Return each schedule's mean NVML readings."""
    rows = []
    for result in run.results:
        readings = [getattr(result.nvml, field) for field in _NVML_COLUMNS]
        rows.append([result.schedule, *(NOT_AVAILABLE if value is None else number(value) for value in readings)])
    return Table(["Schedule", *(f"{title} ({unit})" for title, unit in _NVML_COLUMNS.values())], rows)


def nvml_gaps(run: Run) -> list[str]:
    """Return a line for each reason why some NVML metrics are missing."""
    if run.predicted:
        return []
    titles_by_reason: dict[str, list[str]] = defaultdict(list)
    for result in run.results:
        for field, (title, _) in _NVML_COLUMNS.items():
            if getattr(result.nvml, field) is None:
                titles = titles_by_reason[result.nvml.unavailable.get(field, "it was not read")]
                if title not in titles:
                    titles.append(title)
    return [f"{', '.join(titles)}: {NOT_AVAILABLE} ({reason})." for reason, titles in titles_by_reason.items()]


def training(run: Run) -> Table:
    """Return how well each schedule trained, and the outcome of its numerical check."""
    headers = ["Schedule", "Steps", "Last loss", "Held-out loss", "Held-out accuracy", "Loading (ms)", "Check"]
    rows = [
        [
            result.schedule,
            f"{len(result.losses):,}",
            number(result.losses[-1] if result.losses else None),
            number(result.held_out_loss),
            percent(result.accuracy, 1),
            number(result.load_ms),
            check_word(result.check),
        ]
        for result in run.results
    ]
    return _without_empty_columns(Table(headers, rows))


def _without_empty_columns(table: Table) -> Table:
    if not table.rows:
        return table
    keep = [set(column) != {DASH} for column in zip(*table.rows, strict=True)]
    return Table(list(compress(table.headers, keep)), [list(compress(row, keep)) for row in table.rows])


def replayed_parts(facts: TrainingFacts) -> Table:
    """Return how often `train` replayed each module and optimizer, and why not more often."""
    rows = [
        [part.name, part.schedule or DASH, eager_reasons_text(part) or DASH, f"{part.replays:,} of {part.calls:,}"]
        for part in (*merged_siblings(facts.modules), *facts.optimizers)
    ]
    return Table(["Module or optimizer", "Schedule", "The other calls", "Replayed"], rows)


def environment(run: Run) -> list[tuple[str, str]]:
    """Return labelled lines on the run's network, data, hardware, software and date."""
    device = run.device
    machine = hardware(run)
    if device.sm_count:
        machine += f", {device.sm_count} SMs, {number(device.memory_mib, 'MiB')}"
    if device.compute_capability:
        major, minor = device.compute_capability
        machine += f", compute capability {major}.{minor}"

    workload = run.workload
    inputs = ", ".join(map(shape, workload.input_shapes))
    data_details = workload.reading or f"{workload.held_out_samples:,} samples held out"
    lines = [("Network", f"{run.network}, {workload.parameters:,} parameters{f', input {inputs}' if inputs else ''}")]
    if not run.predicted:
        lines.append(("Data", workload.data if run.wrapped else f"{workload.data}: {data_details}"))
    return [
        *lines,
        ("Predicted for" if run.predicted else "Hardware", machine),
        ("Versions", ", ".join(f"{name} {version}" for name, version in run.versions.items())),
        ("Date", f"{run.created:%Y-%m-%d %H:%M %Z}"),
    ]


def model_terms(run: Run) -> Table:
    """Return the measured costs that went into each sweep's formula."""
    predicted = [sweep for sweep in run.sweeps if sweep.terms_us]
    terms = list(predicted[0].terms_us) if predicted else []
    rows = [[swept_name(run, sweep), *(number(sweep.terms_us.get(term)) for term in terms)] for sweep in predicted]
    return Table(["Sweep (terms in µs)", *(term.capitalize() for term in terms)], rows)
