"""Detects whether other programs used the cores that a CPU run needed.

That does more than add noise. An operation that is spread over all cores waits for its slowest thread, so the
serial schedule suffers most, and the parallel schedules show a speedup that they do not have.
"""

import os
import time
from contextlib import suppress

import psutil

_TOLERATED_CORES = 0.25


class CpuWatch:
    """Measures other programs' CPU use from the moment that it is created."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._others_s = _others_busy_s()

    def note(self, cores_needed: int) -> str | None:
        """Return a warning if other programs have used more cores than the run left free."""
        busy_cores = (_others_busy_s() - self._others_s) / (time.perf_counter() - self._started)
        spare_cores = max((psutil.cpu_count() or cores_needed) - cores_needed, 0)
        if busy_cores <= spare_cores + _TOLERATED_CORES:
            return None
        return (
            f"Other programs kept {busy_cores:.1f} cores busy during the timing. That slows some schedules far more "
            "than others, so these times are unreliable. Run again on a quiet machine."
        )


def _others_busy_s() -> float:
    """Return the machine's total CPU time, less that of this process, its children and the other ranks."""
    machine = psutil.cpu_times()
    rank_s = time.process_time()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            times = child.cpu_times()
            rank_s += times.user + times.system
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each is assumed to use as much as this one.
    return machine.user + machine.system + getattr(machine, "nice", 0.0) - rank_s * local_ranks
