"""Measures cases in many processes, since building and recording a network takes far longer than timing it.

A worker that times something first suspends the others, and waits until the GPU has finished their work.
"""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from lanework.engine.capture.segment_step import replay_modes
from lanework.engine.device.hardware import describe_device, release_cached_memory, versions
from lanework.engine.kernels.workarounds import correct_pytorch_bugs

from ..gpu_sharing import wait_until_idle
from ..process_signals import signal_each
from .cases import CostCase
from .measurement import CaseMeter
from .records import CaseRecord

_TRACING_SHARE = 0.45  # Of the workers. The profiler slows a process's later launches, so these never time a step.


@dataclass(frozen=True)
class WorkerPool:
    """What all workers share."""

    cases: Sequence[CostCase]  # In order of priority.
    out: Path
    scratch: Path  # It holds the lock, a file for each case that has been claimed, and one for each worker.
    device: torch.device

    def claim(self, case: CostCase) -> bool:
        """Return whether this worker is the first to ask for the case."""
        try:
            (self.scratch / f"{case.name}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def other_workers(self) -> Iterator[psutil.Process]:
        """Yield the live workers that this process is not."""
        pids = {int(path.stem) for path in self.scratch.glob("*.worker")} - {os.getpid()}
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                yield psutil.Process(pid)

    def resume_others(self) -> None:
        signal_each(psutil.Process.resume, self.other_workers())

    def lock(self) -> FileLock:
        return FileLock(self.scratch / "gpu.lock")

    @contextmanager
    def reserve_gpu(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        with self.lock().acquire(poll_interval=0.002):
            try:
                signal_each(psutil.Process.suspend, self.other_workers())
                wait_until_idle(self.device)
                yield
            finally:
                self.resume_others()


def collect(cases: Sequence[CostCase], out: Path, device: torch.device, workers: int, seconds: float) -> None:
    """Measure the cases, and write a record of each into `out`. Stop after `seconds`."""
    deadline = time.monotonic() + seconds
    context = multiprocessing.get_context("spawn")
    tracing_count = max(round(workers * _TRACING_SHARE), 1)
    with tempfile.TemporaryDirectory(prefix="lanework-") as scratch:
        pool = WorkerPool(cases, out, Path(scratch), device)

        def start(number: int) -> multiprocessing.process.BaseProcess:
            process = context.Process(target=_work, args=(pool, number, number < tracing_count))
            process.start()
            return process

        running = {number: start(number) for number in range(max(workers, 2))}
        try:
            while running and time.monotonic() < deadline:
                wait([process.sentinel for process in running.values()], deadline - time.monotonic())
                for number, process in list(running.items()):
                    if process.is_alive():
                        continue
                    marker = pool.scratch / f"{process.pid}.worker"
                    had_started = marker.exists()
                    marker.unlink(missing_ok=True)
                    del running[number]
                    if process.exitcode and had_started:  # A GPU fault ends a worker, and it may have held the lock.
                        with suppress(TimeoutError), pool.lock().acquire(timeout=2):
                            pool.resume_others()
                        running[number] = start(number)
        finally:
            for process in running.values():
                process.kill()
            for process in running.values():
                process.join()


def _work(pool: WorkerPool, number: int, is_tracing: bool) -> None:
    torch.set_num_threads(1)
    torch.cuda.set_device(pool.device)
    torch.zeros((), device=pool.device)
    with pool.lock():  # Not while another worker is timing.
        (pool.scratch / f"{os.getpid()}.worker").touch()
    # Importing transformers takes many seconds, so most workers leave its networks to the others.
    takes_text = number % 3 == 1
    cases = [case for case in pool.cases if takes_text or not case.settings.network.startswith("hf:")]
    with replay_modes(pool.device), correct_pytorch_bugs(pool.device):
        # Once its steps are all claimed, a worker that times them can go on to trace.
        for case in sorted(cases, key=lambda case: case.purpose == "kernels"):
            if (case.purpose == "kernels" or not is_tracing) and pool.claim(case):
                _measure(case, pool).save(pool.out)
                gc.collect()
                release_cached_memory(pool.device)  # After a GPU fault this raises, and another worker takes over.
                gc.freeze()  # Later collections skip the modules that this case imported.


def _measure(case: CostCase, pool: WorkerPool) -> CaseRecord:
    started = time.monotonic()
    meter = CaseMeter(case, pool.device, pool.reserve_gpu)
    error = None
    try:
        meter.measure()
    except Exception:  # noqa: BLE001  A network can fail in any way, and its record keeps the traceback.
        error = traceback.format_exc()
    return CaseRecord(
        case=case,
        device=describe_device(pool.device).name,
        versions=versions(pool.device),
        took_s=time.monotonic() - started,
        error=error,
        input_bytes=meter.input_bytes,
        signatures=tuple(meter.signatures),
        traced=tuple(meter.traced),
        schedules=tuple(meter.schedules),
    )
