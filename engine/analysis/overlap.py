"""Measure how many kernels ran at once, and for how long."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import fsum
from typing import Protocol


class Interval(Protocol):
    @property
    def start_us(self) -> float: ...

    @property
    def end_us(self) -> float: ...


@dataclass(frozen=True)
class Overlap:
    span_us: float  # From the first start to the last end.
    busy_us: float  # With one or more running.
    overlap_us: float  # With two or more.

    @property
    def share(self) -> float | None:
        """The share of the busy time in which two or more ran."""
        return self.overlap_us / self.busy_us if self.busy_us else None


def running_counts(intervals: Iterable[Interval]) -> list[tuple[float, int]]:
    """Return each time at which an interval starts or ends, with the number of intervals running from then on."""
    changes: Counter[float] = Counter()
    for interval in intervals:
        # Round to the nanosecond, or an end at 100.7 + 0.2 would overlap an interval that starts at 100.9.
        changes[round(interval.start_us, 3)] += 1
        changes[round(interval.end_us, 3)] -= 1
    times = sorted(changes)
    return list(zip(times, accumulate(changes[time] for time in times), strict=True))


def overlap_of(intervals: Iterable[Interval]) -> Overlap:
    """Return the intervals' span, and how long at least one, and at least two, were running."""
    counts = running_counts(intervals)
    segments = [(end - start, running) for (start, running), (end, _) in pairwise(counts)]
    return Overlap(
        span_us=counts[-1][0] - counts[0][0] if counts else 0.0,
        busy_us=fsum(length for length, running in segments if running >= 1),
        overlap_us=fsum(length for length, running in segments if running >= 2),
    )
