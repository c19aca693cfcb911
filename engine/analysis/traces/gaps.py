"""Find out why a GPU was idle. Each gap is explained by the event that ended it, and by when the host launched that.

host   ── launch ─────────────       ──── Python ─── launch ──       ── synchronize ─ launch ─
GPU    ██████        ████████        ██████               ████       ██████████████         ██
       queued: it waited there       the host was late               the host waited, so had nothing queued
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from .events import LAUNCH_LATENCY_US, DeviceEvent, HostEvent, TimeWindow, Trace

GapCause = Literal["host", "synchronisation", "another stream", "queued", "unknown"]
_STREAM_HANDOVER_US = 100.0  # A kernel that starts this soon after another stream's work was waiting for that work.
_MAX_CALLS_SEARCHED = 50
_MIN_HANDOVER_WAIT_US = 2.0  # Less is only the usual pause between two kernels.
DATA_LOADER_ANNOTATION = "enumerate(DataLoader)"


@dataclass(frozen=True, slots=True)
class Gap:
    """A time in which a GPU was idle or, if `blocked_by` is set, its queued compute waited for that transfer."""

    gpu: str
    start_us: float
    duration_us: float
    unclipped_us: float  # Its whole length, of which one step's window may hold only a part.
    cause: GapCause
    next_event: DeviceEvent | None  # None if the GPU ran nothing more before the trace ended.
    blocking_call: HostEvent | None = None  # Set if the cause is a synchronisation.
    blocked_by: DeviceEvent | None = None

    @property
    def ends_in_graph(self) -> bool:
        return self.next_event is not None and self.next_event.in_graph

    @property
    def next_launch(self) -> HostEvent | None:
        return self.next_event.launch if self.next_event else None


@dataclass(frozen=True, slots=True)
class StreamWait:
    """Why an event's own stream was idle before it, whatever the GPU's other streams were doing."""

    cause: GapCause
    awaited: int | None = None  # The position of the event on another stream that it probably waited for.


def gaps_of(trace: Trace) -> list[Gap]:
    """Return the gaps within a trace's window. For one step, their causes still come from the whole trace."""
    whole = trace.whole or trace
    blocking_calls = sorted(whole.blocking_calls, key=lambda call: call.end_us)
    gaps = []
    for events in whole.events_by_gpu().values():
        for gap in (*_idle_gaps(events, whole.window, blocking_calls), *_transfer_stalls(events)):
            if clipped := _clipped(gap, trace.window):
                gaps.append(clipped)
    return gaps


def stream_waits(trace: Trace, events: Sequence[DeviceEvent]) -> Iterator[StreamWait]:
    """Yield a StreamWait for each of one GPU's `events`, which are sorted by start."""
    blocking_calls = sorted(trace.blocking_calls, key=lambda call: call.end_us)
    by_end = sorted(range(len(events)), key=lambda position: events[position].end_us)
    ends_us = [events[position].end_us for position in by_end]
    busy_until_us: dict[str, float] = {}
    for event in events:
        idle_from_us = busy_until_us.get(event.stream, trace.window.start_us)
        busy_until_us[event.stream] = max(idle_from_us, event.end_us)
        cause = _cause(event, idle_from_us, last_stream=event.stream)
        if cause == "host" and event.launch:
            drained = _blocking_call_to_blame(event.launch, idle_from_us, blocking_calls)
            yield StreamWait("synchronisation" if drained else "host")
            continue
        ended = bisect_right(ends_us, event.start_us + 1e-3)
        latest = events[by_end[ended - 1]] if ended else event
        # Without its launch, the event may not have been queued, so only a much closer start is evidence of a wait.
        handover_us = _STREAM_HANDOVER_US if event.launch else LAUNCH_LATENCY_US
        earliest_us = max(idle_from_us + _MIN_HANDOVER_WAIT_US, event.start_us - handover_us)
        if latest.stream != event.stream and latest.end_us > earliest_us:
            yield StreamWait("another stream", awaited=by_end[ended - 1])
        else:
            yield StreamWait(cause)


def host_activity(trace: Trace, gap: Gap) -> str | None:
    """Return the innermost operator or annotation that took most of the time by which the host was late."""
    if gap.cause not in ("host", "synchronisation"):
        return None
    late, launch = _host_delay(gap), gap.next_launch
    started = trace.activities[: bisect_left(trace.activities, late.end_us, key=lambda activity: activity.start_us)]
    covering = [
        activity
        for activity in started
        if _shared_us(activity, late) > late.duration_us / 2 > 0 and _same_rank(activity, gap)
    ]

    def preference(activity: HostEvent) -> tuple[bool, float]:
        on_other_thread = launch is not None and activity.thread != launch.thread
        return on_other_thread, activity.end_us - activity.start_us

    return min(covering, key=preference).name if covering else None


class DataLoaderCalls:
    """The times at which the host was fetching a batch from a DataLoader."""

    def __init__(self, trace: Trace) -> None:
        self._calls = [call for call in trace.activities if call.name.startswith(DATA_LOADER_ANNOTATION)]
        self._longest_us = max((call.end_us - call.start_us for call in self._calls), default=0.0)

    def explain(self, gap: Gap) -> bool:
        """Return whether these calls took most of the time by which the host was late."""
        if not self._calls:
            return False
        late = _host_delay(gap)
        first = bisect_left(self._calls, late.start_us - self._longest_us, key=lambda call: call.start_us)
        last = bisect_left(self._calls, late.end_us, key=lambda call: call.start_us)
        loading_us = sum(_shared_us(call, late) for call in self._calls[first:last] if _same_rank(call, gap))
        return loading_us > late.duration_us / 2 > 0


def _host_delay(gap: Gap) -> TimeWindow:
    """Return the part of a gap in which the host was free to launch the next work, but had not done so."""
    start_us, end_us = gap.start_us, gap.start_us + gap.duration_us
    if gap.blocking_call:
        start_us = max(start_us, gap.blocking_call.end_us)
    if gap.next_launch:
        end_us = min(end_us, gap.next_launch.end_us)
    return TimeWindow(start_us, end_us)


def _shared_us(activity: HostEvent, window: TimeWindow) -> float:
    return max(min(activity.end_us, window.end_us) - max(activity.start_us, window.start_us), 0.0)


def _same_rank(activity: HostEvent, gap: Gap) -> bool:
    return gap.next_launch is None or activity.rank == gap.next_launch.rank


def _clipped(gap: Gap, window: TimeWindow) -> Gap | None:
    start_us = max(gap.start_us, window.start_us)
    duration_us = round(min(gap.start_us + gap.duration_us, window.end_us) - start_us, 3)
    if duration_us <= 0:
        return None
    return gap if duration_us == gap.duration_us else replace(gap, start_us=start_us, duration_us=duration_us)


def _idle_gaps(events: Sequence[DeviceEvent], window: TimeWindow, blocking_calls: Sequence[HostEvent]) -> Iterator[Gap]:
    """Yield the times in `window` at which none of one GPU's events ran."""
    idle_from_us, last_stream = window.start_us, events[0].stream
    for event in events:
        duration_us = round(event.start_us - idle_from_us, 3)
        if duration_us > 0:
            cause = _cause(event, idle_from_us, last_stream)
            call = None
            if cause == "host" and event.launch:
                call = _blocking_call_to_blame(event.launch, idle_from_us, blocking_calls)
            cause = "synchronisation" if call else cause
            yield Gap(event.gpu, idle_from_us, duration_us, duration_us, cause, event, blocking_call=call)
        if event.end_us > idle_from_us:
            idle_from_us, last_stream = event.end_us, event.stream
    duration_us = round(window.end_us - idle_from_us, 3)
    if duration_us > 0:
        cause = "host" if any(event.launch for event in events) else "unknown"
        yield Gap(events[0].gpu, idle_from_us, duration_us, duration_us, cause, next_event=None)


def _cause(event: DeviceEvent, idle_from_us: float, last_stream: str) -> GapCause:
    """Return why the GPU was idle from `idle_from_us` until `event` started."""
    if event.launch is None:
        return "unknown"
    queued_at_us = min(event.launch.end_us, event.start_us)
    host_late_us = queued_at_us - idle_from_us
    in_queue_us = event.start_us - max(queued_at_us, idle_from_us)
    if host_late_us > 0 and in_queue_us <= max(host_late_us, LAUNCH_LATENCY_US):
        return "host"
    if last_stream != event.stream and in_queue_us < _STREAM_HANDOVER_US:
        return "another stream"
    return "queued"


def _blocking_call_to_blame(launch: HostEvent, idle_from_us: float, calls: Sequence[HostEvent]) -> HostEvent | None:
    """Return the blocking call without which the host would have made up much of its delay, if there is one.

    `calls` are sorted by their end.
    """
    last = bisect_right(calls, launch.start_us + 1, key=lambda call: call.end_us)
    for call in reversed(calls[max(last - _MAX_CALLS_SEARCHED, 0) : last]):
        if call.end_us < idle_from_us - LAUNCH_LATENCY_US:
            break
        if call.rank == launch.rank and call.end_us - call.start_us >= (launch.start_us - call.end_us) / 2:
            return call
    return None


def _transfer_stalls(events: Sequence[DeviceEvent]) -> Iterator[Gap]:
    """Yield the waits of queued compute that started just as a copy or a collective on another stream ended."""
    transfers = sorted((event for event in events if not event.is_compute), key=lambda event: event.end_us)
    if not transfers:
        return
    compute_end_us = float("-inf")
    for previous, event in pairwise(event for event in events if event.is_compute):
        compute_end_us = max(compute_end_us, previous.end_us)
        index = bisect_right(transfers, event.start_us + 1e-3, key=lambda transfer: transfer.end_us) - 1
        if index < 0 or event.launch is None:
            continue
        transfer = transfers[index]
        start_us = max(compute_end_us, transfer.start_us, event.launch.end_us)
        duration_us = round(transfer.end_us - start_us, 3)
        waited_for_it = transfer.stream != event.stream and event.start_us - transfer.end_us < _STREAM_HANDOVER_US
        if waited_for_it and duration_us > LAUNCH_LATENCY_US:
            yield Gap(event.gpu, start_us, duration_us, duration_us, "another stream", event, blocked_by=transfer)
