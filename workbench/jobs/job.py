"""Runs in a worker process, so that a CUDA fault or Cancel ends only that process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from lanework.engine.errors import LaneworkError
from lanework.engine.runs.folders import device_lock
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings


class Order(BaseModel, frozen=True):
    settings: Settings
    path: Path


class Limits(BaseModel, frozen=True):
    seconds: float  # Counted from when the job gets the device.
    memory_mib: float  # Of the host's memory.


class Request(BaseModel, frozen=True):
    """The one line that a worker reads from its standard input."""

    orders: tuple[Order, ...]
    lock: Path
    limits: Limits | None = None
    rank: int | None = None  # Under torchrun. Only rank 0 saves.


class Status(BaseModel, frozen=True):
    """A line of the worker's standard output."""

    state: Literal["running", "complete", "failed", "cancelled"] = "running"
    done: float = 0.0
    message: str = "starting"
    exit_status: int = 0


class Job:
    def __init__(self, orders: Sequence[Order], limits: Limits | None = None, rank: int | None = None) -> None:
        self.orders = tuple(orders)
        self.status = Status()
        self._cancellation: str | None = None
        # -P keeps the user's folder, which may hold a `random.py` of its own, off the import path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lanework.workbench.jobs.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        # Not Thread.join: once Ctrl-C has interrupted that, Python 3.11 takes the thread for ended.
        self._ended = threading.Event()
        request = Request(orders=self.orders, lock=device_lock(), limits=limits, rank=rank)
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

    def cancel(self, message: str = "The run was cancelled.") -> Status:
        if self.running:
            self._cancellation = message
            kill_group(self.pid)
        return self.wait()

    def _follow(self, request: Request) -> None:
        process, last = self._process, Status()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            # The pipe stays open: the worker takes its closing to mean that this process has gone.
            process.stdin.write(request.model_dump_json().encode() + b"\n")
            process.stdin.flush()
        reaper = threading.Thread(target=self._end_group_with_worker, daemon=True)
        reaper.start()
        for line in process.stdout:
            if line.endswith(b"\n"):
                last = Status.model_validate_json(line)
                if last.state == "running":
                    self.status = last
        reaper.join()
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.close()
        if last.state == "running":
            last = self._interrupted(last)
        self._close_files(last)
        self.status = last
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
        for order in self.orders:
            with suppress(OSError, LaneworkError):  # On a full disk the file stays as it is, and still opens.
                for draft in order.path.parent.glob(f".{order.path.name}.*.tmp"):
                    draft.unlink()
                if last.state != "complete" and (run := load_run(order.path)).status == "incomplete":
                    save_run(run.model_copy(update={"status": last.state, "error": last.message}), order.path)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
        else:
            os.killpg(pid, signal.SIGKILL)
