"""Why a GPU stood still. A gap is explained by the event that ended it, and by when the host launched that.

host   ── launch ─────────────       ──── Python ─── launch ──       ── synchronize ─ launch ─
GPU    ██████        ████████        ██████               ████       ██████████████         ██
       queued: it waited there       the host was late               the host waited, so had nothing queued
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from .events import DeviceEvent, HostEvent, Trace
from .summary import by_gpu, is_compute

Cause = Literal["host", "synchronisation", "another stream", "queued", "unknown"]
LATENCY_US = 20.0  # From a launch, or from the end of what a kernel waits for, to its start. Usually under half this.
_HAND_OVER_US = 100.0
_WAITS_SEARCHED = 50


@dataclass(frozen=True, slots=True)
class Gap:
    """A GPU that is idle; or, if `behind` is set, one whose queued compute waits for that copy or communication."""

    start_us: float
    duration_us: float
    cause: Cause
    then: DeviceEvent
    wait: HostEvent | None = None  # For a synchronisation: the call.
    behind: DeviceEvent | None = None


def gaps_of(trace: Trace) -> list[Gap]:
    waits = sorted(trace.waits, key=lambda wait: wait.end_us)
    return [gap for events in by_gpu(trace.events).values() for gap in (*_idle(events, waits), *_stalls(events))]


def host_activity(trace: Trace, gap: Gap) -> str | None:
    """The innermost operator or annotation that took most of the time by which the host was late."""
    launch = gap.then.launch
    if launch is None or gap.cause not in ("host", "synchronisation"):
        return None
    start_us = max(gap.start_us, gap.wait.end_us if gap.wait else gap.start_us)
    end_us = min(launch.end_us, gap.then.start_us)
    began = trace.activities[: bisect_left(trace.activities, end_us, key=lambda activity: activity.start_us)]
    covering = (
        activity
        for activity in began
        if min(activity.end_us, end_us) - max(activity.start_us, start_us) > (end_us - start_us) / 2 > 0
        and activity.rank == launch.rank
    )
    found = min(covering, key=lambda one: (one.thread != launch.thread, one.end_us - one.start_us), default=None)
    return found.name if found else None


def _idle(events: Sequence[DeviceEvent], waits: Sequence[HostEvent]) -> Iterator[Gap]:
    last = events[0]
    for event in events[1:]:
        if (duration_us := round(event.start_us - last.end_us, 3)) > 0:
            cause = _cause(last, event)
            wait = _wait_before(event.launch, last.end_us, waits) if cause == "host" and event.launch else None
            yield Gap(last.end_us, duration_us, "synchronisation" if wait else cause, event, wait)
        if event.end_us > last.end_us:
            last = event


def _cause(last: DeviceEvent, event: DeviceEvent) -> Cause:
    if event.launch is None:
        return "unknown"
    ready_us = min(event.launch.end_us, event.start_us)
    late_us, waited_us = ready_us - last.end_us, event.start_us - max(ready_us, last.end_us)
    if late_us > 0 and waited_us <= max(late_us, LATENCY_US):
        return "host"
    return "another stream" if last.stream != event.stream and waited_us < _HAND_OVER_US else "queued"


def _wait_before(launch: HostEvent, idle_from_us: float, waits: Sequence[HostEvent]) -> HostEvent | None:
    """A wait is to blame if the host, had it run on, would have made up much of its lateness. `waits` are by end."""
    last = bisect_right(waits, launch.start_us + 1, key=lambda wait: wait.end_us)
    for wait in reversed(waits[max(last - _WAITS_SEARCHED, 0) : last]):
        if wait.end_us < idle_from_us - LATENCY_US:
            break
        if wait.rank == launch.rank and wait.end_us - wait.start_us >= (launch.start_us - wait.end_us) / 2:
            return wait
    return None


def _stalls(events: Sequence[DeviceEvent]) -> Iterator[Gap]:
    """Queued compute that started just as a copy or communication on another stream ended."""
    others = sorted((event for event in events if not is_compute(event)), key=lambda event: event.end_us)
    compute_end_us = float("-inf")
    for before, event in pairwise(filter(is_compute, events) if others else ()):
        compute_end_us = max(compute_end_us, before.end_us)
        at = bisect_right(others, event.start_us + 1e-3, key=lambda other: other.end_us) - 1
        if at < 0 or event.launch is None:
            continue
        other = others[at]
        start_us = max(compute_end_us, other.start_us, event.launch.end_us)
        ended_it = other.stream != event.stream and event.start_us - other.end_us < _HAND_OVER_US
        if ended_it and other.end_us - start_us > LATENCY_US:
            yield Gap(start_us, round(other.end_us - start_us, 3), "another stream", event, behind=other)
