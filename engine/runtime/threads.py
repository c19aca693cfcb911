"""Runs a Plan on CPU threads, one for each lane. They overlap because PyTorch releases the GIL inside operators."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from ..planning.plan import Launch, Plan
from ..tape.tape import Tape
from .buffers import Buffers
from .executor import Executor, LaunchHook


class ThreadExecutor(Executor):
    """Runs lane 0 on the calling thread, and each other lane on a thread of its own."""

    def __init__(
        self,
        tape: Tape,
        plan: Plan,
        before_launch: LaunchHook | None = None,
        *,
        buffers: Buffers | None = None,
        divides_cores: bool = True,
    ) -> None:
        """With `divides_cores`, the lanes share the cores that one would have, and kernels may round differently."""
        if divides_cores:
            self.cores_per_lane = max(1, torch.get_num_threads() // plan.lanes)
        self.spans_ns = [(0, 0)] * len(tape.operations)  # When each operation last started and ended.
        self._tape = tape
        self._before_launch = before_launch
        self._buffers = buffers or Buffers(tape)
        self._lanes = [[launch for launch in plan.launches if launch.lane == lane] for lane in range(plan.lanes)]
        self._end_events = {awaited: threading.Event() for launch in plan.launches for awaited in launch.waits}
        self._failed = False
        self._step_start_ns = 0
        self._start_threads()

    @property
    def has_begun_update(self) -> bool:
        spans = zip(self._tape.operations, self.spans_ns, strict=True)
        return any(op.origin.phase == "update" and start_ns >= self._step_start_ns for op, (start_ns, _) in spans)

    def step(self) -> None:
        if self._process_id != os.getpid():  # A forked child inherits no threads.
            self._start_threads()
        self._step_start_ns = time.perf_counter_ns()
        self._failed = False
        self.outputs = {}
        for event in self._end_events.values():
            event.clear()
        with self.limited_to_lane_cores():
            futures = [
                thread.submit(self._run_lane, launches)
                for thread, launches in zip(self._threads, self._lanes[1:], strict=True)
            ]
            try:
                self._run_lane(self._lanes[0])
            finally:
                wait(futures)
        for future in futures:
            future.result()  # Raises the lane's error, if it had one.
        self.outputs = self._buffers.take_outputs()

    def close(self) -> None:
        super().close()
        for thread in self._threads:
            thread.shutdown()

    def _start_threads(self) -> None:
        self._process_id = os.getpid()
        self._threads = [ThreadPoolExecutor(1, f"lane-{lane}") for lane in range(1, len(self._lanes))]
        with self.limited_to_lane_cores():  # A thread fixes its core count when it first asks for it.
            for thread in self._threads:
                thread.submit(torch.get_num_threads).result()

    def _run_lane(self, launches: list[Launch]) -> None:
        try:
            for launch in launches:
                for dependency in launch.waits:
                    self._end_events[dependency].wait()
                if self._failed:
                    return
                self._buffers.free(launch.frees)
                if self._before_launch:
                    self._before_launch(launch)
                start_ns = time.perf_counter_ns()
                self._buffers.run(self._tape.operations[launch.operation])
                self.spans_ns[launch.operation] = start_ns, time.perf_counter_ns()
                if launch.operation in self._end_events:
                    self._end_events[launch.operation].set()
        except BaseException:
            self._failed = True
            for event in self._end_events.values():  # Wake the other lanes, or they would wait for ever.
                event.set()
            raise
