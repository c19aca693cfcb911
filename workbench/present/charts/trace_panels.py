"""Anyone's profiler trace as timelines: a panel a GPU, and a row a stream."""

from collections import defaultdict
from collections.abc import Sequence

from lanework.engine.analysis.traces.events import DeviceEvent
from lanework.engine.analysis.traces.reader import Trace
from lanework.engine.analysis.traces.summary import by_gpu

from .timeline import Panel

MOST_EVENTS = 60_000
_MOST_STREAMS = 24
_MOST_ROWS_A_STREAM = 16


def trace_panels(trace: Trace) -> list[Panel]:
    shown = trace.events[:MOST_EVENTS]
    panels = []
    for gpu, events in by_gpu(shown).items():
        rows = _rows(events)
        panels.append(
            Panel(
                title=f"GPU {gpu}",
                detail=" · ".join(
                    filter(None, [trace.gpu_names.get(gpu), f"{len(events):,} kernels, copies and fills"])
                ),
                kernels=[
                    event.as_kernel(shown[0].start_us, lane=at) for at, (_, row) in enumerate(rows) for event in row
                ],
                lanes=[name for name, _ in rows],
            )
        )
    return panels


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
