"""Worker processes that share a GPU: they set up side by side, and are timed one at a time.

    worker 1   ── compile ──────┤ timed │·······├── check ──┤ timed │·······
    worker 2   ── compile ──····┤·······│ timed ├── check ··┤·······│ timed
                 shared phase    exclusive phase   shared

All workers meet at a barrier between two phases, so nothing is timed while another worker uses the GPU or the cores.
"""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.context import SpawnContext
from multiprocessing.process import BaseProcess
from threading import BrokenBarrierError
from typing import NoReturn

from filelock import FileLock

from lanework.engine.errors import LaneworkError
from lanework.engine.runs import folders

from ..present import terminal

_CANCELLED = 130  # A shell's exit status for Ctrl-C.


class Phases:
    """Coordinates the workers. Each has its own copy, and may end earlier than the others."""

    def __init__(self, context: SpawnContext, worker_count: int) -> None:
        self._exclusive_lock = context.Lock()
        self._barrier = context.Barrier(worker_count)
        self._workers_left = context.Value("i", worker_count)
        self._is_sharing = False

    def begin(self) -> None:
        """Wait for this worker's first turn. Every worker starts in an exclusive phase."""
        self._exclusive_lock.acquire()

    def share(self, sharing: bool) -> None:
        """Enter a shared phase, or leave it and wait until this worker has the GPU to itself."""
        if sharing == self._is_sharing:
            return
        self._is_sharing = sharing
        if sharing:
            self._exclusive_lock.release()
        self._barrier.wait()
        if not sharing:
            self._exclusive_lock.acquire()

    def end(self) -> None:
        """Return once all workers have ended. Until then, keep meeting the others at the barrier."""
        if not self._is_sharing:
            self._exclusive_lock.release()
        with self._workers_left.get_lock():
            self._workers_left.value -= 1
            if not self._workers_left.value:
                self._barrier.abort()
        with suppress(BrokenBarrierError):
            while True:
                self._barrier.wait()


@dataclass(frozen=True)
class GroupOutcome:
    exit_status: int
    abort_message: str | None = None  # Set if the benchmark must not go on to the next group.


def max_parallel_jobs(device: str, mib_per_job: float, cores_per_job: float) -> int:
    """Return how many jobs fit in the GPU's memory and on the host's cores, but at least one."""
    from lanework.engine.device.hardware import choose_device, describe_device

    memory_mib = describe_device(choose_device(device)).memory_mib or math.inf
    return max(int(min((os.cpu_count() or 1) / cores_per_job, memory_mib / mib_per_job)), 1)


def run_in_phases(jobs: Sequence[tuple[str, Callable[[Phases], int]]]) -> GroupOutcome:
    """Run each job in its own process, while holding the device lock.

    A job is a label for error messages, and a picklable function that returns an exit status.
    """
    context = multiprocessing.get_context("spawn")
    phases = Phases(context, len(jobs))
    workers = [context.Process(target=_run_job, args=(label, job, phases)) for label, job in jobs]
    folders.make_folder(folders.home())
    with FileLock(folders.device_lock()):
        try:
            for worker in workers:
                worker.start()
            return _wait_for(workers)
        except KeyboardInterrupt:
            return GroupOutcome(_CANCELLED, "The benchmark was cancelled.")
        finally:
            for worker in workers:
                if worker.pid:
                    worker.kill()
                    worker.join()


def _run_job(label: str, job: Callable[[Phases], int], phases: Phases) -> NoReturn:
    from lanework.engine.experiment.failures import MEASUREMENT_ERRORS, explain

    phases.begin()
    try:
        phases.share(True)
        exit_status = job(phases)
    except MEASUREMENT_ERRORS as error:
        exit_status = error.exit_status if isinstance(error, LaneworkError) else 1
        terminal.say(f"{label}: {explain(error)}", style="red", stderr=True)
    except KeyboardInterrupt:
        exit_status = _CANCELLED
    finally:
        phases.end()
    sys.exit(exit_status)


def _wait_for(workers: Sequence[BaseProcess]) -> GroupOutcome:
    while True:
        running = [worker.sentinel for worker in workers if worker.is_alive()]
        # A killed worker may hold the exclusive lock, for which the others would wait forever.
        if any((worker.exitcode or 0) < 0 for worker in workers):
            return GroupOutcome(1, "A network's process was killed, which the system does when memory runs out.")
        if not running:
            return GroupOutcome(max(worker.exitcode or 0 for worker in workers))
        wait(running)
