"""Which operation launched each traced kernel?

Under graph replay the profiler's stream ids are the driver's, not the plan's lanes. So walk the kernels
in order of start, and give each to a lane whose next operation launches one like it and has nothing left
to wait for. Look-alikes on several lanes make that ambiguous, so a beam of readings is kept, and the one
that best fits the timestamps and stream ids wins.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..planning.plan import Clocks, Plan
from .traces.events import DeviceEvent

_BEAM_WIDTH = 24
# At a dead end, go back this many events and try again with a beam this wide.
_REWIND, _WIDE_BEAM_WIDTH, _MOST_REWINDS = 600, 400, 3
_LOOK_AHEAD = 4
_CLOCK_SLACK_US = 1.0
# Penalties. A kernel can start just before its dependency ends (programmatic launch), but seldom does.
_STARTED_EARLY, _OTHER_LANES_STREAM, _NEW_STREAM, _HOPELESS = 3.0, 1.0, 0.4, 25.0


class Match(NamedTuple):
    operation: int
    kernel: int  # Its place among the operation's expected kernels.


@dataclass(frozen=True, slots=True)
class _Expected:
    operation: int
    kernels: dict[Hashable, list[int]]
    all_seen: int
    needs: tuple[tuple[int, int], ...]  # (lane, how many of its operations must have ended)


class _Lane(NamedTuple):
    done: int
    seen: int  # A bit for each kernel of the current operation: cuDNN may run them in any order.
    end_us: float
    stream: str | None


_History = tuple[Match | None, "_History"] | None


class _Reading(NamedTuple):
    penalty: float
    lanes: tuple[_Lane, ...]
    history: _History


def signature(event: DeviceEvent) -> Hashable:
    """A graph may turn a copy or a fill into a kernel of the driver's own, such as `memset32`."""
    for kind in ("memcpy", "memset"):
        if event.kind == kind or event.name.startswith(kind):
            return kind
    return event.name, event.grid, event.block


def match_events(
    events: Sequence[DeviceEvent], expected: Sequence[Sequence[DeviceEvent]], plan: Plan
) -> list[Match | None]:
    """`expected` holds each operation's kernels when run alone. None marks an event that fits nowhere."""
    queues = _queues(expected, plan, {signature(event) for event in events})
    beams = [[_Reading(0.0, (_Lane(0, 0, -float("inf"), None),) * plan.lanes, None)]]
    wide_until, rewinds = -1, 0
    while (position := len(beams) - 1) < len(events):
        event, beam = events[position], beams[-1]
        options = [option for reading in beam for option in _extend(reading, event, queues)]
        if not options and position > wide_until and rewinds < _MOST_REWINDS and plan.lanes > 1:
            wide_until, rewinds = position, rewinds + 1
            del beams[max(position - _REWIND, 0) + 1 :]
            continue
        options = options or list(_resynchronise(beam[0], event, queues))
        options = options or [reading._replace(history=(None, reading.history)) for reading in beam]
        beams.append(_best(options, _WIDE_BEAM_WIDTH if position <= wide_until else _BEAM_WIDTH))
    matches, history = [], beams[-1][0].history
    while history is not None:
        match, history = history
        matches.append(match)
    return matches[::-1]


def _best(options: list[_Reading], width: int) -> list[_Reading]:
    options.sort(key=lambda reading: reading.penalty)
    distinct: dict[Hashable, _Reading] = {}
    for option in options:
        if option.penalty < options[0].penalty + _HOPELESS and len(distinct) < width:
            distinct.setdefault(tuple(lane[:2] for lane in option.lanes), option)
    return list(distinct.values())


def _queues(expected: Sequence[Sequence[DeviceEvent]], plan: Plan, traced: set[Hashable]) -> list[list[_Expected]]:
    """Each lane's operations in order, without those that launch nothing that the trace holds."""
    wanted = [[(n, signature(k)) for n, k in enumerate(some) if signature(k) in traced] for some in expected]
    visible_before = [
        [0, *accumulate(bool(wanted[launch.operation]) for launch in plan.launches if launch.lane == lane)]
        for lane in range(plan.lanes)
    ]
    clocks = Clocks(plan.lanes)
    queues: list[list[_Expected]] = [[] for _ in range(plan.lanes)]
    for launch in plan.launches:
        for other in launch.waits:
            clocks.wait(launch.lane, other)
        clocks.run(launch.lane, launch.operation)
        if not wanted[launch.operation]:
            continue
        kernels: dict[Hashable, list[int]] = {}
        for index, key in wanted[launch.operation]:
            kernels.setdefault(key, []).append(index)
        counts = [visible_before[lane][count] for lane, count in enumerate(clocks.after[launch.operation])]
        counts[launch.lane] -= 1
        needs = tuple((lane, count) for lane, count in enumerate(counts) if count)
        all_seen = sum(1 << index for index, _ in wanted[launch.operation])
        queues[launch.lane].append(_Expected(launch.operation, kernels, all_seen, needs))
    return queues


def _extend(reading: _Reading, event: DeviceEvent, queues: list[list[_Expected]]) -> Iterator[_Reading]:
    key, lanes = signature(event), reading.lanes
    for number, (lane, queue) in enumerate(zip(lanes, queues, strict=True)):
        if lane.done == len(queue) or key not in (head := queue[lane.done]).kernels:
            continue
        kernel = next((index for index in head.kernels[key] if not lane.seen >> index & 1), None)
        if kernel is None or any(lanes[other].done < count for other, count in head.needs):
            continue
        early = any(
            lanes[other].done == count
            and not lanes[other].seen
            and lanes[other].end_us > event.start_us + _CLOCK_SLACK_US
            for other, count in head.needs
        )
        penalty = _STARTED_EARLY * early
        if lane.stream != event.stream:
            penalty += _OTHER_LANES_STREAM if any(o.stream == event.stream for o in lanes) else _NEW_STREAM
        yield _advance(reading, number, lane, head, kernel, event, penalty)


def _resynchronise(reading: _Reading, event: DeviceEvent, queues: list[list[_Expected]]) -> Iterator[_Reading]:
    """If the profiler lost a kernel, its lane would wait for it for ever. Look a little further."""
    key = signature(event)
    for number, (lane, queue) in enumerate(zip(reading.lanes, queues, strict=True)):
        for skipped, head in enumerate(queue[lane.done : lane.done + _LOOK_AHEAD]):
            there = lane._replace(done=lane.done + skipped, seen=0) if skipped else lane
            kernel = next((index for index in head.kernels.get(key, ()) if not there.seen >> index & 1), None)
            if kernel is not None:
                yield _advance(reading, number, there, head, kernel, event, float(skipped))
                break
    if key == "memcpy" or key == "memset":  # These all look alike, so one may well be a stranger.
        yield _Reading(reading.penalty + 0.5, reading.lanes, (None, reading.history))


def _advance(
    reading: _Reading,
    number: int,
    lane: _Lane,
    head: _Expected,
    kernel: int,
    event: DeviceEvent,
    penalty: float,
) -> _Reading:
    seen = lane.seen | 1 << kernel
    done, seen = (lane.done + 1, 0) if seen == head.all_seen else (lane.done, seen)
    moved = _Lane(done, seen, max(lane.end_us, event.end_us), event.stream)
    lanes = (*reading.lanes[:number], moved, *reading.lanes[number + 1 :])
    return _Reading(reading.penalty + penalty, lanes, (Match(head.operation, kernel), reading.history))
