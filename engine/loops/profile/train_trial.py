"""Lets a profiled script take some steps as it would under `train`, and times them."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from ...capture.recorder import uncompiled
from ...device.hardware import has_room_for, synchronize
from ...device.torch_private import is_compile_wrapper
from ...runs.run import TrainEstimate
from ...spec.schedules import AUTO
from ...spec.settings import Settings
from ..script.hooks import ScriptHooks
from ..script.pace import MIN_TIMED_STEPS, SpanTimer, StepClock, pace_of
from ..train.script_replays import ScriptReplays

_STEADY_STEPS = 32
_LATEST_STEPS = 16
_MAX_STEPS = 200
_TIMING_BUDGET_S = 10.0  # Of the steps that needed no set-up.


class TrainTrial:
    def __init__(self, hooks: ScriptHooks, settings: Settings) -> None:
        self._hooks = hooks
        self._settings = Settings.parse(network=settings.network, schedules=(AUTO,), fuse=settings.fuse)
        self._loader = SpanTimer()
        self._clock = StepClock(hooks.device, self._loader)
        self._replay_counts: list[int] = []  # Each step's replayed passes, or -1 if it had set-up or odd updates.
        self._replays_optimizer = False
        self._setup_s = 0.0

    def run(self, modules: Sequence[nn.Module]) -> Generator[None, bool, None]:
        """Each `yield` lets the script take a step. `modules` are the outermost that it calls."""
        if not _has_room_for_replays(self._hooks.device):
            return
        replays = ScriptReplays(self._settings)
        with ExitStack() as stack:
            stack.callback(torch.cuda.empty_cache)
            stack.callback(replays.remove)
            stack.enter_context(self._hooks.around_parts(self._loader.around_loader))
            if self._settings.fuse:
                stack.enter_context(uncompiled())
            for module in modules:
                replays.modules.attach(module)
                if self._settings.fuse:  # `train` would stand in for torch.compile.
                    for wrapper in filter(is_compile_wrapper, module.modules()):
                        replays.modules.attach(next(wrapper.children()))
            for optimizer in self._hooks.optimizers:
                replays.add_optimizer(optimizer)
            self._clock.mark()
            steady_s = 0.0
            while len(self._usual_steps()) < _STEADY_STEPS and len(self._replay_counts) < _MAX_STEPS:
                replays_before, started = replays.modules.replays, time.perf_counter()
                is_regular = yield
                self._clock.mark()
                self._replays_optimizer = any(stats.replays for stats in replays.optimizer_stats.values())
                if replays.was_steady() and is_regular:
                    self._replay_counts.append(replays.modules.replays - replays_before)
                    steady_s += time.perf_counter() - started
                else:
                    self._replay_counts.append(-1)
                    self._setup_s = replays.setup_s
                if steady_s > _TIMING_BUDGET_S and len(self._usual_steps()) >= MIN_TIMED_STEPS:
                    break

    def estimate(self, eager_ms: float) -> TrainEstimate | None:
        """Return the step time that `train` would settle at, or None if the script ended before that was seen."""
        usual = self._usual_steps()
        if len(usual) < MIN_TIMED_STEPS:
            return None
        if not (self._replay_counts[usual[-1]] or self._replays_optimizer):  # Any difference in time would be noise.
            return TrainEstimate(step_ms=eager_ms, trial_steps=len(usual), setup_s=self._setup_s, has_replays=False)
        synchronize(self._hooks.device)
        steps = self._clock.steps()
        pace = pace_of([steps[index] for index in usual])
        return TrainEstimate(step_ms=pace.step_ms, trial_steps=len(usual), setup_s=self._setup_s)

    def _usual_steps(self) -> list[int]:
        """Return the steady steps with the most replays. A long run captures the shapes that the others lacked.

        The latest steps say how many that is, since a replay that proves no faster is dropped.
        """
        most = max([0, *self._replay_counts[-_LATEST_STEPS:]])
        return [index for index, count in enumerate(self._replay_counts) if count == most]


def _has_room_for_replays(device: torch.device) -> bool:
    """Return whether the script's memory could double. If the script itself ran out, there would be no profile."""
    return device.type != "cuda" or has_room_for(torch.cuda.max_memory_allocated(device), device)
