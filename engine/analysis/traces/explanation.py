"""Turn a trace into advice. Every saving is an upper bound, estimated from the trace alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest

from ..figures import count
from ..finding import Finding
from ..kernel_names import short_name
from .events import LAUNCH_LATENCY_US, HostEvent, Trace
from .gaps import DataLoaderCalls, Gap, GapCause, gaps_of, host_activity
from .steps import StepTime, step_times
from .streams import StreamTotals, stream_totals
from .summary import TraceSummary, summarise

_MAX_GAPS_LISTED = 10
_MIN_SHARE_REPORTED = 0.05  # Of the window.
_BUSY_SHARE = 0.85
_MAX_LAUNCH_GAP_US = 1000.0  # Launching one operator never takes longer, so the host was doing something else.


@dataclass(frozen=True)
class Advice(Finding):
    estimated_saving_us: float | None = None  # An upper bound, for each GPU.


@dataclass(frozen=True)
class LongGap:
    gpu: str
    start_us: float  # From the start of the window.
    duration_us: float
    idle: bool  # False if a copy or communication ran, but no compute.
    cause: GapCause
    evidence: str
    next_kernel: str | None


@dataclass(frozen=True)
class TraceExplanation:
    summary: TraceSummary
    idle_us_by_cause: dict[GapCause, float]  # Largest first. For several GPUs, their mean.
    gaps: tuple[LongGap, ...]
    findings: tuple[Advice, ...]
    step_times: tuple[StepTime, ...]  # Of the whole trace.
    stream_totals: tuple[StreamTotals, ...]


def explain(trace: Trace) -> TraceExplanation:
    """Return a trace's totals, its longest gaps with their causes, and what to do about them."""
    summary, gaps = summarise(trace), gaps_of(trace)
    idle_gaps = [gap for gap in gaps if not gap.blocked_by]
    idle_us: dict[GapCause, float] = defaultdict(float)
    for gap in idle_gaps:
        idle_us[gap.cause] += gap.duration_us / len(summary.gpus)
    causes = sorted(idle_us, key=idle_us.__getitem__, reverse=True)
    long_gaps = (gap for gap in gaps if gap.duration_us >= LAUNCH_LATENCY_US)
    longest = nlargest(_MAX_GAPS_LISTED, long_gaps, key=lambda gap: gap.duration_us)
    return TraceExplanation(
        summary=summary,
        idle_us_by_cause={cause: round(idle_us[cause], 3) for cause in causes},
        gaps=tuple(_describe_gap(trace, gap) for gap in longest),
        findings=_Adviser(trace, summary, idle_gaps).findings() if summary.gpus and summary.window_us else (),
        step_times=step_times(trace),
        stream_totals=stream_totals(trace),
    )


def duration(time_us: float) -> str:
    """Format a time with three significant digits, in µs, ms or s."""
    if time_us >= 999_500:
        value, unit = time_us / 1e6, "s"
    elif time_us >= 999.5:
        value, unit = time_us / 1e3, "ms"
    else:
        value, unit = time_us, "µs"
    if value >= 99.95 or value == 0:
        decimals = 0
    elif value >= 9.995:
        decimals = 1
    else:
        decimals = 2
    return f"{value:,.{decimals}f}\xa0{unit}"


def _describe_gap(trace: Trace, gap: Gap) -> LongGap:
    return LongGap(
        gpu=gap.gpu,
        start_us=round(gap.start_us - trace.window.start_us, 3),
        duration_us=gap.duration_us,
        idle=gap.blocked_by is None,
        cause=gap.cause,
        evidence=_evidence(trace, gap),
        next_kernel=gap.next_event.name if gap.next_event else None,
    )


def _evidence(trace: Trace, gap: Gap) -> str:
    """Return a phrase that says what in the trace points to the gap's cause."""
    if gap.blocked_by:
        return f"behind {short_name(gap.blocked_by.name)} on stream {gap.blocked_by.stream}"
    activity = host_activity(trace, gap)
    if gap.blocking_call:
        call = _describe_call(gap.blocking_call)
        return f"{call}, then {activity}" if activity and activity != gap.blocking_call.operator else call
    if gap.cause == "host":
        return f"in {activity}" if activity else "in Python, outside any operator"
    if gap.next_event is None or gap.next_launch is None:
        return "the next launch is not in the trace"
    if gap.cause == "another stream":
        return f"handed over to stream {gap.next_event.stream}"
    in_queue_us = max(gap.next_event.start_us - gap.next_launch.end_us, 0)
    return f"launched {duration(in_queue_us)} earlier, by {gap.next_launch.name}"


def _describe_call(call: HostEvent) -> str:
    return f"{call.name} in {call.operator}" if call.operator else call.name


def _longest(gaps: Iterable[Gap]) -> Gap:
    return max(gaps, key=lambda gap: gap.duration_us)


class _Adviser:
    """Each `_advise_*` method yields the advice about one kind of cause."""

    def __init__(self, trace: Trace, summary: TraceSummary, idle_gaps: Sequence[Gap]) -> None:
        self._trace = trace
        self._summary = summary
        self._idle_gaps = idle_gaps
        self._min_reported_us = _MIN_SHARE_REPORTED * summary.window_us

    def findings(self) -> tuple[Advice, ...]:
        """Return the advice with a worthwhile saving, largest first, and then the advice without an estimate."""
        candidates = (
            *self._advise_on_host(),
            *self._advise_on_synchronisations(),
            *self._advise_on_device_waits(),
            *self._advise_on_transfers(),
        )
        savings = [advice for advice in candidates if (advice.estimated_saving_us or 0) >= self._min_reported_us]
        savings.sort(key=lambda advice: -(advice.estimated_saving_us or 0))
        return *savings, *self._advise_on_unexplained(), *self._advise_on_compute(), *self._advise_on_streams()

    def _gaps_caused_by(self, cause: GapCause) -> list[Gap]:
        return [gap for gap in self._idle_gaps if gap.cause == cause]

    def _per_gpu_us(self, gaps: Iterable[Gap]) -> float:
        return round(math.fsum(gap.duration_us for gap in gaps) / len(self._summary.gpus), 3)

    def _with_share(self, time_us: float) -> str:
        return f"{duration(time_us)} ({time_us / self._summary.window_us:.0%} of the time)"

    def _advise_on_host(self) -> Iterator[Advice]:
        data_loader = DataLoaderCalls(self._trace)
        loading, launching, other_work = [], [], []
        for gap in self._gaps_caused_by("host"):
            if data_loader.explain(gap):
                loading.append(gap)
            elif gap.next_event and not gap.ends_in_graph and gap.unclipped_us < _MAX_LAUNCH_GAP_US:
                launching.append(gap)
            else:
                other_work.append(gap)
        if loading:
            yield self._host_stall(
                "Waiting for data", loading, "Give the DataLoader more workers, and make each sample cheaper to read."
            )
        if launching:
            time_us = self._per_gpu_us(launching)
            yield Advice(
                "Launch-bound",
                f"In {count(len(launching), 'short gap')}, the GPU ran out of work before the CPU launched more: "
                f"{self._with_share(time_us)}. The profiler slows launches, so the loss is smaller without it.",
                f"A CUDA graph could save up to {duration(time_us)}. Try lanework.engine.accelerate, "
                'torch.compile(mode="reduce-overhead"), or a larger batch.',
                time_us,
            )
        if other_work:
            yield self._host_stall(
                "The CPU was busy elsewhere",
                other_work,
                "Move that work out of the step, or onto another thread. Profile with with_stack=True to see its "
                "source lines. If this is the first step, it may be only warm-up.",
            )

    def _host_stall(self, title: str, gaps: Sequence[Gap], advice: str) -> Advice:
        time_us, longest = self._per_gpu_us(gaps), _longest(gaps)
        text = (
            f"The GPU had nothing to run for {self._with_share(time_us)}, in {count(len(gaps), 'gap')}. "
            f"During the longest, {duration(longest.duration_us)}, the CPU was {_evidence(self._trace, longest)}."
        )
        return Advice(title, text, advice, time_us)

    def _advise_on_synchronisations(self) -> Iterator[Advice]:
        if gaps := self._gaps_caused_by("synchronisation"):
            time_us = self._per_gpu_us(gaps)
            yield Advice(
                "Synchronisations drain the GPU",
                f"After the CPU had waited for the GPU, nothing was queued: {self._with_share(time_us)}, in "
                f"{count(len(gaps), 'gap')}. The longest followed {_evidence(self._trace, _longest(gaps))}.",
                "Keep .item(), .cpu() and printing out of the step, and copy from pinned memory with "
                'non_blocking=True. torch.cuda.set_sync_debug_mode("warn") shows each line that synchronises.',
                time_us,
            )

    def _advise_on_device_waits(self) -> Iterator[Advice]:
        if gaps := [gap for gap in self._gaps_caused_by("queued") if gap.unclipped_us <= LAUNCH_LATENCY_US]:
            time_us = self._per_gpu_us(gaps)
            yield Advice(
                "Many short kernels",
                f"Even a queued kernel takes a moment to start. {count(len(gaps), 'such pause')} "
                f"add up to {self._with_share(time_us)}.",
                "Fuse kernels with torch.compile, or run independent ones on several streams, where they fill each "
                "other's pauses.",
                time_us,
            )
        if gaps := self._gaps_caused_by("another stream"):
            time_us = self._per_gpu_us(gaps)
            yield Advice(
                "Streams wait for each other",
                f"The GPU was idle for {self._with_share(time_us)} while queued work waited for another stream.",
                "Pass work between streams less often, and in larger pieces.",
                time_us,
            )

    def _advise_on_transfers(self) -> Iterator[Advice]:
        time = self._summary.breakdown
        if time.communication_us:
            hidden_share = time.hidden_communication_us / time.all_communication_us
            yield Advice(
                "Communication is not hidden" if hidden_share < 0.5 else "Some communication is not hidden",
                f"{hidden_share:.1%} of the communication overlapped with compute. The rest took "
                f"{self._with_share(time.communication_us)}, which includes any waiting for slower ranks.",
                "Start each collective as soon as its input is ready (smaller DDP buckets, FSDP's prefetch, "
                "async_op=True), and compare the ranks' traces to find a straggler.",
                time.communication_us,
            )
        if time.copies_us:
            copies_us: dict[str, float] = defaultdict(float)
            for event in self._trace.events:
                if not (event.is_compute or event.is_communication):
                    copies_us[event.name] += event.duration_us
            costliest = max(copies_us, key=copies_us.__getitem__, default="unknown")
            if "HtoD" in costliest:
                advice = "Set pin_memory=True, and copy the next batch with non_blocking=True on a separate stream."
            else:
                advice = "Look for the .clone(), .to() or .cpu() behind them; the kernel table names their operators."
            yield Advice(
                "Copies hold up the compute",
                f"Only copies and memsets ran for {self._with_share(time.copies_us)}. "
                f"The costliest kind is {costliest}.",
                advice,
                time.copies_us,
            )

    def _advise_on_unexplained(self) -> Iterator[Advice]:
        gaps = [gap for gap in self._gaps_caused_by("queued") if gap.unclipped_us > LAUNCH_LATENCY_US]
        time_us = self._per_gpu_us(gaps)
        if time_us >= self._min_reported_us:
            text = (
                f"For {self._with_share(time_us)} the trace shows nothing running, although the next kernel had been "
                "launched. So the CPU is not the cause."
            )
            if _longest(gaps).ends_in_graph:
                text += " The longest gap is in work that a CUDA graph launched."
            yield Advice(
                "Idle with work queued",
                text,
                "The GPU was probably running something that the profiler did not record: another process, or kernels "
                "that it missed. Check with Nsight Systems before you count this time as idle.",
            )
        time_us = self._per_gpu_us(self._gaps_caused_by("unknown"))
        if time_us >= max(self._min_reported_us, self._summary.breakdown.idle_us / 2):
            yield Advice(
                "Idle, for no recorded reason",
                f"The GPU was idle for {self._with_share(time_us)} around kernels whose launches are not in the trace.",
                "Record with both ProfilerActivity.CPU and ProfilerActivity.CUDA.",
            )

    def _advise_on_compute(self) -> Iterator[Advice]:
        share = self._summary.breakdown.compute_us / self._summary.window_us
        if share < _BUSY_SHARE:
            return
        kernel = self._summary.costliest[0]
        name = short_name(kernel.name)
        if kernel.operators and kernel.operators[0] != kernel.name:
            name += f" from {kernel.operators[0]}"
        yield Advice(
            "The GPU is kept busy",
            f"Compute fills {share:.0%} of the time. The costliest kernel, {name}, takes "
            f"{kernel.share:.0%} of all kernel time.",
            "Make the kernels themselves cheaper: bf16 autocast, channels-last images, and fusion.",
        )

    def _advise_on_streams(self) -> Iterator[Advice]:
        summary = self._summary
        compute = [event for event in self._trace.events if event.is_compute]
        compute_streams = {(event.gpu, event.stream) for event in compute}
        if len(compute) < 2 or len(compute_streams) > len({gpu for gpu, _ in compute_streams}):
            return
        if all(gpu.streams <= 1 for gpu in summary.gpus):
            if summary.overlap_us > _MIN_SHARE_REPORTED * summary.busy_us:
                return  # Some profilers report all of a CUDA graph's branches on one stream.
            title, text = "One stream, so nothing can overlap", "Every kernel ran on one stream."
        else:
            title, text = "All compute is on one stream", "Only copies or communication used other streams."
        small_us = math.fsum(
            event.duration_us
            for event in compute
            if event.grid and math.prod(event.grid) < (self._trace.gpus[event.gpu].sm_count or 0)
        )
        if small_us:
            share = small_us / math.fsum(event.duration_us for event in compute)
            text += f" Kernels with too few blocks to fill the GPU take {share:.0%} of the compute time."
        yield Advice(
            title,
            text,
            "Weight gradients and parallel branches are independent work. lanework profile SCRIPT.py measures the "
            "gain from running them concurrently.",
        )
