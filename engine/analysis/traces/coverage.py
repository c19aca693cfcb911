"""The time that a set of intervals covers, which can be asked for any part of a trace in logarithmic time."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise

from ..overlap import Interval, running_counts
from .events import TimeWindow


class Coverage:
    """The times at which at least `depth` of some intervals were running."""

    def __init__(self, intervals: Iterable[Interval], depth: int = 1) -> None:
        changes = pairwise(running_counts(intervals))
        self.windows = [TimeWindow(start_us, end_us) for (start_us, count), (end_us, _) in changes if count >= depth]
        self._starts_us = [window.start_us for window in self.windows]
        self._totals_us = list(accumulate((window.end_us - window.start_us for window in self.windows), initial=0.0))

    @property
    def total_us(self) -> float:
        return self._totals_us[-1]

    def within_us(self, window: TimeWindow) -> float:
        """Return how much of `window` is covered."""
        return self._before_us(window.end_us) - self._before_us(window.start_us)

    def _before_us(self, time_us: float) -> float:
        started = bisect_right(self._starts_us, time_us)
        unfinished_us = max(self.windows[started - 1].end_us - time_us, 0.0) if started else 0.0
        return self._totals_us[started] - unfinished_us
