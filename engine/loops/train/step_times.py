"""Times a script's steps, first as it is and then with its replays."""

import time

import torch

from ...spec.schedules import AUTO
from ...spec.settings import Settings
from ..script.cycle import CycleFinder
from ..script.hooks import Update
from ..script.pace import Pace, SpanTimer, StepClock, pace_of

_EAGER_STEPS = 10
_MIN_EAGER_STEPS = 3  # Once they have taken the time below.
_EAGER_BUDGET_S = 2.0
_MAX_UPDATES_AWAITING_OPTIMIZER = 16  # One that has not stepped by then is no part of a step.
_MAX_EAGER_UPDATES = 96
_UPDATES_KEPT = 512


class StepTimes:
    def __init__(self, device: torch.device, loader: SpanTimer, settings: Settings) -> None:
        self.device = device
        self.is_timing_eager = True
        self.awaits_optimizers = False
        self.update_count = 0
        self._cycles = CycleFinder[tuple[int, object]]()
        self._optimizer_ids: set[int] = set()
        self._eager = StepClock(device, loader)
        self._replayed = StepClock(device, loader, _UPDATES_KEPT)
        self._is_comparable = True
        self._deadline = time.perf_counter() + _EAGER_BUDGET_S
        # A CPU gains little, so a schedule is named there to see the replays work, and not to time them.
        is_trial = device.type == "cpu" and AUTO not in settings.schedules[-1].split("+")
        self._eager_steps = 1 if is_trial else _EAGER_STEPS

    @property
    def updates_per_step(self) -> int:
        return len(self._cycles.cycle) or 1

    @property
    def awaits_first_optimizer(self) -> bool:
        """Whether eager steps are being timed, and all updates so far were made by hand."""
        return self.is_timing_eager and self._optimizer_ids == {id(None)}

    def note_update(self, update: Update, *, is_steady: bool, has_idle_optimizers: bool) -> None:
        """`is_steady` says that Lanework has done no set-up, watching or tracing since the last update."""
        self.update_count += 1
        if self.is_timing_eager:
            self._eager.mark()
            self._cycles.add((id(update.optimizer), update.lines))
            self._optimizer_ids.add(id(update.optimizer))
            self.awaits_optimizers = has_idle_optimizers and self.update_count < _MAX_UPDATES_AWAITING_OPTIMIZER
            self.is_timing_eager = not self._has_timed_eager()
        if not self.is_timing_eager:
            # With another optimizer, a step is no longer the one that was timed eagerly.
            self._is_comparable &= id(update.optimizer) in self._optimizer_ids
            if self._is_comparable:
                self._replayed.mark(is_regular=is_steady)

    def before(self) -> Pace | None:
        steps = self._eager.steps(self.updates_per_step)
        return pace_of(steps) if steps else None

    def after(self) -> Pace | None:
        steps = [step for step in self._replayed.steps(self.updates_per_step) if step.is_regular]
        return pace_of(steps) if steps else None

    def _has_timed_eager(self) -> bool:
        if self.update_count >= _MAX_EAGER_UPDATES:
            return True
        cycles = self._cycles
        has_whole_cycle = {optimizer_id for optimizer_id, _ in cycles.cycle} == self._optimizer_ids
        if self.awaits_optimizers or cycles.updates_in_step or not has_whole_cycle:
            return False
        steps = self._eager.interval_count // self.updates_per_step
        return steps >= self._eager_steps or (steps >= _MIN_EAGER_STEPS and time.perf_counter() > self._deadline)
