"""Times a profiled script's own steps."""

import time
from collections.abc import Generator

from ...device.hardware import synchronize
from ..script.hooks import ScriptHooks
from ..script.pace import Pace, SpanTimer, StepClock, pace_of

_MAX_TIMED_STEPS = 60
_MIN_STEPS_BEFORE_DEADLINE = 8
_TIMING_BUDGET_S = 10.0


class StepTimer:
    def __init__(self, hooks: ScriptHooks) -> None:
        self._hooks = hooks
        self._device = hooks.device
        self._loader = SpanTimer()
        self._clock = StepClock(self._device, self._loader)

    @property
    def step_count(self) -> int:
        return self._clock.interval_count

    def time_steps(self, count: int = _MAX_TIMED_STEPS) -> Generator[None, bool, None]:
        """Each `yield` lets the script take a step, and returns whether its updates were the usual ones."""
        deadline = time.perf_counter() + _TIMING_BUDGET_S
        self._clock.mark()
        with self._hooks.around_parts(self._loader.around_loader):
            while self.step_count < count:
                if self.step_count >= _MIN_STEPS_BEFORE_DEADLINE and time.perf_counter() > deadline:
                    break
                self._clock.mark(is_regular=(yield))

    def pace(self) -> Pace:
        synchronize(self._device)
        return pace_of(self._clock.steps())
