"""Follows the engine's activities, and takes the GPU for itself during those that measure time."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lanework.engine.activity import Activity, observing
from lanework.engine.runs.run import Run, ScheduleResult

if TYPE_CHECKING:
    import torch

# With True, lets other workers use the GPU. With False, waits until they have stopped.
ShareGpu = Callable[[bool], None]

# These time the step, or tune it by timing.
EXCLUSIVE_ACTIVITIES = frozenset(
    {Activity.PLANNING, Activity.SEARCHING, Activity.CHOOSING_ALGORITHMS, Activity.TIMING, Activity.TRACING}
)
_IDLE_PROBE_S = 4e-4  # A kernel that returns sooner than this did not wait for another process's time slice.
_IDLE_PROBES = 3
_MAX_WAIT_FOR_IDLE_S = 0.5


def sharing_unless_timing(share: ShareGpu) -> AbstractContextManager[None]:
    """Return a context in which `accelerate` has the GPU to itself whenever it measures time."""
    return observing(lambda activity, _: share(activity not in EXCLUSIVE_ACTIVITIES))


def wait_until_idle(device: "torch.device") -> bool:
    """Wait briefly for the work that suspended processes had queued, and return whether it has ended."""
    import torch

    deadline = time.perf_counter() + _MAX_WAIT_FOR_IDLE_S
    probe = torch.empty(1, device=device)
    quick_probes = 0
    while quick_probes < _IDLE_PROBES and time.perf_counter() < deadline:
        time.sleep(_IDLE_PROBE_S)  # Another process's time slice can only begin while this one leaves the GPU idle.
        started = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize(device)
        quick_probes = quick_probes + 1 if time.perf_counter() - started < _IDLE_PROBE_S else 0
    return quick_probes == _IDLE_PROBES


@dataclass(frozen=True)
class _Wait:
    started: float
    duration_s: float


class GpuSharing:
    """An activity observer for `run_experiment`. It also takes its waits for the GPU out of the set-up times."""

    def __init__(self, share: ShareGpu, clock: Callable[[], float] = time.perf_counter) -> None:
        self._share = share
        self._clock = clock
        self._waits: list[_Wait] = []
        self._is_compiling = False
        self._is_searching = False
        self._compile_ended = 0.0
        self._waited_s: dict[str, float] = {}  # By schedule.

    def __call__(self, activity: Activity, description: str) -> None:
        now = self._clock()
        if activity in (Activity.PLANNING, Activity.SEARCHING):
            self._is_compiling = True
            self._is_searching |= activity is Activity.SEARCHING
        elif activity is Activity.TIMING and self._is_compiling:  # A schedule is timed as soon as it is compiled.
            self._is_compiling = self._is_searching = False
            self._compile_ended = now
        # A search captures and checks some of its candidates, and then goes on timing without a new announcement.
        self._share(activity not in EXCLUSIVE_ACTIVITIES and not self._is_searching)
        self._waits.append(_Wait(started=now, duration_s=self._clock() - now))

    def without_waits(self, run: Run) -> Run:
        """Return the Run with corrected set-up times. Call this for every partial Run, as each adds a schedule.

        The baselines need no correction, since the engine announces nothing while it times their set-up.
        """
        return run.model_copy(update={"results": tuple(map(self._correct, run.results))})

    def _correct(self, result: ScheduleResult) -> ScheduleResult:
        if result.setup_s is None:
            return result
        if result.schedule not in self._waited_s:
            setup_started = self._compile_ended - result.setup_s
            waits = [wait for wait in self._waits if setup_started <= wait.started < self._compile_ended]
            self._waited_s[result.schedule] = sum(wait.duration_s for wait in waits)
        return result.model_copy(update={"setup_s": result.setup_s - self._waited_s[result.schedule]})
