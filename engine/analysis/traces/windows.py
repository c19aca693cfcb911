"""Decide which time a trace covers, and divide that time among its steps with no gap and no overlap.

A step ends when both the host and the GPU have finished it. So a wait for data belongs to the step that waited, and
a GPU that lags the host still gets steps of the right length:

    host     | step 1: load, launch | step 2: load, launch |        | 1 | 2 | 3 |
    GPU                       ████                   ████             ███1███ ███2███ ███3███
    windows  |          1           |          2           |        |    1   |   2   |   3   |
             the host is the bottleneck                             the GPU is the bottleneck
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from .events import BEFORE_FIRST_STEP, LAUNCH_LATENCY_US, DeviceEvent, HostEvent, TimeWindow

# The profiler's own bookkeeping may precede the first step by this long. Anything longer is the user's work.
_MAX_BOOKKEEPING_US = 1000.0


def trace_window(
    events: Sequence[DeviceEvent], step_markers: Sequence[HostEvent], host_windows: Sequence[TimeWindow]
) -> TimeWindow:
    """Return the time covered by the GPU's events and the steps or, without steps, by the GPU's and the host's events.

    The GPU's events alone would not do: a GPU that waits 90 ms for data and then computes for 10 would look busy.
    """
    host: Sequence[HostEvent | TimeWindow] = step_markers or host_windows
    starts_us = [interval.start_us for interval in host]
    ends_us = [interval.end_us for interval in host]
    if step_markers:
        cutoff_us = step_markers[0].start_us - _MAX_BOOKKEEPING_US
        starts_us += [window.start_us for window in host_windows if window.start_us < cutoff_us]
    if events:
        first_us, last_us = events[0].start_us, _last_end_us(events)
        # The first launch always precedes its kernel, and a final synchronisation outlasts it. Neither is idle time.
        slack_us = 0.0 if step_markers else LAUNCH_LATENCY_US
        starts_us = [first_us, *(start_us for start_us in starts_us if start_us < first_us - slack_us)]
        ends_us = [last_us, *(end_us for end_us in ends_us if end_us > last_us + slack_us)]
    return TimeWindow(round(min(starts_us, default=0.0), 3), round(max(ends_us, default=0.0), 3))


def step_windows(
    events: Sequence[DeviceEvent], step_markers: Sequence[HostEvent], whole: TimeWindow
) -> dict[str, TimeWindow]:
    """Return each step's window, in order. `step_markers` are sorted by start, and named by their step.

    Work from before the first step gets a window of its own, or it would lengthen that step.
    """
    host_starts_us: dict[str, float] = {}
    for marker in step_markers:  # In a merged trace, each rank has a marker for the same step.
        host_starts_us.setdefault(marker.name, marker.start_us)
    if not host_starts_us:
        return {}

    launched: dict[str, list[DeviceEvent]] = defaultdict(list)
    for event in events:
        if event.step is not None:
            launched[event.step].append(event)
    steps = list(host_starts_us)
    launched[BEFORE_FIRST_STEP] = _launched_before(step_markers[0], events, launched)
    if launched[BEFORE_FIRST_STEP] or whole.start_us < step_markers[0].start_us - _MAX_BOOKKEEPING_US:
        steps.insert(0, BEFORE_FIRST_STEP)

    boundaries_us = [whole.start_us]
    for step, next_step in pairwise(steps):
        gpu_done_us = _last_end_us(launched[step]) if launched[step] else whole.start_us
        if launched[next_step]:
            # Background work, such as a checkpoint's copy, may outlast several steps. It does not hold this one open.
            gpu_done_us = min(gpu_done_us, _main_stream_start_us(launched[next_step]))
        boundaries_us.append(round(max(boundaries_us[-1], host_starts_us[next_step], gpu_done_us), 3))
    boundaries_us.append(whole.end_us)
    return {step: TimeWindow(*bounds) for step, bounds in zip(steps, pairwise(boundaries_us), strict=True)}


def _launched_before(
    first_marker: HostEvent, events: Iterable[DeviceEvent], launched: Mapping[str, Sequence[DeviceEvent]]
) -> list[DeviceEvent]:
    """Return the events that were launched before the first step."""
    first_events = launched.get(first_marker.name)
    first_step_end_us = _last_end_us(first_events) if first_events else first_marker.end_us
    return [
        event
        for event in events
        if event.step is None
        and (event.launch.start_us < first_marker.start_us if event.launch else event.start_us < first_step_end_us)
    ]


def _main_stream_start_us(events: Sequence[DeviceEvent]) -> float:
    """Return when a step's work starts on the stream with most of its compute. Other streams may prefetch earlier."""
    busy_us: dict[tuple[str, str], float] = defaultdict(float)
    for event in [event for event in events if event.is_compute] or events:
        busy_us[event.gpu, event.stream] += event.duration_us
    main_stream = max(busy_us, key=lambda stream: busy_us[stream])
    return next(event.start_us for event in events if (event.gpu, event.stream) == main_stream)


def _last_end_us(events: Iterable[DeviceEvent]) -> float:
    return max(event.end_us for event in events)
