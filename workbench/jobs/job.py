"""Runs in a worker process, so that a CUDA fault or Cancel ends only that process."""

import glob
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

import psutil

from lanework.engine.errors import LaneworkError
from lanework.engine.runs.folders import device_lock
from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import NvmlSample
from lanework.engine.runs.run_file import load_run, save_run

from .messages import Limits, Loss, Order, Reading, Request, Status, parse_report

_SPINS_A_CORE, _LAPTOP_CORES = 1500, 8

Worker = subprocess.Popen[bytes]


def start_worker(*, preload: bool = False) -> Worker:
    """With `preload`, it does its imports while it waits for a job. It touches no GPU until then."""
    # -P keeps the user's folder, which may hold a `random.py` of its own, off the import path.
    command = [sys.executable, "-P", "-m", "lanework.workbench.jobs.worker", str(os.getpid()), *["preload"] * preload]
    environment = _brief_spinning() | dict(os.environ)
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )


def _brief_spinning() -> dict[str, str]:
    """Settings for GNU's OpenMP, and for LLVM's and Intel's. They are read when PyTorch is imported.

    By default a thread spins for milliseconds between operators. Beside one busy program it then spins on the core
    that its partner needs, and serial slows down many times over. But waking many sleeping threads is slow too, and
    would weaken serial on a large machine, which keeps the default.
    """
    cores = psutil.cpu_count(logical=False) or 1
    if "OMP_WAIT_POLICY" in os.environ or cores > _LAPTOP_CORES:
        return {}
    return {"GOMP_SPINCOUNT": str(_SPINS_A_CORE * max(cores, 2)), "KMP_BLOCKTIME": "1"}


class Job:
    """`status`, `losses` and `readings` change as the worker reports. The last two are by schedule."""

    def __init__(
        self,
        orders: Sequence[Order],
        limits: Limits | None = None,
        rank: int | None = None,
        *,
        worker: Worker | None = None,
        outline_only: bool = False,
    ) -> None:
        self.orders = tuple(orders)
        self.status = Status()
        self.losses: dict[str, list[float]] = {}
        self.readings: dict[str, list[NvmlSample]] = {}
        self.outline: Outline | None = None
        self._cancellation: str | None = None
        self._process = worker or start_worker()
        # Not Thread.join: once Ctrl-C has interrupted that, Python 3.11 takes the thread for ended.
        self._ended, self._settled = threading.Event(), threading.Event()
        request = Request(orders=self.orders, lock=device_lock(), limits=limits, rank=rank, outline_only=outline_only)
        threading.Thread(target=self._follow, args=(request,), daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self.status.state == "running"

    def wait(self, timeout_s: float | None = None) -> Status:
        self._ended.wait(timeout_s)
        return self.status

    def outcome(self) -> Status:
        """Like `wait`, but a complete job need not wait for its process to give the GPU back, which is slow."""
        self._settled.wait()
        return self.status

    def cancel(self, message: str = "The run was cancelled.") -> Status:
        if self.running:
            self._cancellation = message
            kill_group(self.pid)
        return self.wait()

    def _follow(self, request: Request) -> None:
        process, last = self._process, Status()
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin:  # A worker that has died is reported below.
            process.stdin.write(request.model_dump_json().encode())
        reaper = threading.Thread(target=self._end_group_with_worker, daemon=True)
        reaper.start()
        for line in process.stdout:
            match parse_report(line) if line.endswith(b"\n") else None:
                case Status() as last if last.state == "running":
                    self.status = last
                case Status(state="complete") as last:
                    self.status = last
                    self._settled.set()
                case Loss(schedule=schedule, loss=loss):
                    self.losses.setdefault(schedule, []).append(loss)
                case Reading(schedule=schedule, sample=sample):
                    self.readings.setdefault(schedule, []).append(sample)
                case Outline() as outline:
                    self.outline = outline
        reaper.join()
        process.stdout.close()
        if last.state == "running":
            last = self._interrupted(last)
        self._close_files(last)
        self.status = last
        self._settled.set()
        self._ended.set()

    def _end_group_with_worker(self) -> None:
        """Processes that the user's code started would outlive the worker, and hold its pipe open."""
        self._process.wait()
        kill_group(self.pid)

    def _interrupted(self, last: Status) -> Status:
        if self._cancellation:
            return Status(state="cancelled", done=last.done, message=self._cancellation, exit_status=130)
        code = self._process.returncode
        cause = f"ended with status {code}"
        if code < 0:
            cause = f"was stopped by {signal.Signals(-code).name}"
            cause += ", which the system does when memory runs out," if -code == signal.SIGKILL else ""
        return Status(
            state="failed", done=last.done, message=f"The worker {cause} during: {last.message}.", exit_status=1
        )

    def _close_files(self, last: Status) -> None:
        """A worker that was cut short leaves the schedules that it finished. Say why there are no more."""
        for path in (path for order in self.orders for path in (order.path, order.fallback) if path):
            with suppress(OSError, LaneworkError):  # On a full disk the file stays as it is, and still opens.
                for draft in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
                    draft.unlink()
                if last.state != "complete" and (run := load_run(path)).status == "incomplete":
                    save_run(run.model_copy(update={"status": last.state, "error": last.message}), path)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
        else:
            os.killpg(pid, signal.SIGKILL)
