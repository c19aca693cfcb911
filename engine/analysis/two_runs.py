"""Test whether run B is slower than run A beyond noise. Their rounds are not paired, so this uses Welch's interval."""

import math
from dataclasses import dataclass
from statistics import variance

from ..errors import InputError
from ..runs.run import Run, ScheduleResult
from .speedup import reasons_to_distrust, samples_per_second


@dataclass(frozen=True)
class Change:
    """One schedule in both runs. `ratio` is B's time per sample divided by A's, so above 1 is slower."""

    schedule: str
    ratio: float
    interval: tuple[float, float] | None  # 95% confidence. None if either run ended before its timing rounds.

    def slower_by_more_than(self, percent: float) -> bool:
        return self.interval is not None and self.interval[0] > 1 + percent / 100 + 1e-9

    @property
    def clearly_faster(self) -> bool:
        return self.interval is not None and self.interval[1] < 1 - 1e-9


def changes(first: Run, second: Run) -> list[Change]:
    """Return the change in each schedule that both runs have."""
    found = []
    for before in first.results:
        after = second.result(before.schedule)
        if after is None:
            continue
        ratio = samples_per_second(first, before) / samples_per_second(second, after)
        margin = _margin(before, after)
        interval = None if margin is None else (ratio / margin, ratio * margin)
        found.append(Change(before.schedule, ratio, interval))
    return found


def regressions(first: Run, second: Run, percent: float) -> list[Change]:
    """Return the schedules that are more than `percent` slower in the second run, beyond noise.

    Raises InputError if the runs cannot show that, since a CI check must not pass without evidence.
    """
    for name, run in {"A": first, "B": second}.items():
        if run.status != "complete":
            raise InputError(
                f"Cannot tell whether B is slower: {name} is marked as {' and '.join(reasons_to_distrust(run))}."
            )
    timed = [change for change in changes(first, second) if change.interval]
    if not timed:
        raise InputError("Cannot tell whether B is slower: no schedule was timed in both runs.")
    slower = [change for change in timed if change.slower_by_more_than(percent)]
    if slower and second.disturbed:
        raise InputError("Cannot tell whether B is slower: other programs disturbed its timing. Run it again.")
    return slower


def _margin(first: ScheduleResult, second: ScheduleResult) -> float | None:
    """Return the factor by which the true ratio may differ from the measured one."""
    from scipy.special import stdtrit  # It is slow to import, and most pages never need it.

    samples = [first.rounds_ms, second.rounds_ms]
    if min(map(len, samples)) < 2:
        return None
    squared_errors = [variance(map(math.log, sample)) / len(sample) for sample in samples]
    total = sum(squared_errors)
    if not total:
        return 1.0
    # The Welch-Satterthwaite equation.
    degrees_of_freedom = 1 / sum(
        (error / total) ** 2 / (len(sample) - 1) for error, sample in zip(squared_errors, samples, strict=True)
    )
    log_margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(total)
    return math.exp(min(log_margin, 50))  # The cap prevents an overflow.
