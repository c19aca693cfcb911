"""Find what changed from run A to run B. Their rounds are not paired, so the intervals are Welch's."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import variance

from ..errors import InputError
from ..runs.run import Run, ScheduleResult
from .layers import UNMATCHED
from .speedup import reasons_to_distrust, samples_per_second


@dataclass(frozen=True)
class Change:
    """One schedule in both runs. `ratio` is B's time per sample divided by A's, so above 1 is slower."""

    schedule: str
    ratio: float
    interval: tuple[float, float] | None  # 95% confidence, or two predictions' typical error. None if unknown.

    def slower_by_more_than(self, percent: float) -> bool:
        return self.interval is not None and self.interval[0] > 1 + percent / 100 + 1e-9

    @property
    def clearly_faster(self) -> bool:
        return self.interval is not None and self.interval[1] < 1 - 1e-9


@dataclass(frozen=True)
class LayerChange:
    """The total duration of one layer's kernels in both runs. A time is None if that run has no such layer."""

    layer: str
    first_us: float | None
    second_us: float | None  # Scaled to the first run's batch size.

    @property
    def difference_us(self) -> float:
        return (self.second_us or 0.0) - (self.first_us or 0.0)


def changes(first: Run, second: Run) -> list[Change]:
    """Return the change in each schedule that both runs have."""
    pairs = [(before, second.result(before.schedule)) for before in first.results]
    return [change_between(first, before, second, after) for before, after in pairs if after]


def change_between(first: Run, before: ScheduleResult, second: Run, after: ScheduleResult) -> Change:
    """Return the change from a result of the first run to a result of the second, which may be of another schedule."""
    ratio = samples_per_second(first, before) / samples_per_second(second, after)
    margin = _margin(before, after)
    if first.predicted and second.predicted:  # Much of their step times' error is shared, as it is in a speedup.
        margin = 1 + max(first.predicted.speedup_error.median, second.predicted.speedup_error.median)
    return Change(after.schedule, ratio, None if margin is None else (ratio / margin, ratio * margin))


def layer_changes(first: Run, before: ScheduleResult, second: Run, after: ScheduleResult) -> list[LayerChange]:
    """Return the layers of two results' timelines, those whose time per sample changed most first."""
    first_us = _layer_times_us(before, scale=1.0)
    second_us = _layer_times_us(after, scale=first.settings.batch / second.settings.batch)
    found = [LayerChange(layer, first_us.get(layer), second_us.get(layer)) for layer in first_us | second_us]
    return sorted(found, key=lambda change: -abs(change.difference_us))


def regressions(first: Run, second: Run, percent: float) -> list[Change]:
    """Return the schedules that are more than `percent` slower in the second run, beyond noise.

    Raises InputError if the runs cannot show that, since a CI check must not pass without evidence.
    """
    for name, run in {"A": first, "B": second}.items():
        if run.predicted:
            raise InputError(f"Cannot tell whether B is slower: {name} is a prediction. Use `lanework run` for both.")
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


def _layer_times_us(result: ScheduleResult, scale: float) -> dict[str, float]:
    times_us: dict[str, float] = defaultdict(float)
    for kernel in result.timeline or ():
        times_us[kernel.layer or UNMATCHED] += scale * kernel.duration_us
    return dict(times_us)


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
