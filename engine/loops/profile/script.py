"""Runs a script, and follows it step by step until there is enough to measure.

steps 1–2   3–4                  5–6 (up to 8)   the next 4 to 60
warm up     find the network     record          time the script's own step
"""

import runpy
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from torch import nn

from ...capture.source_lines import call_step
from ...errors import InputError
from ...experiment.listener import Progress
from ...runs.run import Run
from ...spec.schedules import FUSED, ScheduleSpec
from ...spec.settings import Settings
from ...tape.tape import Tape
from ...workloads.user_code import blaming_user
from .blockers import blockers_of
from .hooks import ScriptHooks
from .pace import FEWEST_TIMED, StepTimer, look_at_step
from .profiled_run import Seen, measure_script
from .real_step import RealStep, record_step

_MOST_RECORDINGS = 4
_ALWAYS_ENOUGH = 4 + _MOST_RECORDINGS + FEWEST_TIMED
_MEASURING_FROM = 0.3  # Of the progress bar.


class _Stop(BaseException):
    """No Exception, so that the script's own handlers let it pass."""


def profile_script(
    settings: Settings,
    arguments: Sequence[str] = (),
    progress: Progress = lambda done, doing: None,
    *,
    before_measuring: Callable[[], None] = lambda: None,
    on_outcome: Callable[[Run | Exception], None] = lambda outcome: None,
) -> Run:
    """Run the file `settings.network` as `python` would, and measure one of its steps under each schedule.

    `before_measuring` is called after the script's last step. `on_outcome` gets the Run, or Lanework's own error, if
    that comes while the script is still in its loop. A worker ends the process there, so that no `finally` block of
    the script runs. The worker also protects the user's files; this function does not.
    """
    path = Path(settings.network).resolve()
    follower = _Follower(settings, progress, before_measuring, on_outcome)
    progress(0.0, "waiting for the script's first optimizer step")
    with (
        _script_environment(path, arguments),
        follower.hooks.installed(),
        closing(follower),
        suppress(_Stop),
        blaming_user(f"{path.name} failed"),
    ):
        try:
            call_step(lambda: runpy.run_path(str(path), run_name="__main__"))
        except SystemExit as leaving:
            if leaving.code:
                raise
    return follower.result(path.name)


@contextmanager
def _script_environment(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    """Set `sys.argv` and `sys.path` as `python script.py arguments…` would."""
    argv, import_path = sys.argv, sys.path
    sys.argv = [str(path), *arguments]
    sys.path = [str(path.parent), *import_path]
    try:
        yield
    finally:
        sys.argv, sys.path = argv, import_path


class _Follower:
    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        before_measuring: Callable[[], None],
        on_outcome: Callable[[Run | Exception], None],
    ) -> None:
        self.hooks = ScriptHooks(self._on_step)
        self._settings = settings
        self._progress = progress
        self._before_measuring = before_measuring
        self._on_outcome = on_outcome
        self._following = self._follow()
        self._steps = 0
        self._seen: Seen | None = None
        self._outcome: Run | Exception | None = None

    def close(self) -> None:
        self._following.close()

    def result(self, name: str) -> Run:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._outcome:
            return self._outcome
        if not self._steps:
            raise InputError(
                f"{name} ended without stepping a torch.optim optimizer in its own process, so there is no step to "
                "measure. Give it the arguments that make it train, on one device."
            )
        if not self._seen or len(self._seen.timer.waits_ms) < FEWEST_TIMED:
            raise InputError(
                f"{name} ended too soon, after optimizer step {self._steps}. "
                f"Let it take at least {_ALWAYS_ENOUGH}; Lanework ends it when it has seen enough."
            )
        return self._measure()

    def _on_step(self, new_optimizer: bool) -> None:
        if self._outcome is None:
            try:
                self._advance(new_optimizer)
            except Exception as error:  # noqa: BLE001 - `result` raises it, where the script cannot be blamed for it.
                self._outcome = error
        if self._outcome is not None:
            self._on_outcome(self._outcome)
            raise _Stop

    def _advance(self, new_optimizer: bool) -> None:
        if new_optimizer:
            self.close()
            self._following, self._steps, self._seen = self._follow(), 0, None
        self._steps += 1
        if self._steps <= _ALWAYS_ENOUGH - FEWEST_TIMED:  # Reporting would add to the timed steps.
            self._progress(_MEASURING_FROM * self._steps / _ALWAYS_ENOUGH, "recording and timing the script")
        try:
            next(self._following)
        except StopIteration:
            self._outcome = self._measure()

    def _follow(self) -> Generator[None, None, None]:
        """It starts when the first step has ended, and each `yield` lets the script take another."""
        for schedule in self._settings.schedules:
            ScheduleSpec.parse(schedule).require_device(self.hooks.device.type)
        yield
        looks = [(yield from look_at_step(self.hooks)), (yield from look_at_step(self.hooks))]
        look = min(looks, key=lambda one: (one.samples, one.between_ms))  # The other may hold an evaluation.
        real, twin = yield from self._record_usual_step(look.model)
        graph_breaks = blockers_of(real.recording, twin, self.hooks.parameters)
        self._seen = Seen(look, real, graph_breaks, twin is not None, StepTimer(self.hooks))
        yield from self._seen.timer.time_steps()

    def _record_usual_step(self, model: nn.Module) -> Generator[None, None, tuple[RealStep, Tape | None]]:
        """One whose operators an earlier step had too, with that step's tape. Failing that, the shortest."""
        tapes: dict[tuple[str, ...], Tape] = {}
        shortest, settings = None, self._settings
        fuses = settings.fuse or any(FUSED in ScheduleSpec.parse(name) for name in settings.schedules)
        for _ in range(_MOST_RECORDINGS):
            real = yield from record_step(self.hooks, model, exact=not fuses)
            tape = real.recording.tape
            if (kinds := tuple(operation.kind for operation in tape.operations)) in tapes:
                return real, tapes[kinds]
            if not tapes or len(kinds) < min(map(len, tapes)):
                shortest = real
            tapes[kinds] = tape
        assert shortest
        return shortest, None

    def _measure(self) -> Run:
        assert self._seen
        self._before_measuring()
        return measure_script(
            self._seen,
            self._settings,
            lambda done, doing: self._progress(_MEASURING_FROM + (1 - _MEASURING_FROM) * done, doing),
        )
