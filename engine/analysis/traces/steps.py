"""Time each of a trace's steps, and find those that are much longer or shorter than the rest."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import median

from .coverage import Coverage
from .events import BEFORE_FIRST_STEP, Trace

MIN_STEPS_COMPARED = 3  # Of two steps that differ, neither is the odd one.
# Iglewicz and Hoaglin's rule: an outlier's modified z-score, 0.6745 × deviation / median deviation, exceeds 3.5.
_OUTLIER_DEVIATIONS = 3.5 / 0.6745
_MIN_OUTLIER_SHARE = 0.1  # Of the median step. Steps that barely vary would otherwise make an outlier of any jitter.


@dataclass(frozen=True)
class StepTime:
    step: str
    start_us: float  # From the start of the whole trace's window.
    duration_us: float
    busy_us: float  # With something running on at least one GPU.
    kernels: int  # Those that started in it.
    over_median: float | None  # Its duration over the median step's. None for the time before the first step.
    outlier: bool

    @property
    def idle_us(self) -> float:
        return max(round(self.duration_us - self.busy_us, 3), 0.0)


def step_times(trace: Trace) -> tuple[StepTime, ...]:
    """Return every step of the whole trace, even if `trace` is only one of them."""
    whole = trace.whole or trace
    if not whole.step_windows:
        return ()
    durations_us = [window.duration_us for step, window in whole.step_windows.items() if step != BEFORE_FIRST_STEP]
    median_us = median(durations_us)
    median_deviation_us = median(abs(duration_us - median_us) for duration_us in durations_us)
    tolerance_us = max(_OUTLIER_DEVIATIONS * median_deviation_us, _MIN_OUTLIER_SHARE * median_us)
    can_compare = len(durations_us) >= MIN_STEPS_COMPARED

    busy = Coverage(whole.events)
    starts_us = [event.start_us for event in whole.events if event.kind == "kernel"]
    last_step = whole.steps[-1]
    times = []
    for step, window in whole.step_windows.items():
        is_compared = step != BEFORE_FIRST_STEP and median_us > 0
        started_by_end = len(starts_us) if step == last_step else bisect_left(starts_us, window.end_us)
        times.append(
            StepTime(
                step=step,
                start_us=round(window.start_us - whole.window.start_us, 3),
                duration_us=window.duration_us,
                busy_us=round(busy.within_us(window), 3),
                kernels=started_by_end - bisect_left(starts_us, window.start_us),
                over_median=window.duration_us / median_us if is_compared else None,
                outlier=is_compared and can_compare and abs(window.duration_us - median_us) > tolerance_us,
            )
        )
    return tuple(times)
