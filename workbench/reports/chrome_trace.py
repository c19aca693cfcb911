"""The timelines in Chrome's trace format: a process a schedule, a track a lane, an arrow a wait."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.errors import InputError
from lanework.engine.runs.run import Kernel, Run, ScheduleResult

from ..present import wording

Event = dict[str, Any]
_TRACKS_A_LANE = 1000


def chrome_trace(run: Run) -> bytes:
    traced = [result for result in run.results if result.timeline]
    if not traced:
        raise InputError("This run has no timeline to export.")
    arrows = count(1)
    events = [event for process, result in enumerate(traced, 1) for event in _events(result, process, arrows)]
    about = {"network": run.network, "origin": wording.provenance(run, recorded=False)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}).encode()


def _events(result: ScheduleResult, process: int, arrows: Iterator[int]) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": result.schedule}}
    ends_us: dict[int, float] = {}
    first: dict[int | None, Event] = {}
    last: dict[int | None, Event] = {}
    for kernel in sorted(result.timeline or (), key=lambda kernel: kernel.start_us):
        # Viewers drop slices that overlap on one track, and cuDNN may run an operation's kernels side by side.
        lane = result.lanes if kernel.lane is None else kernel.lane
        base = (process * 100 + lane) * _TRACKS_A_LANE
        track = next(track for track in count(base) if ends_us.get(track, 0.0) <= kernel.start_us)
        if track not in ends_us:
            name = ("unmatched" if kernel.lane is None else f"lane {lane}") + (" (overlapping)" if track > base else "")
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": name}}
        ends_us[track] = round(kernel.end_us, 3)
        event = last[kernel.operation] = _slice(kernel, process, track)
        first.setdefault(kernel.operation, event)
        yield event
    for launch in result.plan:
        for awaited in launch.waits:
            if awaited in last and launch.operation in first:
                # Every viewer ties an arrow to a slice that has its category and starts at its timestamp.
                arrow = {"name": "wait", "cat": "kernel", "pid": process, "id": next(arrows)}
                source, target = last[awaited], first[launch.operation]
                yield arrow | {"ph": "s", "tid": source["tid"], "ts": source["ts"]}
                yield arrow | {"ph": "f", "bp": "e", "tid": target["tid"], "ts": target["ts"]}


def _slice(kernel: Kernel, process: int, track: int) -> Event:
    return {
        "ph": "X",
        "cat": "kernel",
        "name": f"{kernel.layer}: {short_name(kernel.name)}" if kernel.layer else short_name(kernel.name),
        "pid": process,
        "tid": track,
        "ts": kernel.start_us,
        "dur": kernel.duration_us,
        "args": kernel.model_dump(exclude={"start_us", "duration_us"}, exclude_none=True),
    }
