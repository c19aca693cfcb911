"""Work out which operation launched each kernel in a trace.

During graph replay the profiler reports the driver's stream ids, which are not the plan's lanes. So this walks the
kernels in order of start, and assigns each to a lane whose next operation launches such a kernel and has nothing left
to wait for. Identical kernels on several lanes make that ambiguous, so a beam search keeps several hypotheses, and the
one that best fits the timestamps and stream ids wins.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..planning.plan import Plan, VectorClocks
from .traces.events import DeviceEvent

_BEAM_WIDTH = 24
# At a dead end, the search goes back some events and tries again with a wider beam.
_REWIND_EVENTS = 600
_WIDE_BEAM_WIDTH = 400
_MAX_REWINDS = 3
_LOOKAHEAD_OPERATIONS = 4
_CLOCK_SLACK_US = 1.0

_EARLY_START_PENALTY = 3.0  # A kernel can start just before its dependency ends (programmatic launch), but seldom does.
_OTHER_LANES_STREAM_PENALTY = 1.0
_NEW_STREAM_PENALTY = 0.4
_UNMATCHED_COPY_PENALTY = 0.5
_PRUNING_MARGIN = 25.0  # A hypothesis whose penalty is this far above the best is dropped.


class KernelMatch(NamedTuple):
    operation: int
    kernel: int  # The index among the operation's expected kernels.


@dataclass(frozen=True, slots=True)
class _ExpectedOperation:
    operation: int
    kernels: dict[Hashable, list[int]]  # The indexes of its kernels, by signature.
    all_kernels_mask: int
    dependencies: tuple[tuple[int, int], ...]  # (lane, how many of that lane's operations must have ended)


class _LaneProgress(NamedTuple):
    done: int  # How many of the lane's operations have had all their kernels matched.
    seen_mask: int  # A bit for each matched kernel of the current operation, as cuDNN may run them in any order.
    end_us: float
    stream: str | None


# A linked list, newest match first, so that hypotheses share their common history.
_MatchHistory = tuple[KernelMatch | None, "_MatchHistory"] | None


class _Hypothesis(NamedTuple):
    """One way to assign the events so far."""

    penalty: float
    lanes: tuple[_LaneProgress, ...]
    history: _MatchHistory


_LaneQueues = list[list[_ExpectedOperation]]


def signature(event: DeviceEvent) -> Hashable:
    """Return a key that is equal for two runs of the same kernel.

    A CUDA graph may turn a copy or a memset into one of the driver's own kernels, such as `memset32`.
    """
    for kind in ("memcpy", "memset"):
        if event.kind == kind or event.name.startswith(kind):
            return kind
    return event.name, event.grid, event.block


def match_events(
    events: Sequence[DeviceEvent], expected: Sequence[Sequence[DeviceEvent]], plan: Plan
) -> list[KernelMatch | None]:
    """Return each event's match, or None if it fits nowhere.

    `expected` holds the kernels that each operation launches when it runs alone.
    """
    queues = _lane_queues(expected, plan, {signature(event) for event in events})
    idle_lane = _LaneProgress(done=0, seen_mask=0, end_us=-float("inf"), stream=None)
    # beams[i] holds the hypotheses for the first i events, best first.
    beams = [[_Hypothesis(penalty=0.0, lanes=(idle_lane,) * plan.lanes, history=None)]]
    wide_until = -1
    rewinds = 0
    while len(beams) <= len(events):
        position = len(beams) - 1
        event, beam = events[position], beams[-1]
        candidates = [extended for hypothesis in beam for extended in _extend(hypothesis, event, queues)]
        if not candidates and position > wide_until and rewinds < _MAX_REWINDS and plan.lanes > 1:
            wide_until = position
            rewinds += 1
            del beams[max(position - _REWIND_EVENTS, 0) + 1 :]
            continue
        if not candidates:
            candidates = list(_skip_lost_kernels(beam[0], event, queues))
        if not candidates:
            candidates = [hypothesis._replace(history=(None, hypothesis.history)) for hypothesis in beam]
        beams.append(_prune(candidates, _WIDE_BEAM_WIDTH if position <= wide_until else _BEAM_WIDTH))

    matches = []
    history = beams[-1][0].history
    while history is not None:
        match, history = history
        matches.append(match)
    return matches[::-1]


def _prune(candidates: list[_Hypothesis], width: int) -> list[_Hypothesis]:
    """Return up to `width` hypotheses, best first, keeping only the best of those that made the same progress."""
    candidates.sort(key=lambda hypothesis: hypothesis.penalty)
    distinct: dict[Hashable, _Hypothesis] = {}
    for candidate in candidates:
        if candidate.penalty < candidates[0].penalty + _PRUNING_MARGIN and len(distinct) < width:
            distinct.setdefault(tuple((lane.done, lane.seen_mask) for lane in candidate.lanes), candidate)
    return list(distinct.values())


def _lane_queues(expected: Sequence[Sequence[DeviceEvent]], plan: Plan, traced: set[Hashable]) -> _LaneQueues:
    """Return each lane's operations in order, leaving out those with no kernel in the trace."""
    traced_kernels = [
        [(index, signature(kernel)) for index, kernel in enumerate(kernels) if signature(kernel) in traced]
        for kernels in expected
    ]
    # traced_counts[lane][n] is how many of the lane's first n operations have a kernel in the trace.
    traced_counts = []
    for lane in range(plan.lanes):
        is_traced = [bool(traced_kernels[launch.operation]) for launch in plan.launches if launch.lane == lane]
        traced_counts.append([0, *accumulate(is_traced)])

    clocks = VectorClocks(plan.lanes)
    queues: _LaneQueues = [[] for _ in range(plan.lanes)]
    for launch in plan.launches:
        for other in launch.waits:
            clocks.wait(launch.lane, other)
        clocks.run(launch.lane, launch.operation)
        if not traced_kernels[launch.operation]:
            continue
        by_signature: dict[Hashable, list[int]] = {}
        for index, key in traced_kernels[launch.operation]:
            by_signature.setdefault(key, []).append(index)
        ended = [traced_counts[lane][count] for lane, count in enumerate(clocks.after[launch.operation])]
        ended[launch.lane] -= 1  # The clock includes the operation itself.
        queues[launch.lane].append(
            _ExpectedOperation(
                operation=launch.operation,
                kernels=by_signature,
                all_kernels_mask=sum(1 << index for index, _ in traced_kernels[launch.operation]),
                dependencies=tuple((lane, count) for lane, count in enumerate(ended) if count),
            )
        )
    return queues


def _unseen_kernel(expected: _ExpectedOperation, key: Hashable, seen_mask: int) -> int | None:
    """Return the index of the operation's first kernel with this signature that has not been matched yet."""
    return next((index for index in expected.kernels.get(key, ()) if not seen_mask >> index & 1), None)


def _extend(hypothesis: _Hypothesis, event: DeviceEvent, queues: _LaneQueues) -> Iterator[_Hypothesis]:
    """Yield a hypothesis for each lane whose current operation could have launched `event`."""
    key, lanes = signature(event), hypothesis.lanes
    for lane, (progress, queue) in enumerate(zip(lanes, queues, strict=True)):
        if progress.done == len(queue) or key not in queue[progress.done].kernels:
            continue
        current = queue[progress.done]
        kernel = _unseen_kernel(current, key, progress.seen_mask)
        if kernel is None or any(lanes[other].done < count for other, count in current.dependencies):
            continue
        started_early = any(
            lanes[other].done == count
            and not lanes[other].seen_mask
            and lanes[other].end_us > event.start_us + _CLOCK_SLACK_US
            for other, count in current.dependencies
        )
        penalty = _EARLY_START_PENALTY if started_early else 0.0
        if progress.stream != event.stream:
            stream_in_use = any(other.stream == event.stream for other in lanes)
            penalty += _OTHER_LANES_STREAM_PENALTY if stream_in_use else _NEW_STREAM_PENALTY
        yield _with_match(hypothesis, lane, progress, current, kernel, event, penalty)


def _skip_lost_kernels(hypothesis: _Hypothesis, event: DeviceEvent, queues: _LaneQueues) -> Iterator[_Hypothesis]:
    """Yield hypotheses that look a few operations ahead. Otherwise one lost kernel would stall its lane forever."""
    key = signature(event)
    for lane, (progress, queue) in enumerate(zip(hypothesis.lanes, queues, strict=True)):
        for skipped, expected in enumerate(queue[progress.done : progress.done + _LOOKAHEAD_OPERATIONS]):
            ahead = progress._replace(done=progress.done + skipped, seen_mask=0) if skipped else progress
            kernel = _unseen_kernel(expected, key, ahead.seen_mask)
            if kernel is not None:
                yield _with_match(hypothesis, lane, ahead, expected, kernel, event, penalty=float(skipped))
                break
    if key in ("memcpy", "memset"):  # These all look alike, so this one may well belong to no operation.
        yield _Hypothesis(hypothesis.penalty + _UNMATCHED_COPY_PENALTY, hypothesis.lanes, (None, hypothesis.history))


def _with_match(
    hypothesis: _Hypothesis,
    lane: int,
    progress: _LaneProgress,
    expected: _ExpectedOperation,
    kernel: int,
    event: DeviceEvent,
    penalty: float,
) -> _Hypothesis:
    """Return `hypothesis` extended by matching `event` to one of an operation's kernels."""
    done = progress.done
    seen_mask = progress.seen_mask | 1 << kernel
    if seen_mask == expected.all_kernels_mask:
        done += 1
        seen_mask = 0
    advanced = _LaneProgress(done, seen_mask, max(progress.end_us, event.end_us), event.stream)
    lanes = (*hypothesis.lanes[:lane], advanced, *hypothesis.lanes[lane + 1 :])
    history = (KernelMatch(expected.operation, kernel), hypothesis.history)
    return _Hypothesis(hypothesis.penalty + penalty, lanes, history)
