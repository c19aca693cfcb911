"""Processes that work one at a time, except in phases that they all share."""

import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.context import SpawnContext
from multiprocessing.process import BaseProcess
from threading import BrokenBarrierError

from filelock import FileLock

from lanework.engine.runs import folders


class Phases:
    """Give each process a copy. None works alone while another is in a shared phase, however early some end."""

    def __init__(self, context: SpawnContext, processes: int) -> None:
        self._alone, self._meeting = context.Lock(), context.Barrier(processes)
        self._working = context.Value("i", processes)
        self._sharing = False

    def begin(self) -> None:
        self._alone.acquire()

    def share(self, sharing: bool) -> None:
        """Enter a shared phase, or leave it and wait until this process may work alone."""
        if sharing == self._sharing:
            return
        self._sharing = sharing
        if sharing:
            self._alone.release()
        self._meeting.wait()
        if not sharing:
            self._alone.acquire()

    def end(self) -> None:
        """Returns once all have ended. Until then it attends each meeting, as the others wait for it there."""
        if not self._sharing:
            self._alone.release()
        with self._working.get_lock():
            self._working.value -= 1
            if not self._working.value:
                self._meeting.abort()
        with suppress(BrokenBarrierError):
            while True:
                self._meeting.wait()


@dataclass(frozen=True)
class Ending:
    exit_status: int
    cut_short: str | None = None


def how_many_fit(device: str, mib_each: float, cores_each: float) -> int:
    """Of jobs that each need so much of the GPU's memory, and so many cores to compile with. At least one."""
    from lanework.engine.device.hardware import choose_device, describe_device

    memory_mib = describe_device(choose_device(device)).memory_mib or math.inf
    return max(int(min((os.cpu_count() or 1) / cores_each, memory_mib / mib_each)), 1)


def run_in_phases(work: Callable[..., None], every: Sequence[Sequence[object]]) -> Ending:
    """A process for each set of arguments, which also gets the Phases. Meanwhile no other job has the device."""
    context = multiprocessing.get_context("spawn")
    phases = Phases(context, len(every))
    workers = [context.Process(target=work, args=(*arguments, phases)) for arguments in every]
    folders.home().mkdir(parents=True, exist_ok=True)
    with FileLock(folders.device_lock()):
        try:
            for worker in workers:
                worker.start()
            while (alive := [worker.sentinel for worker in workers if worker.is_alive()]) and not _any_killed(workers):
                wait(alive)
            if _any_killed(workers):
                return Ending(1, "A network's process was killed, which the system does when memory runs out.")
            return Ending(max(worker.exitcode or 0 for worker in workers))
        except KeyboardInterrupt:
            return Ending(130, "The benchmark was cancelled.")
        finally:
            for worker in filter(lambda worker: worker.pid, workers):
                worker.kill()
                worker.join()


def _any_killed(workers: Sequence[BaseProcess]) -> bool:
    """A killed worker may hold the lock for working alone, on which the others would wait for ever."""
    return any((worker.exitcode or 0) < 0 for worker in workers)
