"""Add up the work of each stream in a trace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import fsum

from .coverage import Coverage
from .events import DeviceEvent, Trace


@dataclass(frozen=True)
class StreamTotals:
    gpu: str
    stream: str
    kernels: int  # Those that started in the window.
    copies: int  # Memsets too.
    busy_us: float
    overlapped_us: float  # The part of `busy_us` in which another of the GPU's streams was busy too.
    longest_gap_us: float  # Between two of its own events.
    costliest: str  # The name of the kernel or copy with the largest total time.


def stream_totals(trace: Trace) -> tuple[StreamTotals, ...]:
    """Return the streams of each GPU in turn, busiest first."""
    return tuple(
        totals
        for events in trace.events_by_gpu().values()
        for totals in sorted(_streams_of_gpu(events), key=lambda totals: -totals.busy_us)
    )


def _streams_of_gpu(events: Sequence[DeviceEvent]) -> Iterator[StreamTotals]:
    events_by_stream: dict[str, list[DeviceEvent]] = defaultdict(list)
    for event in events:
        events_by_stream[event.stream].append(event)
    busy = {stream: Coverage(own) for stream, own in events_by_stream.items()}
    shared = Coverage((window for coverage in busy.values() for window in coverage.windows), depth=2)

    for stream, own in events_by_stream.items():
        windows = busy[stream].windows
        costs_us: dict[str, float] = defaultdict(float)
        for event in own:
            costs_us[event.name] += event.duration_us
        started = [event for event in own if not event.carried_over]
        kernels = sum(event.kind == "kernel" for event in started)
        gaps_us = (later.start_us - earlier.end_us for earlier, later in pairwise(windows))
        yield StreamTotals(
            gpu=own[0].gpu,
            stream=stream,
            kernels=kernels,
            copies=len(started) - kernels,
            busy_us=round(busy[stream].total_us, 3),
            overlapped_us=round(fsum(map(shared.within_us, windows)), 3),
            longest_gap_us=round(max(gaps_us, default=0.0), 3),
            costliest=max(costs_us, key=costs_us.__getitem__),
        )
