"""Times the script's own steps."""

import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch

from ...device.hardware import synchronize
from .hooks import ScriptHooks, StepPart

MIN_TIMED_STEPS = 2

_MAX_TIMED_STEPS = 60
_MIN_STEPS_BEFORE_DEADLINE = 8
_TIMING_BUDGET_S = 10.0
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


class StepTimer:
    """Times steps without ever waiting for the GPU, so that the script runs as far ahead of it as it would alone."""

    def __init__(self, hooks: ScriptHooks) -> None:
        self._hooks = hooks
        self._device = hooks.device
        self._step_ends: list[Any] = []  # CUDA events, or on a CPU the clock's readings.
        self._loader = SpanTimer()
        self._waits_ms: list[float] = []
        self._regular: list[bool] = []

    @property
    def step_count(self) -> int:
        return len(self._waits_ms)

    def time_steps(self) -> Generator[None, bool, None]:
        """Each `yield` lets the script take a step, and returns whether its updates were the usual ones."""
        deadline = time.perf_counter() + _TIMING_BUDGET_S
        self._note_step_end()
        with self._hooks.around_parts(self._around):
            while self.step_count < _MAX_TIMED_STEPS:
                if self.step_count >= _MIN_STEPS_BEFORE_DEADLINE and time.perf_counter() > deadline:
                    break
                waited_before_ms = self._loader.total_ms
                self._regular.append((yield))
                self._note_step_end()
                self._waits_ms.append(self._loader.total_ms - waited_before_ms)

    def pace(self) -> Pace:
        """Summarise the later half of the steps. The first ones use up what a loader read ahead during recording."""
        synchronize(self._device)
        first = min(self.step_count // 2, self.step_count - MIN_TIMED_STEPS)
        waits_ms = self._waits_ms[first:]
        steps_ms = [
            start.elapsed_time(end) if self._device.type == "cuda" else (end - start) * 1e3
            for start, end in pairwise(self._step_ends[first:])
        ]
        work_ms = [max(step_ms - wait_ms, 0.0) for step_ms, wait_ms in zip(steps_ms, waits_ms, strict=True)]
        regular = [index for index, is_regular in enumerate(self._regular[first:]) if is_regular]
        regular = regular or list(range(len(steps_ms)))
        limit_ms = _OUTLIER_FACTOR * median(work_ms[index] for index in regular)
        usual = [index for index in regular if work_ms[index] <= limit_ms]
        usual_ms = tuple(steps_ms[index] for index in usual)
        wait_ms = fmean(min(waits_ms[index], steps_ms[index]) for index in usual) if self._loader.span_count else None
        return Pace(
            usual_ms, wait_ms, outliers=len(steps_ms) - len(usual), outliers_share=1 - sum(usual_ms) / sum(steps_ms)
        )

    def _around(self, part: StepPart) -> AbstractContextManager[None]:
        return self._loader.span() if part == "loader" else nullcontext()

    def _note_step_end(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._step_ends.append(event)
        else:
            self._step_ends.append(time.perf_counter())
