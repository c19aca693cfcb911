"""Turn the profiler's trace of a script's real step into a timeline."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..runs.run import BATCH, OPTIMIZER, Kernel, Phase
from .traces.events import DeviceEvent, HostEvent, Trace

NOT_REPLAYED = "(not replayed)"
STEP_MARKER = "Lanework step"  # What was launched before it is left out.

# Ranges that PyTorch, and Lanework's replays, add to a trace. The replays' are followed by the module's name.
_REPLAY_RANGES: dict[str, Phase] = {"Lanework forward: ": "forward", "Lanework backward: ": "backward"}
_OTHER_RANGES: dict[str, tuple[str, Phase]] = {
    "autograd::engine::evaluate_function": (NOT_REPLAYED, "backward"),
    "enumerate(DataLoader)": (BATCH, "input"),
    "Optimizer.": (OPTIMIZER, "update"),
}


@dataclass(frozen=True)
class _Range:
    start_us: float
    end_us: float
    layer: str
    phase: Phase


def step_timeline(trace: Trace, *, on_gpu: bool) -> tuple[Kernel, ...]:
    """Return the GPU's kernels, or a CPU's operators. Lanes are numbered in the order of their first use."""
    begin_us = next((item.start_us for item in trace.activities if item.name == STEP_MARKER), -math.inf)
    activities = [item for item in trace.activities if item.start_us >= begin_us]
    events = [event for event in trace.events if (event.launch or event).start_us >= begin_us]
    ranges = _without_closures(list(_ranges(activities)))
    starts_us = [item.start_us for item in ranges]

    def labels(launch_us: float | None) -> dict[str, Any]:
        begun = ranges[: bisect_right(starts_us, launch_us)] if launch_us is not None else []
        innermost = next((item for item in reversed(begun) if item.end_us >= (launch_us or 0.0)), None)
        layer, phase = (innermost.layer, innermost.phase) if innermost else (NOT_REPLAYED, "forward")
        return {"layer": layer, "phase": phase}

    if on_gpu:
        return tuple(
            event.as_kernel(events[0].start_us, lane=lane, **labels(event.launch.start_us if event.launch else None))
            for event, lane in zip(events, _lanes_of(events), strict=True)
        )
    threads: dict[str, int] = {}
    operators = list(_outermost_operators(activities))
    return tuple(
        Kernel(
            name=operator.name.removeprefix("aten::"),
            start_us=round(operator.start_us - operators[0].start_us, 3),
            duration_us=round(operator.end_us - operator.start_us, 3),
            lane=threads.setdefault(operator.thread, len(threads)),
            **labels(operator.start_us),
        )
        for operator in operators
    )


def _lanes_of(events: Sequence[DeviceEvent]) -> list[int]:
    """Number each graph's streams from 0, as CUDA gives every graph others. The script's further streams come last."""
    streams_by_graph: dict[int | None, dict[str, int]] = defaultdict(dict)
    for event in events:
        streams = streams_by_graph[event.correlation if event.in_graph else None]
        streams.setdefault(event.stream, len(streams))
    own_streams = streams_by_graph.pop(None, {})
    graph_lanes = max(map(len, streams_by_graph.values()), default=1)
    own_lanes = {stream: graph_lanes + lane - 1 if lane else 0 for stream, lane in own_streams.items()}
    return [(streams_by_graph[item.correlation] if item.in_graph else own_lanes)[item.stream] for item in events]


def _ranges(activities: Sequence[HostEvent]) -> Iterator[_Range]:
    for activity in activities:
        for prefix, phase in _REPLAY_RANGES.items():
            if activity.name.startswith(prefix):
                yield _Range(activity.start_us, activity.end_us, activity.name.removeprefix(prefix), phase)
        for prefix, (layer, phase) in _OTHER_RANGES.items():
            if activity.name.startswith(prefix):
                yield _Range(activity.start_us, activity.end_us, layer, phase)


def _without_closures(ranges: list[_Range]) -> list[_Range]:
    """Start each update after any backward pass inside it. Lightning runs its whole step in the optimizer's closure."""
    backward_ends_us = [item.end_us for item in ranges if item.phase == "backward"]

    def trimmed(update: _Range) -> _Range:
        inside = (end_us for end_us in backward_ends_us if update.start_us < end_us < update.end_us)
        return replace(update, start_us=max(inside, default=update.start_us))

    return sorted(
        (trimmed(item) if item.phase == "update" else item for item in ranges), key=lambda item: item.start_us
    )


def _outermost_operators(activities: Sequence[HostEvent]) -> Iterator[HostEvent]:
    busy_until_us: dict[str, float] = {}
    for activity in activities:
        if activity.name.startswith("aten::") and activity.start_us >= busy_until_us.get(activity.thread, -math.inf):
            busy_until_us[activity.thread] = activity.end_us
            yield activity
