"""Where a trace's time went, for each GPU and in all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise
from math import fsum
from typing import NamedTuple

from ..kernel_names import kind_of
from ..overlap import overlap_of, running_counts
from .events import DeviceEvent, Trace

_KERNELS_LISTED = 15


@dataclass(frozen=True)
class Breakdown:
    """The first four add up to the span: each moment goes to the first of them that applies."""

    compute_us: float
    communication_us: float  # With no compute beside it.
    copies_us: float  # With neither beside them.
    idle_us: float
    hidden_communication_us: float  # Beside compute, and so within `compute_us`.

    @property
    def span_us(self) -> float:
        return self.compute_us + self.communication_us + self.copies_us + self.idle_us

    @property
    def all_communication_us(self) -> float:
        return self.communication_us + self.hidden_communication_us


@dataclass(frozen=True)
class Totals:
    """`kernels` counts kernels alone, and in one step's window only that step's. The rest take in everything."""

    kernels: int
    streams: int
    span_us: float
    busy_us: float
    overlap_us: float
    breakdown: Breakdown  # For several GPUs, the mean of theirs.


@dataclass(frozen=True)
class GpuSummary(Totals):
    gpu: str
    name: str | None


@dataclass(frozen=True)
class KernelCost:
    name: str
    calls: int
    total_us: float
    share: float  # Of all the durations added up.
    operators: tuple[str, ...]  # Those that launched it, costliest first.


@dataclass(frozen=True)
class TraceSummary(Totals):
    gpus: tuple[GpuSummary, ...]
    steps: tuple[str, ...]
    other_steps_events: int  # In one step's window.
    costliest: tuple[KernelCost, ...]
    notes: tuple[str, ...]


class _Stretch(NamedTuple):
    start_us: float
    end_us: float


def is_communication(event: DeviceEvent) -> bool:
    return event.kind == "kernel" and kind_of(event.name) == "communication"


def is_compute(event: DeviceEvent) -> bool:
    return event.kind == "kernel" and not is_communication(event)


def by_gpu(events: Sequence[DeviceEvent]) -> dict[str, list[DeviceEvent]]:
    groups: dict[str, list[DeviceEvent]] = defaultdict(list)
    for event in events:
        groups[event.gpu].append(event)
    return dict(sorted(groups.items(), key=lambda item: (len(item[0]), item[0])))


def summarise(trace: Trace) -> TraceSummary:
    """Kernels on different GPUs do not overlap: the total is the time in which some one GPU ran two."""
    gpus, doubled = [], []
    for gpu, events in by_gpu(trace.events).items():
        overlap, card = overlap_of(events), trace.cards.get(gpu)
        gpus.append(
            GpuSummary(
                kernels=sum(event.kind == "kernel" and trace.is_own(event) for event in events),
                streams=len({event.stream for event in events}),
                span_us=round(overlap.span_us, 3),
                busy_us=round(overlap.busy_us, 3),
                overlap_us=round(overlap.overlap_us, 3),
                breakdown=_breakdown(events, overlap.span_us, overlap.busy_us),
                gpu=gpu,
                name=card.name if card else None,
            )
        )
        if len(events) < len(trace.events) and overlap.overlap_us:
            doubled += [_Stretch(start, end) for (start, n), (end, _) in pairwise(running_counts(events)) if n > 1]
    whole = gpus[0] if len(gpus) == 1 else overlap_of(trace.events)
    parts = zip(*([astuple(gpu.breakdown) for gpu in gpus] or [(0.0,) * 5]), strict=True)
    return TraceSummary(
        kernels=sum(gpu.kernels for gpu in gpus),
        streams=sum(gpu.streams for gpu in gpus),
        span_us=round(whole.span_us, 3),
        busy_us=round(whole.busy_us, 3),
        overlap_us=round(whole.overlap_us if len(gpus) == 1 else overlap_of(doubled).busy_us, 3),
        breakdown=Breakdown(*(round(fsum(part) / len(part), 3) for part in parts)),
        gpus=tuple(gpus),
        steps=tuple(trace.steps if trace.step is None else [trace.step]),
        other_steps_events=sum(not trace.is_own(event) for event in trace.events),
        costliest=_costliest(filter(trace.is_own, trace.events)),
        notes=trace.notes,
    )


def _breakdown(events: Sequence[DeviceEvent], span_us: float, busy_us: float) -> Breakdown:
    compute, communication = list(filter(is_compute, events)), list(filter(is_communication, events))
    compute_us = busy_us if len(compute) == len(events) else overlap_of(compute).busy_us
    either_us = overlap_of(compute + communication).busy_us if communication else compute_us
    hidden_us = compute_us + overlap_of(communication).busy_us - either_us
    parts = compute_us, either_us - compute_us, busy_us - either_us, span_us - busy_us, hidden_us
    return Breakdown(*(max(0.0, round(part, 3)) for part in parts))


def _costliest(events: Iterable[DeviceEvent]) -> tuple[KernelCost, ...]:
    calls: Counter[str] = Counter()
    by_operator: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for event in events:
        calls[event.name] += 1
        by_operator[event.name][event.operator] += event.duration_us
    totals_us = {name: fsum(costs.values()) for name, costs in by_operator.items()}
    all_us = fsum(totals_us.values()) or 1.0
    return tuple(
        KernelCost(
            name,
            calls[name],
            round(totals_us[name], 3),
            totals_us[name] / all_us,
            tuple(filter(None, sorted(by_operator[name], key=by_operator[name].__getitem__, reverse=True))),
        )
        for name in sorted(totals_us, key=totals_us.__getitem__, reverse=True)[:_KERNELS_LISTED]
    )
