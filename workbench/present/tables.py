"""A run's tables as text, for HTML and Markdown alike."""

from collections import defaultdict
from itertools import compress
from typing import NamedTuple

from lanework.engine.analysis import speedup
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import OWN_KERNELS

from .wording import DASH, NOT_AVAILABLE, check_word, hardware, interval, number, percent, shape, times

_NVML_COLUMNS = {
    "utilization_percent": ("Utilization", "%"),
    "sm_activity_percent": ("SM activity", "%"),
    "sm_occupancy_percent": ("Occupancy", "%"),
    "power_w": ("Power", "W"),
    "energy_j_per_step": ("Energy a step", "J"),
    "memory_mib": ("Memory in use", "MiB"),
}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def factors(run: Run) -> Table:
    rows = []
    for result in run.results:
        parts = speedup.factors(run, result)
        cells = [number(result.step_ms), times(parts.launch), times(parts.rewrites), times(parts.overlap)]
        rows.append(
            [speedup.title_of(result), *cells, times(result.speedup), interval(result), percent(result.overlap_share)]
        )
    for peer in run.peers:
        cells = [number(peer.step_ms), DASH, DASH, DASH, times(peer.speedup), interval(peer), DASH]
        rows.append([f"{peer.name} (for comparison)", *cells])
    other_kernels = any(result.fused or OWN_KERNELS in result.spec_run for result in run.results)
    rewrites = "Rewrites and kernels" if other_kernels else "Rewrites"
    headers = ["Schedule", "Step (ms)", "Launch overhead", rewrites, "Overlap", "Over serial", "95% interval"]
    return Table([*headers, "Time overlapped"], rows)


def nvml(run: Run) -> Table:
    def cell(value: float | None) -> str:
        return NOT_AVAILABLE if value is None else number(value)

    return Table(
        ["Schedule", *(f"{title} ({unit})" for title, unit in _NVML_COLUMNS.values())],
        [[result.schedule, *(cell(getattr(result.nvml, name)) for name in _NVML_COLUMNS)] for result in run.results],
    )


def nvml_gaps(run: Run) -> list[str]:
    """A line for each reason why some metrics are missing."""
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for result in run.results:
        for name, (title, _) in _NVML_COLUMNS.items():
            if getattr(result.nvml, name) is None:
                missing[result.nvml.unavailable.get(name, "it was not read")][title] = None
    return [f"{', '.join(titles)}: {NOT_AVAILABLE} ({reason})." for reason, titles in missing.items()]


def training(run: Run) -> Table:
    table = Table(
        ["Schedule", "Steps", "Last loss", "Held-out loss", "Held-out accuracy", "Loading (ms)", "Check"],
        [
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
        ],
    )
    filled = [set(column) != {DASH} for column in zip(*table.rows, strict=True)] or [True] * len(table.headers)
    return Table(list(compress(table.headers, filled)), [list(compress(row, filled)) for row in table.rows])


def environment(run: Run) -> list[tuple[str, str]]:
    device, workload = run.device, run.workload
    card = f", {device.sm_count} SMs, {number(device.memory_mib, 'MiB')}" if device.sm_count else ""
    card += ", compute capability {}.{}".format(*device.compute_capability) if device.compute_capability else ""
    inputs = ", ".join(map(shape, workload.input_shapes))
    return [
        ("Network", f"{run.network}, {workload.parameters:,} parameters, input {inputs}"),
        ("Data", f"{workload.data}: {workload.reading or f'{workload.held_out_samples:,} samples held out'}"),
        ("Hardware", hardware(run) + card),
        ("Versions", ", ".join(f"{name} {version}" for name, version in run.versions.items())),
        ("Date", f"{run.created:%Y-%m-%d %H:%M %Z}"),
    ]


def model_terms(run: Run) -> Table:
    modelled = [sweep for sweep in run.sweeps if sweep.terms_us]
    names = list(modelled[0].terms_us) if modelled else []
    rows = [[sweep.over, *(number(sweep.terms_us.get(name)) for name in names)] for sweep in modelled]
    return Table(["Measured terms (µs), for", *(name.capitalize() for name in names)], rows)
