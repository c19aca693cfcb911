"""Anyone's profiler trace as charts: timelines, with a panel a GPU and a row a stream, and each GPU's time."""

from collections import defaultdict
from collections.abc import Sequence

import plotly.graph_objects as go

from lanework.engine.analysis.traces.events import DeviceEvent, Trace
from lanework.engine.analysis.traces.summary import TraceSummary, by_gpu

from .style import BLUE, GREY, figure, label
from .timeline import Panel

MOST_EVENTS = 60_000
# The second and third are the timeline's colours for those kinds of kernel.
PART_COLOURS = {"Compute": BLUE, "Communication": "#44AA99", "Copies": "#C9BC2B", "Idle": GREY}
_MOST_STREAMS = 24
_MOST_ROWS_A_STREAM = 16


def trace_panels(trace: Trace) -> list[Panel]:
    shown = trace.events[:MOST_EVENTS]
    panels = []
    for gpu, events in by_gpu(shown).items():
        rows, card = _rows(events), trace.cards.get(gpu)
        panels.append(
            Panel(
                title=f"GPU {gpu}",
                detail=" · ".join(
                    filter(None, [card.name if card else None, f"{len(events):,} kernels, copies and fills"])
                ),
                kernels=[
                    event.as_kernel(shown[0].start_us, lane=at, layer=_origin(trace, event))
                    for at, (_, row) in enumerate(rows)
                    for event in row
                ],
                lanes=[name for name, _ in rows],
            )
        )
    return panels


def breakdown_figure(summary: TraceSummary) -> go.Figure:
    names = [label(f"GPU {gpu.gpu} ") for gpu in summary.gpus]
    times = [gpu.breakdown for gpu in summary.gpus]
    columns = zip(*((t.compute_us, t.communication_us, t.copies_us, t.idle_us) for t in times), strict=True)
    bars = [
        go.Bar(
            name=title,
            y=names,
            x=[time_us / 1e3 for time_us in column],
            orientation="h",
            marker_color=colour,
            hovertemplate=f"%{{y}}: {title.lower()} %{{x:.3~f}} ms<extra></extra>",
        )
        for (title, colour), column in zip(PART_COLOURS.items(), columns, strict=True)
    ]
    layout = {"barmode": "stack", "showlegend": False, "yaxis": {"autorange": "reversed"}}
    return figure(bars, "time (ms)", "", 85 + 24 * len(names), **layout)


def _origin(trace: Trace, event: DeviceEvent) -> str | None:
    if trace.is_own(event):
        return event.operator
    return " · ".join(filter(None, [event.operator, f"from step {event.step}" if event.step else "from no step"]))


def _rows(events: Sequence[DeviceEvent]) -> list[tuple[str, list[DeviceEvent]]]:
    """Events that overlap on one stream go on further rows, so that none hides another."""
    busy_us: dict[str, float] = defaultdict(float)
    for event in events:
        busy_us[event.stream] += event.duration_us
    named = set(sorted(busy_us, key=lambda stream: -busy_us[stream])[:_MOST_STREAMS])  # A CUDA graph may use hundreds.
    groups: dict[str, list[list[DeviceEvent]]] = defaultdict(list)
    for event in events:
        rows = groups[f"stream {event.stream}" if event.stream in named else "other streams"]
        row = next((row for row in rows if row[-1].end_us <= event.start_us + 1e-3), None)
        if row is None and len(rows) < _MOST_ROWS_A_STREAM:
            rows.append(row := [])
        (rows[-1] if row is None else row).append(event)
    order = sorted(groups, key=lambda name: (name == "other streams", len(name), name))
    return [(name if at == 0 else "↳", row) for name in order for at, row in enumerate(groups[name])]
