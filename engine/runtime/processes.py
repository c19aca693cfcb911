"""Runs a Plan on forked processes over shared memory, with one process and one core for each lane.

Threads share the GIL, and a dozen of them that run short operations spend most of their time waiting for it.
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

_PARENT_CHECK_PERIOD_S = 0.2
_MAX_ERROR_BYTES = 512
_SPAN_BYTES = 16  # A start and an end, as int64.


class ProcessExecutor(Executor):
    """Runs lane 0 in this process, and each other lane in a forked worker.

    Raises UnavailableError if the system cannot fork, or has too little shared memory.
    """

    cores_per_lane = 1  # OpenMP's threads do not survive a fork.

    def __init__(self, tape: Tape, graph: Graph, plan: Plan, before_launch: LaunchHook | None = None) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise UnavailableError("this system cannot fork")
        context = multiprocessing.get_context("fork")
        self._tape = tape
        self._before_launch = before_launch
        self._parent_pid = os.getpid()
        self._lanes = [[launch for launch in plan.launches if launch.lane == lane] for lane in range(plan.lanes)]
        self._lane_of = {launch.operation: launch.lane for launch in plan.launches}
        self._random_operations = {index for index, task in enumerate(tasks_of(graph)) if task.draws_random}
        self._waiting_lanes: dict[int, list[int]] = defaultdict(list)  # By the operation that they wait for.
        lane_pairs = set()
        for launch in plan.launches:
            for dependency in launch.waits:
                self._waiting_lanes[dependency].append(launch.lane)
                lane_pairs.add((self._lane_of[dependency], launch.lane))
        try:
            for storage in tape.persistent.values():
                storage.share_memory_()
            # One lane waits for another's operations in their order, so a semaphore for each pair of lanes is enough.
            self._progress = {pair: context.Semaphore(0) for pair in lane_pairs}
            self._step_starts = [context.Semaphore(0) for _ in self._lanes[1:]]
            self._step_ends = context.Semaphore(0)
        except (RuntimeError, OSError) as error:
            raise UnavailableError(f"memory cannot be shared: {first_line(error)}") from error
        shared_storages = {
            buffer: _shared_bytes(tape.buffer_bytes[buffer]).untyped_storage() for buffer in self._shared_buffers(graph)
        }
        self._buffers = Buffers(tape, static=shared_storages)
        self._random_state = _shared_bytes(len(torch.get_rng_state()))
        self._spans_ns = _shared_bytes(_SPAN_BYTES * len(tape.operations)).numpy().view(np.int64).reshape(-1, 2)
        self._error_text = mmap.mmap(-1, _MAX_ERROR_BYTES)  # A worker that fails writes its error here.
        self._workers: list[BaseProcess] = []
        self._dead_lane: int | None = None
        with self.limited_to_lane_cores(), warnings.catch_warnings():
            # A worker runs only PyTorch's operators, as a DataLoader's does, and takes no other thread's lock.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            for lane in range(1, plan.lanes):
                self._workers.append(context.Process(target=self._worker_main, args=(lane,), daemon=True))
                self._workers[-1].start()
        self._watcher = threading.Thread(target=self._watch_workers, name="lanes", daemon=True)
        self._watcher.start()

    @property
    def spans_ns(self) -> list[tuple[int, int]]:
        """When each operation last started and ended."""
        return [(start, end) for start, end in self._spans_ns.tolist()]

    def step(self) -> None:
        if self._random_operations:
            self._random_state.copy_(torch.get_rng_state())
        with self.limited_to_lane_cores():
            for start in self._step_starts:
                start.release()
            self._run_lane(0)
            for _ in self._workers:
                self._acquire(self._step_ends)
        if self._random_operations:
            torch.set_rng_state(self._random_state)
        self.outputs = self._buffers.take_outputs()

    def close(self) -> None:
        super().close()
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()
        self._watcher.join()

    def _shared_buffers(self, graph: Graph) -> list[int]:
        """Return the allocated buffers that must be in shared memory: outputs, and those that several lanes use."""
        users = buffer_users(graph)
        shared = []
        for operation in self._tape.operations:
            for buffer in operation.allocates:
                if buffer in graph.graph["kept"] or len({self._lane_of[user] for user in users[buffer]}) > 1:
                    shared.append(buffer)
        return shared

    def _worker_main(self, lane: int) -> NoReturn:
        """Run one lane of every step, until the process is killed or an operation fails."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
        threading.Thread(target=self._exit_when_orphaned, daemon=True).start()
        try:
            while True:
                self._acquire(self._step_starts[lane - 1])
                self._run_lane(lane)
                self._buffers.drop_temporaries()
                self._step_ends.release()
        except Exception as error:  # noqa: BLE001 - only the parent can show it.
            text = f"{type(error).__name__}: {first_line(error)}".encode()[:_MAX_ERROR_BYTES]
            self._error_text[: len(text)] = text
        finally:
            os._exit(1)

    def _run_lane(self, lane: int) -> None:
        for launch in self._lanes[lane]:
            for dependency in launch.waits:
                self._acquire(self._progress[self._lane_of[dependency], lane])
            self._buffers.free(launch.frees)
            if self._before_launch:
                self._before_launch(launch)
            # Random operations pass the generator's state on through shared memory. The plan runs one at a time.
            is_random = launch.operation in self._random_operations
            if is_random:
                torch.set_rng_state(self._random_state)
            start_ns = time.perf_counter_ns()
            self._buffers.run(self._tape.operations[launch.operation])
            self._spans_ns[launch.operation] = start_ns, time.perf_counter_ns()
            if is_random:
                self._random_state.copy_(torch.get_rng_state())
            for waiting_lane in self._waiting_lanes.get(launch.operation, ()):
                self._progress[lane, waiting_lane].release()

    def _acquire(self, semaphore: Semaphore) -> None:
        """Wait for the semaphore, or raise RunError if a worker has died.

        There is no timeout, which macOS would implement by polling every millisecond. `_watch_workers` ends the wait.
        """
        if self._dead_lane is None:
            semaphore.acquire()
        if self._dead_lane is not None:
            cause = self._error_text[:].rstrip(b"\0").decode(errors="replace") or "it was killed"
            raise RunError(f"The process of lane {self._dead_lane} ended: {cause}.")

    def _watch_workers(self) -> None:
        """Wait until a worker ends, and then wake lane 0, whichever semaphore it is waiting for."""
        sentinels = [worker.sentinel for worker in self._workers]
        if not sentinels:
            return
        ended = cast(int, wait(sentinels)[0])
        self._dead_lane = sentinels.index(ended) + 1
        self._step_ends.release()
        for (_, waiting_lane), semaphore in self._progress.items():
            if waiting_lane == 0:
                semaphore.release()

    def _exit_when_orphaned(self) -> NoReturn:
        while os.getppid() == self._parent_pid:
            time.sleep(_PARENT_CHECK_PERIOD_S)
        os._exit(1)


def _shared_bytes(size: int) -> Tensor:
    """Return a byte tensor that this process shares with those that it forks later."""
    return torch.frombuffer(mmap.mmap(-1, max(size, 1)), dtype=torch.uint8)
