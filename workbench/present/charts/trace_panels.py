"""The charts of a profiler trace: a timeline of the host's threads and the GPUs' streams, and each GPU's breakdown."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import plotly.graph_objects as go

from lanework.engine.analysis.traces.events import DeviceEvent, Trace
from lanework.engine.analysis.traces.gaps import stream_waits
from lanework.engine.analysis.traces.summary import TraceSummary

from .host_panel import host_panel
from .style import BLUE, GREY, figure, label
from .timeline import Panel, Payload, timeline_payload

MAX_EVENTS_DRAWN = 60_000
# Communication and copies have the colours that the timeline gives to those kinds of kernel.
PART_COLOURS = {"Compute": BLUE, "Communication": "#8E5BD9", "Copies": "#8FCB3F", "Idle": GREY}
_MAX_STREAMS = 24  # A CUDA graph may use hundreds.
_MAX_ROWS_PER_STREAM = 16
_OTHER_STREAMS = "other streams"


def trace_timeline(trace: Trace, key: str) -> Payload | None:
    """Return the JSON for a timeline of the host and of each GPU that ran anything, or None if none did.

    Times count from the start of the trace's window.
    """
    drawn = replace(trace, events=trace.events[:MAX_EVENTS_DRAWN])
    if not drawn.events:
        return None
    end_us = drawn_until_us(trace)
    host = host_panel(trace, drawn.events, trace.window.start_us + end_us)
    panels, columns = [], []
    if host:
        panels.append(host.panel)
        columns.append({"isHost": True, "windowEndUs": end_us, "tracks": host.tracks})
    launch_positions = host.positions if host else {}
    for gpu, events in drawn.events_by_gpu().items():
        if not events:
            continue
        rows = _StreamRows.of(events)
        waits = list(stream_waits(trace, events))
        panels.append(_gpu_panel(trace, gpu, events, rows))
        columns.append(
            {
                "isHost": False,
                "windowEndUs": end_us,
                "tracks": rows.tracks,
                "cause": [wait.cause for wait in waits],
                "awaited": [wait.awaited for wait in waits],
                "launchedBy": [launch_positions.get(event.launch) if event.launch else None for event in events],
            }
        )
    payload = timeline_payload(panels, key, colour="kind")
    payload["layerTitle"] = "Operator"
    payload["panels"] = [panel | {"trace": own} for panel, own in zip(payload["panels"], columns, strict=True)]
    return payload


def drawn_until_us(trace: Trace) -> float:
    """Return where the timeline ends, from the start of the window. It ends early if there are too many events."""
    if len(trace.events) <= MAX_EVENTS_DRAWN:
        return trace.window.duration_us
    return round(trace.events[MAX_EVENTS_DRAWN].start_us - trace.window.start_us, 3)


def _gpu_panel(trace: Trace, gpu: str, events: Sequence[DeviceEvent], rows: "_StreamRows") -> Panel:
    detail = f"{len(events):,} kernels, copies and memsets"
    if gpu_name := trace.gpus[gpu].name:
        detail = f"{gpu_name} · {detail}"
    kernels = [
        event.as_kernel(trace.window.start_us, lane=row, layer=_launched_by(trace, event))
        for event, row in zip(events, rows.of_events, strict=True)
    ]
    return Panel(title=f"GPU {gpu}", detail=detail, kernels=kernels, lanes=rows.labels)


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


@dataclass(frozen=True)
class _StreamRows:
    """One GPU's rows. Events that overlap on one stream go on extra rows, so that none is hidden."""

    labels: list[str]
    tracks: list[int]  # For each row, the first row of its stream.
    of_events: list[int]  # For each event, its row.

    @staticmethod
    def of(events: Sequence[DeviceEvent]) -> "_StreamRows":
        busy_us: dict[str, float] = defaultdict(float)
        for event in events:
            busy_us[event.stream] += event.duration_us
        busiest = set(sorted(busy_us, key=lambda stream: -busy_us[stream])[:_MAX_STREAMS])

        row_ends_us: dict[str, list[float]] = defaultdict(list)
        places = []
        for event in events:
            name = f"stream {event.stream}" if event.stream in busiest else _OTHER_STREAMS
            ends_us = row_ends_us[name]
            free_rows = (row for row, end_us in enumerate(ends_us) if end_us <= event.start_us + 1e-3)
            row = next(free_rows, min(len(ends_us), _MAX_ROWS_PER_STREAM - 1))
            if row == len(ends_us):
                ends_us.append(event.end_us)
            else:
                ends_us[row] = event.end_us
            places.append((name, row))

        labels: list[str] = []
        tracks: list[int] = []
        first_rows = {}
        for name in sorted(row_ends_us, key=lambda name: (name == _OTHER_STREAMS, len(name), name)):
            first_rows[name] = len(labels)
            labels += [name, *["↳"] * (len(row_ends_us[name]) - 1)]
            tracks += [first_rows[name]] * len(row_ends_us[name])
        return _StreamRows(labels, tracks, [first_rows[name] + row for name, row in places])
