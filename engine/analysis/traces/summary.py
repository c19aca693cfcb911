"""Add up where a trace's time went, for each GPU and in total."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from math import fsum

from ..overlap import overlap_of
from .coverage import Coverage
from .events import DeviceEvent, Trace

_MAX_KERNELS_LISTED = 15


@dataclass(frozen=True)
class TimeBreakdown:
    """The first four fields add up to the window: each moment counts towards the first of them that applies."""

    compute_us: float = 0.0
    communication_us: float = 0.0  # With no compute running.
    copies_us: float = 0.0  # With neither compute nor communication running.
    idle_us: float = 0.0
    hidden_communication_us: float = 0.0  # Overlapped with compute, and so part of `compute_us`.

    @property
    def all_communication_us(self) -> float:
        return self.communication_us + self.hidden_communication_us


@dataclass(frozen=True)
class TraceTotals:
    """Totals over everything that ran in a window. Only `kernels` leaves out copies and memsets."""

    kernels: int  # Those that started in the window.
    streams: int
    window_us: float  # The length of the step or trace. Every share is a share of this.
    span_us: float  # For a whole trace, from the first GPU event to the last. For a step, the same as `window_us`.
    busy_us: float
    overlap_us: float
    breakdown: TimeBreakdown  # For several GPUs, their mean.


@dataclass(frozen=True)
class GpuSummary(TraceTotals):
    gpu: str
    name: str | None


@dataclass(frozen=True)
class KernelCost:
    name: str
    calls: int
    total_us: float
    share: float  # Of the sum of all durations.
    operators: tuple[str, ...]  # The operators that launched it, costliest first.


@dataclass(frozen=True)
class TraceSummary(TraceTotals):
    gpus: tuple[GpuSummary, ...]
    steps: tuple[str, ...]
    other_steps_events: int  # How many events in a step's window were launched outside that step.
    costliest: tuple[KernelCost, ...]
    notes: tuple[str, ...]


def summarise(trace: Trace) -> TraceSummary:
    """Return a trace's totals. Kernels on different GPUs do not count as overlapping each other."""
    events_by_gpu = trace.events_by_gpu()
    gpus = [_summarise_gpu(trace, gpu, events) for gpu, events in events_by_gpu.items()]
    if len(gpus) == 1:
        span_us, busy_us, overlap_us = gpus[0].span_us, gpus[0].busy_us, gpus[0].overlap_us
    else:
        combined = overlap_of(trace.events)
        span_us = combined.span_us if trace.step is None else trace.window.duration_us
        busy_us = combined.busy_us
        overlaps_by_gpu = (Coverage(events, depth=2) for events in events_by_gpu.values())
        overlap_us = overlap_of(window for overlaps in overlaps_by_gpu for window in overlaps.windows).busy_us
    breakdown_columns = zip(*(astuple(gpu.breakdown) for gpu in gpus), strict=True)
    return TraceSummary(
        kernels=sum(gpu.kernels for gpu in gpus),
        streams=sum(gpu.streams for gpu in gpus),
        window_us=trace.window.duration_us,
        span_us=round(span_us, 3),
        busy_us=round(busy_us, 3),
        overlap_us=round(overlap_us, 3),
        breakdown=TimeBreakdown(*(round(fsum(column) / len(gpus), 3) for column in breakdown_columns)),
        gpus=tuple(gpus),
        steps=tuple(trace.steps if trace.step is None else [trace.step]),
        other_steps_events=sum(map(trace.launched_by_other_step, trace.events)),
        costliest=_costliest_kernels(trace.events),
        notes=trace.notes,
    )


def _summarise_gpu(trace: Trace, gpu: str, events: Sequence[DeviceEvent]) -> GpuSummary:
    overlap, window_us = overlap_of(events), trace.window.duration_us
    return GpuSummary(
        kernels=sum(event.kind == "kernel" and not event.carried_over for event in events),
        streams=len({event.stream for event in events}),
        window_us=window_us,
        span_us=round(overlap.span_us, 3) if trace.step is None else window_us,
        busy_us=round(overlap.busy_us, 3),
        overlap_us=round(overlap.overlap_us, 3),
        breakdown=_breakdown(events, window_us, overlap.busy_us),
        gpu=gpu,
        name=trace.gpus[gpu].name,
    )


def _breakdown(events: Sequence[DeviceEvent], window_us: float, busy_us: float) -> TimeBreakdown:
    compute = [event for event in events if event.is_compute]
    communication = [event for event in events if event.is_communication]
    compute_us = busy_us if len(compute) == len(events) else overlap_of(compute).busy_us
    either_us = overlap_of(compute + communication).busy_us if communication else compute_us

    def rounded(time_us: float) -> float:
        return max(0.0, round(time_us, 3))

    return TimeBreakdown(
        compute_us=rounded(compute_us),
        communication_us=rounded(either_us - compute_us),
        copies_us=rounded(busy_us - either_us),
        idle_us=rounded(window_us - busy_us),
        hidden_communication_us=rounded(compute_us + overlap_of(communication).busy_us - either_us),
    )


def _costliest_kernels(events: Iterable[DeviceEvent]) -> tuple[KernelCost, ...]:
    calls: Counter[str] = Counter()
    operator_costs_us: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for event in events:
        if not event.carried_over:
            calls[event.name] += 1
        operator_costs_us[event.name][event.operator] += event.duration_us
    totals_us = {name: fsum(costs_us.values()) for name, costs_us in operator_costs_us.items()}
    grand_total_us = fsum(totals_us.values()) or 1.0

    costliest = []
    for name in sorted(totals_us, key=totals_us.__getitem__, reverse=True)[:_MAX_KERNELS_LISTED]:
        costs_us = operator_costs_us[name]
        operators = sorted(costs_us, key=costs_us.__getitem__, reverse=True)
        costliest.append(
            KernelCost(
                name=name,
                calls=calls[name],
                total_us=round(totals_us[name], 3),
                share=totals_us[name] / grand_total_us,
                operators=tuple(operator for operator in operators if operator),
            )
        )
    return tuple(costliest)
