"""Runs jobs in processes of their own, a few at a time. While one has its turn, all the others are suspended.

    job 1   ── compile ──┤ turn ├── check ···──┤ turn │
    job 2   ── compile ──········──────┤ turn ├········── check ──
    job 3                                                ── compile ──

A turn that needs only the GPU, such as a search, leaves running the jobs that are importing or compiling.
Unlike in `phases`, no job waits for another's compiling, and a job that crashes or hangs takes no other with it.
"""

import faulthandler
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import util
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, TypeVar

import psutil

from ..process_signals import signal_each
from .turns import JobState, TurnMessage, Turns

Result = TypeVar("Result")

_START_METHOD = "spawn"  # A forked process cannot use CUDA.
_POLL_S = 0.25
_LOG_TAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class PoolJob(Generic[Result]):
    function: Callable[[Turns], Result]  # It must be picklable, and so must its result.
    memory_gib: float


@dataclass(frozen=True)
class PoolLimits:
    processes: int
    memory_gib: float  # A job that needs this much or more runs alone.
    job_s: float = 900.0  # Not counting the time for which it is suspended.
    turn_s: float = 180.0


@dataclass(frozen=True)
class Death:
    """Why a job gave no result."""

    cause: str
    log_tail: str


@dataclass(frozen=True)
class EndedJob(Generic[Result]):
    job: PoolJob[Result]
    outcome: Result | Death
    most_neighbours: int  # How many other jobs were under way beside it, at most.


@dataclass(eq=False)
class _Worker(Generic[Result]):
    job: PoolJob[Result]
    process: BaseProcess
    connection: Connection
    state: JobState
    log: Path
    started_s: float = field(default_factory=time.perf_counter)
    most_neighbours: int = 0

    def suspend(self) -> list[psutil.Process]:
        """Suspend the process and its compilers, and return them. It goes first, so that it starts no more."""
        tree = []
        with suppress(psutil.NoSuchProcess):
            tree.append(psutil.Process(self.process.pid))
            tree[0].suspend()
            tree += tree[0].children(recursive=True)
        signal_each(psutil.Process.suspend, tree[1:])
        return tree

    def kill(self) -> None:
        if self.process.is_alive():
            signal_each(psutil.Process.kill, self.suspend())
        self.process.join()
        self.connection.close()

    def death(self, cause: str) -> Death:
        return Death(cause, self.log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:])


class ProcessPool(Generic[Result]):
    def __init__(self, limits: PoolLimits) -> None:
        self._limits = limits
        self._waiting: deque[PoolJob[Result]] = deque()
        self._workers: list[_Worker[Result]] = []

    def submit(self, job: PoolJob[Result]) -> None:
        self._waiting.append(job)

    def run(self, on_end: Callable[[EndedJob[Result]], None]) -> None:
        """Run all jobs, including those that `on_end` submits. However this ends, it leaves no process behind."""
        with TemporaryDirectory(prefix="lanework-") as folder:
            try:
                while self._waiting or self._workers:
                    self._start_what_fits(Path(folder))
                    wait([worker.connection for worker in self._workers], _POLL_S)
                    for worker in list(self._workers):
                        if (outcome := self._serve(worker)) is not None:
                            on_end(EndedJob(worker.job, outcome, worker.most_neighbours))
            finally:
                while self._workers:
                    self._workers.pop().kill()

    def _start_what_fits(self, folder: Path) -> None:
        for job in list(self._waiting):
            memory_gib = job.memory_gib + sum(worker.job.memory_gib for worker in self._workers)
            if not self._workers or (
                len(self._workers) < self._limits.processes and memory_gib <= self._limits.memory_gib
            ):
                self._waiting.remove(job)
                self._workers.append(_start(job, folder))
        for worker in self._workers:
            worker.most_neighbours = max(worker.most_neighbours, len(self._workers) - 1)

    def _serve(self, worker: _Worker[Result]) -> Result | Death | None:
        """Answer a worker. If it has ended, remove it and return its outcome."""
        running_s = time.perf_counter() - worker.started_s - worker.state.suspended_s
        if not worker.connection.poll() and worker.process.is_alive() and running_s < self._limits.job_s:
            return None
        message = self._receive(worker, 0.0, f"it had not ended after {self._limits.job_s:.0f} s")
        if message in (TurnMessage.WANTS_MACHINE, TurnMessage.WANTS_GPU):
            others = [other for other in self._workers if other is not worker]
            with _suspending(others, gpu_only=message is TurnMessage.WANTS_GPU):
                with suppress(OSError):  # If it has died, the next line finds out.
                    worker.connection.send(TurnMessage.HAS_TURN)
                limit_s = self._limits.turn_s
                message = self._receive(worker, limit_s, f"it kept the device to itself for over {limit_s:.0f} s")
        return None if isinstance(message, TurnMessage) else message

    def _receive(self, worker: _Worker[Result], timeout_s: float, if_late: str) -> TurnMessage | Result | Death:
        """Return the worker's next message. Unless that is about a turn, the worker has been removed."""
        deadline_s = time.perf_counter() + timeout_s
        while not worker.connection.poll(_POLL_S) and worker.process.is_alive() and time.perf_counter() < deadline_s:
            pass  # Its own children may hold the connection open after it has died.
        message: TurnMessage | Result | None = None
        is_late = not worker.connection.poll() and worker.process.is_alive()
        if worker.connection.poll():
            try:
                message = worker.connection.recv()
            except (EOFError, OSError):
                worker.process.join(1.0)  # It is exiting, and its own exit code says why.
        if isinstance(message, TurnMessage):
            return message
        worker.kill()
        self._workers.remove(worker)
        if message is not None:
            return message
        return worker.death(
            f"It was stopped, because {if_late}." if is_late else _describe_exit(worker.process.exitcode)
        )


def _start(job: PoolJob[Result], folder: Path) -> _Worker[Result]:
    context: SpawnContext = multiprocessing.get_context(_START_METHOD)  # type: ignore[assignment]
    ours, theirs = context.Pipe()
    state = context.RawValue(JobState)
    log = folder / f"{time.perf_counter_ns()}.log"
    log.touch()
    process = context.Process(target=_work, args=(job.function, theirs, state, log))
    process.start()
    theirs.close()
    return _Worker(job, process, ours, state, log)


def _work(function: Callable[[Turns], object], connection: Connection, state: JobState, log: Path) -> None:
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)
    result = function(Turns(connection, state))
    util._run_finalizers()  # type: ignore[attr-defined]  # Or Python would warn that libraries' locks had leaked.
    connection.send(result)
    with suppress(EOFError):
        connection.recv()  # The pool kills it, which is quicker than an exit, and ends its compilers too.


@contextmanager
def _suspending(workers: Sequence[_Worker[Result]], *, gpu_only: bool) -> Iterator[None]:
    started_s = time.perf_counter()
    for worker in workers:
        worker.state.is_gpu_taken = True
    suspended = [worker for worker in workers if not (gpu_only and worker.state.is_host_only)]
    processes: list[psutil.Process] = []
    try:
        for worker in suspended:
            processes += worker.suspend()
        yield
    finally:
        for worker in suspended:
            worker.state.suspended_s += time.perf_counter() - started_s
        for worker in workers:
            worker.state.is_gpu_taken = False
        signal_each(psutil.Process.resume, processes)


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"Its process was ended by {signal.Signals(-exit_code).name}."
    return f"Its process exited with status {exit_code}."
