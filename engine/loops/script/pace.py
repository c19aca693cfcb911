"""Times the script's own steps."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from ...device.hardware import synchronize
from .hooks import StepPart

MIN_TIMED_STEPS = 2

_OUTLIER_FACTOR = 3.0  # Times the median step, with waits for data left out.


class SpanTimer:
    """Adds up the outermost of nested spans. If it has a device, each span starts and ends by waiting for it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.total_ms = 0.0
        self.span_count = 0
        self._device = device
        self._depth = 0
        self._started_ms = 0.0

    def enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.span_count += 1
            self._started_ms = self._now_ms()

    def leave(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.total_ms += self._now_ms() - self._started_ms

    @contextmanager
    def span(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def around_loader(self, part: StepPart) -> AbstractContextManager[None]:
        """Given to `ScriptHooks.around_parts`, this times the waits for data."""
        return self.span() if part == "loader" else nullcontext()

    def _now_ms(self) -> float:
        if self._device:
            synchronize(self._device)
        return time.perf_counter() * 1e3


@dataclass(frozen=True)
class Pace:
    steps_ms: tuple[float, ...]
    data_wait_ms: float | None  # None without a DataLoader.
    outliers: int  # The steps left out, such as those with an evaluation in them.
    outliers_share: float  # Of the time of all the steps.

    @property
    def step_ms(self) -> float:
        """The mean, not the median, since a loader's waits come in bursts."""
        return fmean(self.steps_ms)


@dataclass(frozen=True)
class TimedStep:
    step_ms: float
    wait_ms: float | None  # For a DataLoader, if the script has one.
    is_regular: bool  # False if any of its marks said so.


class _Mark(NamedTuple):
    time: Any  # A CUDA event, or on a CPU the clock's reading.
    waited_ms: float  # In all, so far.
    is_regular: bool


class StepClock:
    """Times steps without ever waiting for the GPU, so that the script runs as far ahead of it as it would alone."""

    def __init__(self, device: torch.device, loader: SpanTimer, capacity: int | None = None) -> None:
        """`loader` times the waits for data. With a `capacity`, only so many of the latest marks are kept."""
        self._device = device
        self._loader = loader
        self._marks: deque[_Mark] = deque(maxlen=capacity)

    @property
    def interval_count(self) -> int:
        return max(len(self._marks) - 1, 0)

    def mark(self, *, is_regular: bool = True) -> None:
        """Note the time. `is_regular` describes what has happened since the last mark."""
        now: Any
        if self._device.type != "cuda":
            now = time.perf_counter()
        else:
            now = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        self._marks.append(_Mark(now, self._loader.total_ms, is_regular))

    def steps(self, marks_per_step: int = 1) -> list[TimedStep]:
        """Return the steps that the device has finished, counting back from the last of those."""
        marks = list(self._marks)
        while marks and self._device.type == "cuda" and not marks[-1].time.query():
            marks.pop()
        steps = []
        for first, last in pairwise(range((len(marks) - 1) % marks_per_step, len(marks), marks_per_step)):
            start, end = marks[first], marks[last]
            step_ms = (
                start.time.elapsed_time(end.time) if self._device.type == "cuda" else (end.time - start.time) * 1e3
            )
            wait_ms = min(end.waited_ms - start.waited_ms, step_ms) if self._loader.span_count else None
            steps.append(TimedStep(step_ms, wait_ms, all(mark.is_regular for mark in marks[first + 1 : last + 1])))
        return steps


def pace_of(steps: Sequence[TimedStep]) -> Pace:
    """Summarise the later half of the steps. The first ones use up what a loader read ahead during a pause."""
    later = steps[max(min(len(steps) // 2, len(steps) - MIN_TIMED_STEPS), 0) :]

    def work_ms(step: TimedStep) -> float:
        return step.step_ms - (step.wait_ms or 0.0)

    regular = [step for step in later if step.is_regular] or later
    limit_ms = _OUTLIER_FACTOR * median(map(work_ms, regular))
    usual = [step for step in regular if work_ms(step) <= limit_ms]
    usual_ms = tuple(step.step_ms for step in usual)
    waits_ms = [step.wait_ms for step in usual if step.wait_ms is not None]
    return Pace(
        usual_ms,
        data_wait_ms=fmean(waits_ms) if waits_ms else None,
        outliers=len(later) - len(usual),
        outliers_share=1 - sum(usual_ms) / sum(step.step_ms for step in later),
    )
