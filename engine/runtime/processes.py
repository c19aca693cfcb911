"""A Plan on forked processes over shared memory, one a lane and one core each.

Threads share Python's interpreter lock, and a dozen of them running short operations mostly wait for it.
"""

import mmap
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import defaultdict
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Semaphore
from typing import NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import RunError, UnavailableError, first_line
from ..planning.graph import Graph, buffer_users, tasks_of
from ..planning.plan import Plan
from ..tape.tape import Tape
from .buffers import Buffers
from .executor import Executor, LaunchHook

_PATIENCE_S = 0.2  # How often a lane's process looks whether its parent still lives.
_MESSAGE_BYTES = 512


class ProcessExecutor(Executor):
    """Lane 0 is this process. Raises UnavailableError where there is no fork, or too little shared memory."""

    cores_per_lane = 1  # OpenMP's threads do not survive a fork.

    def __init__(self, tape: Tape, graph: Graph, plan: Plan, before_launch: LaunchHook | None = None) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise UnavailableError("this system cannot fork")
        context = multiprocessing.get_context("fork")
        self._tape, self._hook, self._parent = tape, before_launch, os.getpid()
        self._lanes = [[launch for launch in plan.launches if launch.lane == n] for n in range(plan.lanes)]
        self._lane_of = {launch.operation: launch.lane for launch in plan.launches}
        self._draws_random = {index for index, task in enumerate(tasks_of(graph)) if task.draws_random}
        self._waiters: dict[int, list[int]] = defaultdict(list)
        for launch in plan.launches:
            for other in launch.waits:
                self._waiters[other].append(launch.lane)
        # One lane's waits on another come in that lane's order, so a counter for each pair is enough.
        pairs = {(self._lane_of[other], lane) for other, lanes in self._waiters.items() for lane in lanes}
        try:
            for storage in tape.persistent.values():
                storage.share_memory_()
            self._progress = {pair: context.Semaphore(0) for pair in pairs}
            self._starts, self._ends = [context.Semaphore(0) for _ in self._lanes[1:]], context.Semaphore(0)
        except (RuntimeError, OSError) as error:
            raise UnavailableError(f"memory cannot be shared: {first_line(error)}") from error
        self._buffers = Buffers(
            tape, {b: _shared(tape.buffer_bytes[b]).untyped_storage() for b in self._crossing(graph)}
        )
        self._random_state = _shared(len(torch.get_rng_state()))
        self._spans_ns = _shared(16 * len(tape.operations)).numpy().view(np.int64).reshape(-1, 2)
        self._message = mmap.mmap(-1, _MESSAGE_BYTES)
        self._workers: list[BaseProcess] = []
        self._dead_lane: int | None = None
        with self.on_its_cores(), warnings.catch_warnings():
            # A worker runs only PyTorch's operators, as a DataLoader's does, and takes no other thread's lock.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            for lane in range(1, plan.lanes):
                self._workers.append(context.Process(target=self._serve, args=(lane,), daemon=True))
                self._workers[-1].start()
        self._watcher = threading.Thread(target=self._watch_workers, name="lanes", daemon=True)
        self._watcher.start()

    @property
    def spans_ns(self) -> list[tuple[int, int]]:
        return [(start, end) for start, end in self._spans_ns.tolist()]

    def step(self) -> None:
        if self._draws_random:
            self._random_state.copy_(torch.get_rng_state())
        with self.on_its_cores():
            for start in self._starts:
                start.release()
            self._run_lane(0)
            for _ in self._workers:
                self._await(self._ends)
        if self._draws_random:
            torch.set_rng_state(self._random_state)
        self.outputs = self._buffers.take_outputs()

    def close(self) -> None:
        super().close()
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()
        self._watcher.join()

    def _crossing(self, graph: Graph) -> list[int]:
        """The buffers that one process makes and another uses."""
        users = buffer_users(graph)
        return [
            buffer
            for operation in self._tape.operations
            for buffer in operation.allocates
            if buffer in graph.graph["kept"] or len({self._lane_of[user] for user in users[buffer]}) > 1
        ]

    def _serve(self, lane: int) -> NoReturn:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
        threading.Thread(target=self._watch_parent, daemon=True).start()
        try:
            while True:
                self._await(self._starts[lane - 1])
                self._run_lane(lane)
                self._buffers.drop_private()
                self._ends.release()
        except Exception as error:  # noqa: BLE001 - only the parent can show it.
            text = f"{type(error).__name__}: {first_line(error)}".encode()[:_MESSAGE_BYTES]
            self._message[: len(text)] = text
        finally:
            os._exit(1)

    def _run_lane(self, lane: int) -> None:
        for launch in self._lanes[lane]:
            for other in launch.waits:
                self._await(self._progress[self._lane_of[other], lane])
            self._buffers.free(launch.frees)
            if self._hook:
                self._hook(launch)
            draws = launch.operation in self._draws_random  # The graph runs those one at a time.
            if draws:
                torch.set_rng_state(self._random_state)
            start_ns = time.perf_counter_ns()
            self._buffers.run(self._tape.operations[launch.operation])
            self._spans_ns[launch.operation] = start_ns, time.perf_counter_ns()
            if draws:
                self._random_state.copy_(torch.get_rng_state())
            for waiter in self._waiters.get(launch.operation, ()):
                self._progress[lane, waiter].release()

    def _await(self, semaphore: Semaphore) -> None:
        """Without a timeout, which macOS would serve by polling every millisecond. Threads watch for deaths instead."""
        if self._dead_lane is None:
            semaphore.acquire()
        if self._dead_lane is not None:
            cause = self._message[:].rstrip(b"\0").decode(errors="replace") or "it was killed"
            raise RunError(f"The process of lane {self._dead_lane} ended: {cause}.")

    def _watch_workers(self) -> None:
        """When one ends, wake lane 0 wherever it waits."""
        sentinels = [worker.sentinel for worker in self._workers]
        if sentinels:
            self._dead_lane = sentinels.index(cast(int, wait(sentinels)[0])) + 1
            for semaphore in (self._ends, *(one for (_, waiter), one in self._progress.items() if waiter == 0)):
                semaphore.release()

    def _watch_parent(self) -> NoReturn:
        while os.getppid() == self._parent:
            time.sleep(_PATIENCE_S)
        os._exit(1)


def _shared(size: int) -> Tensor:
    """Bytes that forked processes see too."""
    return torch.frombuffer(mmap.mmap(-1, max(size, 1)), dtype=torch.uint8)
