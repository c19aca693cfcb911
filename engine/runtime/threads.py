"""A Plan on CPU threads, one a lane. PyTorch releases the interpreter lock inside each operator."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from ..planning.plan import Launch, Plan
from ..tape.tape import Tape
from .buffers import Buffers
from .executor import Executor, LaunchHook


class ThreadExecutor(Executor):
    def __init__(self, tape: Tape, plan: Plan, before_launch: LaunchHook | None = None) -> None:
        self._tape, self._hook, self._buffers = tape, before_launch, Buffers(tape)
        self._lanes = [[launch for launch in plan.launches if launch.lane == n] for n in range(plan.lanes)]
        self._ended = {other: threading.Event() for launch in plan.launches for other in launch.waits}
        self._failed = False
        self.cores_per_lane = max(1, torch.get_num_threads() // plan.lanes)  # They share what one lane would have.
        self._threads = [ThreadPoolExecutor(1, f"lane-{lane}") for lane in range(1, plan.lanes)]
        with self.on_its_cores():  # A thread settles its core count when it first asks for it.
            for thread in self._threads:
                thread.submit(torch.get_num_threads).result()
        self.spans_ns = [(0, 0)] * len(tape.operations)  # When each operation last started and ended.

    def step(self) -> None:
        self._failed, self.outputs = False, {}
        for event in self._ended.values():
            event.clear()
        with self.on_its_cores():
            pairs = zip(self._threads, self._lanes[1:], strict=True)
            others = [thread.submit(self._run_lane, launches) for thread, launches in pairs]
            try:
                self._run_lane(self._lanes[0])
            finally:
                wait(others)
        for other in others:
            other.result()
        self.outputs = self._buffers.take_outputs()

    def close(self) -> None:
        super().close()
        for thread in self._threads:
            thread.shutdown()

    def _run_lane(self, launches: list[Launch]) -> None:
        try:
            for launch in launches:
                for other in launch.waits:
                    self._ended[other].wait()
                if self._failed:
                    return
                self._buffers.free(launch.frees)
                if self._hook:
                    self._hook(launch)
                start_ns = time.perf_counter_ns()
                self._buffers.run(self._tape.operations[launch.operation])
                self.spans_ns[launch.operation] = start_ns, time.perf_counter_ns()
                if launch.operation in self._ended:
                    self._ended[launch.operation].set()
        except BaseException:
            self._failed = True  # Wake the other lanes, or they would wait for ever.
            for event in self._ended.values():
                event.set()
            raise
