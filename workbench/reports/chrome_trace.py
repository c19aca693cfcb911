"""Exports timelines in Chrome's trace format. Schedules become processes, lanes tracks, and waits arrows."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.errors import InputError
from lanework.engine.runs.run import Kernel, Run, ScheduleResult

from ..present import prediction_wording, wording

Event = dict[str, Any]

# These space out the track ids, so that viewers sort the tracks by schedule and then by lane.
_LANES_PER_PROCESS = 100
_TRACKS_PER_LANE = 1000


def chrome_trace(run: Run) -> bytes:
    """Return the run's timelines as a JSON file that Perfetto and chrome://tracing open."""
    traced = [result for result in run.results if result.timeline]
    if not traced:
        raise InputError("This run has no timeline to export.")
    arrow_ids = count(1)
    events: list[Event] = []
    for pid, result in enumerate(traced, start=1):
        events += _schedule_events(run, result, pid, arrow_ids)
    metadata = {"network": run.network, "origin": wording.provenance(run, recorded=False)}
    if run.predicted:
        metadata["accuracy"] = (
            f"{prediction_wording.accuracy(run)} {prediction_wording.unfamiliar_warning(run)}".strip()
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": metadata}).encode()


def _schedule_events(run: Run, result: ScheduleResult, pid: int, arrow_ids: Iterator[int]) -> Iterator[Event]:
    """Yield one schedule's track names, kernels and waits."""
    title = f"{result.schedule} (predicted for {run.device.name})" if run.predicted else result.schedule
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    lane_noun = wording.lane_noun(run, result)
    busy_until_us: dict[int, float] = {}
    first_slice: dict[int | None, Event] = {}  # Both are keyed by operation.
    last_slice: dict[int | None, Event] = {}
    for kernel in sorted(result.timeline or (), key=lambda kernel: kernel.start_us):
        lane = result.lanes if kernel.lane is None else kernel.lane
        main_track = (pid * _LANES_PER_PROCESS + lane) * _TRACKS_PER_LANE
        # Viewers drop slices that overlap on one track, and cuDNN may run an operation's kernels side by side.
        track = main_track
        while busy_until_us.get(track, 0.0) > kernel.start_us:
            track += 1
        if track not in busy_until_us:
            name = "unmatched" if kernel.lane is None else f"{lane_noun} {lane}"
            if track != main_track:
                name += " (overlapping)"
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": name}}
        busy_until_us[track] = round(kernel.end_us, 3)

        event = _slice(kernel, pid, track)
        first_slice.setdefault(kernel.operation, event)
        last_slice[kernel.operation] = event
        yield event

    for launch in result.plan:
        for awaited in launch.waits:
            if awaited in last_slice and launch.operation in first_slice:
                yield from _arrow(last_slice[awaited], first_slice[launch.operation], next(arrow_ids))


def _slice(kernel: Kernel, pid: int, track: int) -> Event:
    return {
        "ph": "X",
        "cat": "kernel",
        "name": f"{kernel.layer}: {short_name(kernel.name)}" if kernel.layer else short_name(kernel.name),
        "pid": pid,
        "tid": track,
        "ts": kernel.start_us,
        "dur": kernel.duration_us,
        "args": kernel.model_dump(exclude={"start_us", "duration_us"}, exclude_none=True),
    }


def _arrow(source: Event, target: Event, arrow_id: int) -> Iterator[Event]:
    """Yield the two flow events that draw an arrow from one slice to another.

    Every viewer attaches a flow event to the slice that has the same category and starts at its timestamp.
    """
    common = {"name": "wait", "cat": "kernel", "pid": source["pid"], "id": arrow_id}
    yield common | {"ph": "s", "tid": source["tid"], "ts": source["ts"]}
    yield common | {"ph": "f", "bp": "e", "tid": target["tid"], "ts": target["ts"]}
