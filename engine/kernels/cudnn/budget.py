"""Choose engines within a workspace budget. This only adds up times and sizes, so it needs no GPU."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, product

from ...planning.plan import Slot
from ...runs.run import TimedEngine

Choice = dict[int, TimedEngine]  # By the operation's index.

_MAX_ENGINES_IN_PAIRS = 4  # Only a convolution's fastest engines are timed beside another's.
_MIN_SPEEDUP = 1.03  # A smaller gain is noise.


def workspace_bytes(choice: Choice, lane_of: Mapping[int, int]) -> int:
    """Return the peak workspace. A lane runs one operation at a time, so only its largest workspace counts."""
    largest: dict[int, int] = {}
    for operation, engine in choice.items():
        lane = lane_of[operation]
        largest[lane] = max(largest.get(lane, 0), engine.workspace_bytes)
    return sum(largest.values())


def fastest_alone(
    options: Mapping[int, Sequence[TimedEngine]], lane_of: Mapping[int, int], budget_bytes: float
) -> Choice:
    """Start from the smallest workspaces, and spend the budget first where it saves the most time."""
    choice = {
        operation: min(engines, key=lambda engine: (engine.workspace_bytes, engine.alone_us))
        for operation, engines in options.items()
    }
    limit = max(budget_bytes, workspace_bytes(choice, lane_of))

    def possible_saving_us(operation: int) -> float:
        return choice[operation].alone_us - min(map(_alone_us, options[operation]))

    for operation in sorted(options, key=possible_saving_us, reverse=True):
        fitting = [
            engine for engine in options[operation] if workspace_bytes(choice | {operation: engine}, lane_of) <= limit
        ]
        choice[operation] = min(fitting, key=_alone_us)
    return choice


def overlapping_pairs(slots: Sequence[Slot]) -> list[tuple[int, int]]:
    """Pair each operation with at most one other, taking the longest predicted overlaps first."""
    overlaps = []
    for first, second in combinations(slots, 2):
        if first.start_us < second.end_us and second.start_us < first.end_us:
            overlap_us = min(first.end_us, second.end_us) - max(first.start_us, second.start_us)
            overlaps.append((overlap_us, (first.operation, second.operation)))
    pairs = []
    paired: set[int] = set()
    for _, pair in sorted(overlaps, reverse=True):
        if paired.isdisjoint(pair):
            pairs.append(pair)
            paired.update(pair)
    return pairs


def fastest_together(
    choice: Choice,
    pair: tuple[int, int],
    options: Mapping[int, Sequence[TimedEngine]],
    fits: Callable[[Choice], bool],
    time_us: Callable[[Choice], float],
) -> Choice:
    """Return the pair's engines that are fastest side by side. Those in `choice` stay unless others clearly win."""
    current = {operation: choice[operation] for operation in pair}
    best = current
    best_us = time_us(current) / _MIN_SPEEDUP
    shortlists = [sorted(options[operation], key=_alone_us)[:_MAX_ENGINES_IN_PAIRS] for operation in pair]
    for engines in product(*shortlists):
        candidate = dict(zip(pair, engines, strict=True))
        if candidate == current or not fits(choice | candidate):
            continue
        candidate_us = time_us(candidate)
        if candidate_us < best_us:
            best, best_us = candidate, candidate_us
    return best


def _alone_us(engine: TimedEngine) -> float:
    return engine.alone_us
