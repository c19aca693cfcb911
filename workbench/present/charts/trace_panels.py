"""The charts of a profiler trace: a timeline with a panel per GPU and a row per stream, and each GPU's breakdown."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import plotly.graph_objects as go

from lanework.engine.analysis.traces.events import DeviceEvent, Trace
from lanework.engine.analysis.traces.summary import TraceSummary

from .style import BLUE, GREY, figure, label
from .timeline import Panel

MAX_EVENTS_DRAWN = 60_000
# Communication and copies have the colours that the timeline gives to those kinds of kernel.
PART_COLOURS = {"Compute": BLUE, "Communication": "#44AA99", "Copies": "#C9BC2B", "Idle": GREY}
_MAX_STREAMS = 24  # A CUDA graph may use hundreds.
_MAX_ROWS_PER_STREAM = 16
_OTHER_STREAMS = "other streams"


def trace_panels(trace: Trace) -> list[Panel]:
    """Return a timeline panel for each GPU that ran anything, timed from the start of the trace's window."""
    drawn = replace(trace, events=trace.events[:MAX_EVENTS_DRAWN])
    panels = []
    for gpu, events in drawn.events_by_gpu().items():
        if not events:
            continue
        rows = _rows(events)
        detail = f"{len(events):,} kernels, copies and memsets"
        if gpu_name := trace.gpus[gpu].name:
            detail = f"{gpu_name} · {detail}"
        kernels = [
            event.as_kernel(trace.window.start_us, lane=index, layer=_launched_by(trace, event))
            for index, (_, row) in enumerate(rows)
            for event in row
        ]
        panels.append(Panel(title=f"GPU {gpu}", detail=detail, kernels=kernels, lanes=[name for name, _ in rows]))
    return panels


def breakdown_figure(summary: TraceSummary) -> go.Figure:
    """Plot a stacked bar of compute, communication, copies and idle time for each GPU."""
    names = [label(f"GPU {gpu.gpu} ") for gpu in summary.gpus]
    breakdowns = [gpu.breakdown for gpu in summary.gpus]
    times_us = {
        "Compute": [breakdown.compute_us for breakdown in breakdowns],
        "Communication": [breakdown.communication_us for breakdown in breakdowns],
        "Copies": [breakdown.copies_us for breakdown in breakdowns],
        "Idle": [breakdown.idle_us for breakdown in breakdowns],
    }
    bars = [
        go.Bar(
            name=title,
            y=names,
            x=[time_us / 1e3 for time_us in times_us[title]],
            orientation="h",
            marker_color=colour,
            hovertemplate=f"%{{y}}: {title.lower()} %{{x:.3~f}} ms<extra></extra>",
        )
        for title, colour in PART_COLOURS.items()
    ]
    layout = {"barmode": "stack", "showlegend": False, "yaxis": {"autorange": "reversed"}}
    return figure(bars, "time (ms)", "", 85 + 24 * len(names), **layout)


def _launched_by(trace: Trace, event: DeviceEvent) -> str | None:
    """Return the event's operator, followed by its step if that is not the step being shown."""
    if not trace.launched_by_other_step(event):
        return event.operator
    step = f"from step {event.step}" if event.step else "from no step"
    return f"{event.operator} · {step}" if event.operator else step


def _rows(events: Sequence[DeviceEvent]) -> list[tuple[str, list[DeviceEvent]]]:
    """Return one GPU's labelled rows. Events that overlap on one stream go on extra rows, so that none is hidden."""
    busy_us: dict[str, float] = defaultdict(float)
    for event in events:
        busy_us[event.stream] += event.duration_us
    busiest = set(sorted(busy_us, key=lambda stream: -busy_us[stream])[:_MAX_STREAMS])

    rows_by_stream: dict[str, list[list[DeviceEvent]]] = defaultdict(list)
    for event in events:
        rows = rows_by_stream[f"stream {event.stream}" if event.stream in busiest else _OTHER_STREAMS]
        free_row = next((row for row in rows if row[-1].end_us <= event.start_us + 1e-3), None)
        if free_row is not None:
            free_row.append(event)
        elif len(rows) < _MAX_ROWS_PER_STREAM:
            rows.append([event])
        else:
            rows[-1].append(event)
    names = sorted(rows_by_stream, key=lambda name: (name == _OTHER_STREAMS, len(name), name))
    return [(name if index == 0 else "↳", row) for name in names for index, row in enumerate(rows_by_stream[name])]
