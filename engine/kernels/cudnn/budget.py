"""Choosing engines within a workspace budget. It only adds up times and sizes, so it needs no GPU."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, product

from ...planning.plan import Slot
from ...runs.run import Engine

Choice = dict[int, Engine]  # By operation.

_TRIED_TOGETHER = 4  # Of each convolution's engines, the fastest alone.
_WORTH_CHANGING = 1.03  # Less than this is noise.


def workspace_bytes(choice: Choice, lane_of: Mapping[int, int]) -> int:
    """A lane runs one operation at a time, so each lane's largest is the most that it can hold."""
    largest: dict[int, int] = {}
    for operation, engine in choice.items():
        largest[lane_of[operation]] = max(largest.get(lane_of[operation], 0), engine.workspace_bytes)
    return sum(largest.values())


def fastest_alone(options: Mapping[int, Sequence[Engine]], lane_of: Mapping[int, int], budget_bytes: float) -> Choice:
    """Start from the smallest workspaces, and spend the budget where it saves most time."""
    choice = {at: min(engines, key=lambda e: (e.workspace_bytes, e.alone_us)) for at, engines in options.items()}
    limit = max(budget_bytes, workspace_bytes(choice, lane_of))
    for at in sorted(options, key=lambda at: min(e.alone_us for e in options[at]) - choice[at].alone_us):
        fitting = [e for e in options[at] if workspace_bytes(choice | {at: e}, lane_of) <= limit]
        choice[at] = min(fitting, key=lambda engine: engine.alone_us)
    return choice


def overlapping_pairs(slots: Sequence[Slot]) -> list[tuple[int, int]]:
    """Each operation with at most one partner, the longest predicted overlaps first."""
    overlaps = [
        (min(a.end_us, b.end_us) - max(a.start_us, b.start_us), a.operation, b.operation)
        for a, b in combinations(slots, 2)
        if a.start_us < b.end_us and b.start_us < a.end_us
    ]
    pairs, taken = [], set[int]()
    for _, first, second in sorted(overlaps, reverse=True):
        if taken.isdisjoint((first, second)):
            pairs.append((first, second))
            taken.update((first, second))
    return pairs


def fastest_together(
    choice: Choice,
    pair: tuple[int, int],
    options: Mapping[int, Sequence[Engine]],
    fits: Callable[[Choice], bool],
    time_us: Callable[[Choice], float],
) -> Choice:
    """The pair's engines that are fastest side by side; those of `choice` unless others clearly win."""
    current = {at: choice[at] for at in pair}
    fastest = (sorted(options[at], key=lambda engine: engine.alone_us)[:_TRIED_TOGETHER] for at in pair)
    rivals = [dict(zip(pair, engines, strict=True)) for engines in product(*fastest)]
    timed = [(time_us(current) / _WORTH_CHANGING, current)]
    timed += [(time_us(rival), rival) for rival in rivals if rival != current and fits(choice | rival)]
    return min(timed, key=lambda entry: entry[0])[1]
