"""Is run B slower than run A, beyond noise? Their rounds are not paired, so the interval is Welch's."""

import math
from dataclasses import dataclass
from statistics import variance

from ..errors import InputError
from ..runs.run import Run, ScheduleResult
from .speedup import marks, samples_per_second


@dataclass(frozen=True)
class Change:
    """One schedule in both runs. `ratio` is B's time for a sample over A's, so above 1 is slower."""

    schedule: str
    ratio: float
    interval: tuple[float, float] | None  # 95%. None if either run ended before its timing rounds.

    def slower_by_more_than(self, percent: float) -> bool:
        return self.interval is not None and self.interval[0] > 1 + percent / 100 + 1e-9

    @property
    def clearly_faster(self) -> bool:
        return self.interval is not None and self.interval[1] < 1 - 1e-9


def changes(first: Run, second: Run) -> list[Change]:
    found = []
    for a in first.results:
        if b := second.result(a.schedule):
            ratio, margin = samples_per_second(first, a) / samples_per_second(second, b), _margin(a, b)
            found.append(Change(a.schedule, ratio, None if margin is None else (ratio / margin, ratio * margin)))
    return found


def regressions(first: Run, second: Run, percent: float) -> list[Change]:
    """Raises InputError where there is no telling, since a gate must not pass on runs that show nothing."""
    for name, run in {"A": first, "B": second}.items():
        if run.status != "complete":
            raise InputError(f"Cannot tell whether B is slower: {name} is marked as {' and '.join(marks(run))}.")
    timed = [change for change in changes(first, second) if change.interval]
    if not timed:
        raise InputError("Cannot tell whether B is slower: no schedule was timed in both runs.")
    slower = [change for change in timed if change.slower_by_more_than(percent)]
    if slower and second.disturbed:
        raise InputError("Cannot tell whether B is slower: other programs disturbed its timing. Run it again.")
    return slower


def _margin(a: ScheduleResult, b: ScheduleResult) -> float | None:
    """The factor by which the true ratio may differ from the measured one."""
    from scipy.special import stdtrit  # It takes long to import, and most pages never need it.

    if min(len(a.rounds_ms), len(b.rounds_ms)) < 2:
        return None
    spreads = [(variance(map(math.log, one.rounds_ms)) / len(one.rounds_ms), len(one.rounds_ms)) for one in (a, b)]
    if not (total := sum(spread for spread, _ in spreads)):
        return 1.0
    freedom = 1 / sum((spread / total) ** 2 / (rounds - 1) for spread, rounds in spreads)
    return math.exp(min(float(stdtrit(freedom, 0.975)) * math.sqrt(total), 50))
