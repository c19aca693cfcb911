"""What a trace tells an engineer to do. Every saving is an upper bound, estimated from the trace alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest

from ..figures import count
from ..finding import Finding
from ..kernel_names import short_name
from .events import Trace
from .gaps import LATENCY_US, Cause, Gap, gaps_of, host_activity
from .summary import TraceSummary, is_compute, summarise

_GAPS_LISTED = 10
_WORTH_SAYING = 0.05  # Of the span.
_STALL_US = 1000.0  # Launching one operator never takes this long, so the host was doing something else.


@dataclass(frozen=True)
class Advice(Finding):
    estimated_saving_us: float | None = None  # At most, on each GPU.


@dataclass(frozen=True)
class LongGap:
    gpu: str
    start_us: float  # From the first event shown.
    duration_us: float
    idle: bool  # Otherwise only a copy or communication ran.
    cause: Cause
    evidence: str
    next_kernel: str


@dataclass(frozen=True)
class Explanation:
    summary: TraceSummary
    idle_us_by_cause: dict[Cause, float]  # For several GPUs, the mean of theirs.
    gaps: tuple[LongGap, ...]
    findings: tuple[Advice, ...]


def explain(trace: Trace) -> Explanation:
    summary, gaps = summarise(trace), gaps_of(trace)
    idle_us: dict[Cause, float] = defaultdict(float)
    for gap in gaps:
        if not gap.behind:
            idle_us[gap.cause] += gap.duration_us / len(summary.gpus)
    longest = nlargest(_GAPS_LISTED, (gap for gap in gaps if gap.duration_us >= LATENCY_US), key=_length)
    return Explanation(
        summary,
        {cause: round(idle_us[cause], 3) for cause in sorted(idle_us, key=idle_us.__getitem__, reverse=True)},
        tuple(_described(trace, gap) for gap in longest),
        _Adviser(trace, summary, gaps).findings() if summary.breakdown.span_us else (),
    )


def duration(time_us: float) -> str:
    """Three significant digits, in the unit that suits."""
    scale, unit = (1e6, "s") if time_us >= 999_500 else (1e3, "ms") if time_us >= 999.5 else (1, "µs")
    value = time_us / scale
    return f"{value:,.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2}f}\xa0{unit}"


def _length(gap: Gap) -> float:
    return gap.duration_us


def _described(trace: Trace, gap: Gap) -> LongGap:
    start_us = round(gap.start_us - trace.events[0].start_us, 3)
    evidence = _evidence(trace, gap)
    return LongGap(gap.then.gpu, start_us, gap.duration_us, not gap.behind, gap.cause, evidence, gap.then.name)


def _evidence(trace: Trace, gap: Gap) -> str:
    if gap.behind:
        return f"behind {short_name(gap.behind.name)} on stream {gap.behind.stream}"
    if (launch := gap.then.launch) is None:
        return "the next launch is not in the trace"
    activity = host_activity(trace, gap)
    if gap.wait:
        return _call(gap) + (f", then {activity}" if activity and activity != gap.wait.operator else "")
    if gap.cause == "host":
        return f"in {activity}" if activity else "in Python, outside any operator"
    if gap.cause == "another stream":
        return f"handed over to stream {gap.then.stream}"
    return f"launched {duration(max(gap.then.start_us - launch.end_us, 0))} earlier, by {launch.name}"


def _call(gap: Gap) -> str:
    assert gap.wait
    return gap.wait.name + (f" in {gap.wait.operator}" if gap.wait.operator else "")


class _Adviser:
    def __init__(self, trace: Trace, summary: TraceSummary, gaps: Sequence[Gap]) -> None:
        self._trace, self._summary, self._time = trace, summary, summary.breakdown
        self._idle = [gap for gap in gaps if not gap.behind]

    def findings(self) -> tuple[Advice, ...]:
        savings = [
            found
            for found in (*self._host(), *self._device_waits(), *self._transfers())
            if (found.estimated_saving_us or 0) >= _WORTH_SAYING * self._time.span_us
        ]
        savings.sort(key=lambda found: -(found.estimated_saving_us or 0))
        return *savings, *self._unexplained(), *self._compute(), *self._streams()

    def _gaps(self, chosen: Callable[[Gap], bool]) -> tuple[list[Gap], float]:
        gaps = list(filter(chosen, self._idle))
        return gaps, round(math.fsum(map(_length, gaps)) / len(self._summary.gpus), 3)

    def _amount(self, time_us: float) -> str:
        return f"{duration(time_us)} ({time_us / self._time.span_us:.0%} of the time)"

    def _host(self) -> Iterator[Advice]:
        gaps, time_us = self._gaps(lambda g: g.cause == "host" and g.duration_us < _STALL_US and not g.then.in_graph)
        if gaps:
            yield Advice(
                "Launch-bound",
                f"In {count(len(gaps), 'short gap')}, the GPU had run out of work before the host launched more: "
                f"{self._amount(time_us)}. The profiler itself slows launches, so it is less without it.",
                f"A CUDA graph could save up to {duration(time_us)}. Try lanework.engine.accelerate, "
                'torch.compile(mode="reduce-overhead"), or a larger batch.',
                time_us,
            )
        gaps, time_us = self._gaps(lambda g: g.cause == "host" and (g.duration_us >= _STALL_US or g.then.in_graph))
        if gaps:
            where = _evidence(self._trace, longest := max(gaps, key=_length))
            yield Advice(
                "Waiting for data" if "DataLoader" in where else "The host was busy elsewhere",
                f"The GPU had nothing to run for {self._amount(time_us)}, in {count(len(gaps), 'gap')}. "
                f"During the longest, {duration(longest.duration_us)}, the host was {where}.",
                "Give the DataLoader more workers, and make each sample cheaper to read."
                if "DataLoader" in where
                else "Move that work out of the step, or onto another thread. Profile with with_stack=True to see its "
                "lines. If this is a first step, it may be only warm-up.",
                time_us,
            )
        gaps, time_us = self._gaps(lambda gap: gap.cause == "synchronisation")
        if gaps:
            yield Advice(
                "Synchronisations drain the GPU",
                f"After the host had waited for the GPU, nothing was queued: {self._amount(time_us)}, in "
                f"{count(len(gaps), 'gap')}. The longest followed {_evidence(self._trace, max(gaps, key=_length))}.",
                "Keep .item(), .cpu() and printing out of the step, and copy from pinned memory with "
                'non_blocking=True. torch.cuda.set_sync_debug_mode("warn") shows each line that waits.',
                time_us,
            )

    def _device_waits(self) -> Iterator[Advice]:
        gaps, time_us = self._gaps(lambda gap: gap.cause == "queued" and gap.duration_us <= LATENCY_US)
        if gaps:
            yield Advice(
                "Many short kernels",
                f"Even when it is queued, a kernel takes a moment to start. {count(len(gaps), 'such pause')} "
                f"add up to {self._amount(time_us)}.",
                "Fuse kernels with torch.compile, or run independent ones on several streams, where they fill each "
                "other's pauses.",
                time_us,
            )
        gaps, time_us = self._gaps(lambda gap: gap.cause == "another stream")
        if gaps:
            yield Advice(
                "Streams wait for each other",
                f"The GPU was idle for {self._amount(time_us)} while queued work waited for another stream.",
                "Hand work from one stream to another less often, and in larger pieces.",
                time_us,
            )

    def _transfers(self) -> Iterator[Advice]:
        time = self._time
        if time.communication_us:
            hidden = time.hidden_communication_us / time.all_communication_us
            yield Advice(
                "Communication is not hidden" if hidden < 0.5 else "Some communication is not hidden",
                f"{hidden:.1%} of the communication ran beside compute. The rest took "
                f"{self._amount(time.communication_us)}, which includes any waiting for slower ranks.",
                "Start each collective as soon as its input is ready (smaller DDP buckets, FSDP's prefetch, "
                "async_op=True), and compare the ranks' traces for a straggler.",
                time.communication_us,
            )
        if time.copies_us:
            copies: dict[str, float] = defaultdict(float)
            for event in self._trace.events:
                if event.kind != "kernel":
                    copies[event.name] += event.duration_us
            costliest = max(copies, key=copies.__getitem__)
            yield Advice(
                "Copies hold up the compute",
                f"Copies and fills ran with nothing beside them for {self._amount(time.copies_us)}. "
                f"The costliest kind is {costliest}.",
                "Set pin_memory=True, and copy the next batch with non_blocking=True on a stream of its own."
                if "HtoD" in costliest
                else "Look for the .clone(), .to() or .cpu() behind them; the table of kernels names their operators.",
                time.copies_us,
            )

    def _unexplained(self) -> Iterator[Advice]:
        gaps, time_us = self._gaps(lambda gap: gap.cause == "queued" and gap.duration_us > LATENCY_US)
        if time_us >= _WORTH_SAYING * self._time.span_us:
            graphs = " The longest is in work that a CUDA graph launched." * max(gaps, key=_length).then.in_graph
            yield Advice(
                "Idle with work queued",
                f"For {self._amount(time_us)} the trace shows nothing running, though the next kernel had been "
                f"launched. So the host is not the cause.{graphs}",
                "The GPU was probably running something that the profiler did not record: another process, or kernels "
                "that it missed. Check with Nsight Systems before you count this time as idle.",
            )
        _, time_us = self._gaps(lambda gap: gap.cause == "unknown")
        if time_us >= max(_WORTH_SAYING * self._time.span_us, self._time.idle_us / 2):
            yield Advice(
                "Idle, for no recorded reason",
                f"The GPU was idle for {self._amount(time_us)} before kernels whose launches are not in the trace.",
                "Record with both ProfilerActivity.CPU and ProfilerActivity.CUDA.",
            )

    def _compute(self) -> Iterator[Advice]:
        share, first = self._time.compute_us / self._time.span_us, next(iter(self._summary.costliest))
        if share >= 0.85:
            origin = f" from {first.operators[0]}" if first.operators[:1] not in ((), (first.name,)) else ""
            yield Advice(
                "The GPU is kept busy",
                f"Compute fills {share:.0%} of the time. The costliest kernel, {short_name(first.name)}{origin}, takes "
                f"{first.share:.0%} of the kernels' time.",
                "Make the kernels themselves cheaper: bf16 autocast, channels-last images, and fusion.",
            )

    def _streams(self) -> Iterator[Advice]:
        compute = [event for event in self._trace.events if is_compute(event)]
        streams = {(event.gpu, event.stream) for event in compute}
        if len(compute) < 2 or len(streams) > len({gpu for gpu, _ in streams}):
            return
        alone = self._summary.streams == len(self._summary.gpus)
        if alone and self._summary.overlap_us > _WORTH_SAYING * self._summary.busy_us:
            return  # Some profilers put all of a graph's branches on one stream.
        text = "Every kernel ran on one stream." if alone else "Only copies or communication used other streams."
        sms = {gpu: card.sm_count or 0 for gpu, card in self._trace.cards.items()}
        small_us = math.fsum(e.duration_us for e in compute if e.grid and math.prod(e.grid) < sms.get(e.gpu, 0))
        if small_us:
            share = small_us / math.fsum(event.duration_us for event in compute)
            text += f" Kernels with too few blocks to fill the GPU, which leave room, take {share:.0%} of the compute."
        yield Advice(
            "One stream, so nothing can overlap" if alone else "All compute is on one stream",
            text,
            "Weight gradients and parallel branches are independent work. lanework profile SCRIPT.py measures what "
            "running them side by side gains.",
        )
