"""A trace's kernels, streams and overlap, for each GPU and in all."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ..overlap import overlap_of, running_counts
from .events import DeviceEvent
from .reader import Trace


@dataclass(frozen=True)
class Totals:
    """`kernels` counts kernels alone; the rest take in copies and fills too."""

    kernels: int
    streams: int
    span_us: float
    busy_us: float
    overlap_us: float


@dataclass(frozen=True)
class GpuSummary(Totals):
    gpu: str
    name: str | None


@dataclass(frozen=True)
class TraceSummary(Totals):
    gpus: tuple[GpuSummary, ...]
    steps: tuple[str, ...]


class _Stretch(NamedTuple):
    start_us: float
    end_us: float


def by_gpu(events: Sequence[DeviceEvent]) -> dict[str, list[DeviceEvent]]:
    groups: dict[str, list[DeviceEvent]] = defaultdict(list)
    for event in events:
        groups[event.gpu].append(event)
    return dict(sorted(groups.items(), key=lambda item: (len(item[0]), item[0])))


def summarise(trace: Trace) -> TraceSummary:
    """Kernels on different GPUs do not overlap: the total is the time in which some one GPU ran two."""
    gpus, doubled = [], []
    for gpu, events in by_gpu(trace.events).items():
        overlap = overlap_of(events)
        span_us, busy_us, overlap_us = (
            round(value, 3) for value in (overlap.span_us, overlap.busy_us, overlap.overlap_us)
        )
        kernels, streams = (
            sum(event.kind == "kernel" for event in events),
            len({event.stream for event in events}),
        )
        gpus.append(GpuSummary(kernels, streams, span_us, busy_us, overlap_us, gpu, trace.gpu_names.get(gpu)))
        doubled += [_Stretch(start, end) for (start, count), (end, _) in pairwise(running_counts(events)) if count > 1]
    whole = overlap_of(trace.events)
    return TraceSummary(
        kernels=sum(gpu.kernels for gpu in gpus),
        streams=sum(gpu.streams for gpu in gpus),
        span_us=round(whole.span_us, 3),
        busy_us=round(whole.busy_us, 3),
        overlap_us=round(overlap_of(doubled).busy_us, 3),
        gpus=tuple(gpus),
        steps=tuple(trace.steps),
    )
