"""Starts a worker process and follows its reports. A CUDA fault or a cancellation ends only the worker."""

import glob
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from lanework.engine.errors import LaneworkError, RunError
from lanework.engine.runs.folders import device_lock
from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import NvmlSample
from lanework.engine.runs.run_file import load_run, save_run

from .file_safety.guard import FileGuard
from .file_safety.restore import Restoration
from .messages import JobRequest, Limits, LossReport, NvmlReport, RunRequest, Status, parse_report
from .processes import kill_group
from .time_left import TimeLeft

_SPINS_PER_CORE = 1500
_MAX_SMALL_MACHINE_CORES = 8

Worker = subprocess.Popen[bytes]


def start_worker(*, preload: bool = False) -> Worker:
    """Start a worker, which waits for its request. With `preload` it imports PyTorch meanwhile, but uses no GPU."""
    # -P keeps the user's folder, which may hold a `random.py` of its own, off the import path.
    command = [sys.executable, "-P", "-m", "lanework.workbench.jobs.worker", str(os.getpid())]
    if preload:
        command.append("preload")
    environment = _openmp_spin_environment() | dict(os.environ)
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )


def _openmp_spin_environment() -> dict[str, str]:
    """Return environment variables that shorten OpenMP's busy-waiting, for GNU's, LLVM's and Intel's runtimes.

    By default a thread spins for milliseconds between operators. Beside one busy program it then spins on the core
    that another thread needs, and serial slows down many times over. But waking many sleeping threads is slow too, and
    would weaken serial on a large machine, which therefore keeps the default. PyTorch reads these when it is imported.
    """
    cores = psutil.cpu_count(logical=False) or 1
    if "OMP_WAIT_POLICY" in os.environ or cores > _MAX_SMALL_MACHINE_CORES:
        return {}
    return {"GOMP_SPINCOUNT": str(_SPINS_PER_CORE * max(cores, 2)), "KMP_BLOCKTIME": "1"}


class Job:
    """Experiments that one worker runs in order.

    A background thread updates `status`, `losses` and `readings` as the worker reports. The last two are keyed by
    schedule.
    """

    def __init__(
        self,
        orders: Sequence[RunRequest],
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
        self._time_left = TimeLeft(sum(order.settings.steps * len(order.settings.schedules) for order in self.orders))
        self._cancel_message: str | None = None
        self._process = worker or start_worker()
        self._file_guard = FileGuard(self.pid) if self.orders[0].script_arguments is not None else None
        # Events, not Thread.join: once Ctrl-C has interrupted a join, Python 3.11 treats the thread as ended.
        self._ended = threading.Event()
        self._outcome_known = threading.Event()
        request = JobRequest(
            orders=self.orders,
            device_lock=device_lock(),
            limits=limits,
            rank=rank,
            outline_only=outline_only,
            journal_folder=self._file_guard.journal.folder if self._file_guard else None,
        )
        threading.Thread(target=self._follow, args=(request,), daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self.status.state == "running"

    def time_left_s(self) -> float | None:
        """Return an estimate of how long the job will still take, or None if it is too early to say."""
        return self._time_left.estimate_s(time.monotonic())

    def wait(self, timeout_s: float | None = None) -> Status:
        """Wait until the worker has exited and the job's files are final, or until the timeout."""
        self._ended.wait(timeout_s)
        return self.status

    def outcome(self) -> Status:
        """Wait for the final status. A complete job does not wait for its worker to release the GPU, which is slow."""
        self._outcome_known.wait()
        return self.status

    def cancel(self, message: str = "The run was cancelled.") -> Status:
        """Kill the worker, and return the final status."""
        if self.running:
            self._cancel_message = message
            kill_group(self.pid)
        return self.wait()

    def _follow(self, request: JobRequest) -> None:
        reaper = threading.Thread(target=self._kill_group_when_worker_exits, daemon=True)
        reaper.start()
        try:
            self._start_file_guard(reaper)
        except RunError as error:
            kill_group(self.pid)
            self._exchange_messages(request=None)
            status = Status.failure(str(error))
        else:
            status = self._exchange_messages(request)
        reaper.join()
        if status.state == "running":
            status = self._status_after_interruption(status)
        restoration = self._file_guard.finish() if self._file_guard else Restoration()
        self.status = self._finalize_runs(status, restoration)
        self._outcome_known.set()
        self._ended.set()

    def _start_file_guard(self, reaper: threading.Thread) -> None:
        """Wait until a script's files can be protected, unless the worker is killed first."""
        while self._file_guard and reaper.is_alive() and not self._file_guard.try_start(timeout_s=0.2):
            self.status = Status(message="waiting for another run to finish")

    def _exchange_messages(self, request: JobRequest | None) -> Status:
        """Send the request, and read reports until the worker closes its pipe. Return its last status."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        with suppress(OSError), stdin:  # A worker that has already died is reported by its exit code.
            if request is not None:
                stdin.write(request.model_dump_json().encode())
        status = Status()
        with stdout:
            for line in stdout:
                if not line.endswith(b"\n"):  # The worker was killed in the middle of this report.
                    continue
                match parse_report(line):
                    case Status() as status:
                        self._on_status(status)
                    case LossReport(schedule=schedule, loss=loss):
                        self.losses.setdefault(schedule, []).append(loss)
                        self._time_left.on_step(schedule, time.monotonic())
                    case NvmlReport(schedule=schedule, sample=sample):
                        self.readings.setdefault(schedule, []).append(sample)
                    case Outline() as outline:
                        self.outline = outline
        return status

    def _on_status(self, status: Status) -> None:
        if status.state == "running":
            self.status = status
            self._time_left.on_progress(status.done, time.monotonic())
        elif status.state == "complete" and self._file_guard is None:  # A script's files must be restored first.
            self.status = status
            self._outcome_known.set()

    def _kill_group_when_worker_exits(self) -> None:
        """Kill the processes that the user's code started, which would outlive the worker and hold its pipe open."""
        self._process.wait()
        kill_group(self.pid)

    def _status_after_interruption(self, last: Status) -> Status:
        """Return the final status of a worker that exited without reporting one."""
        if self._cancel_message:
            return Status(state="cancelled", done=last.done, message=self._cancel_message, exit_status=130)
        code = self._process.returncode
        if code == -getattr(signal, "SIGKILL", 9):
            cause = "was stopped by SIGKILL, which the system does when memory runs out,"
        elif code < 0:
            cause = f"was stopped by {signal.Signals(-code).name}"
        else:
            cause = f"ended with status {code}"
        message = f"The worker {cause} during: {last.message}."
        return Status(state="failed", done=last.done, message=message, exit_status=1)

    def _finalize_runs(self, status: Status, restoration: Restoration) -> Status:
        """Record in the saved Runs how the job ended and what a script did to files. Return the final status."""
        notes = [*restoration.notes(), *restoration.failures]
        saved = [_finalize_run(path, status, notes) for path in self._run_paths()]
        if restoration.failures and status.state == "complete":
            return Status.failure("\n".join(restoration.failures))
        if notes and not any(saved) and status.state != "complete":  # There is no Run to carry the notes.
            return status.model_copy(update={"message": "\n".join([status.message, *notes])})
        return status

    def _run_paths(self) -> list[Path]:
        return [path for order in self.orders for path in (order.path, order.fallback) if path]


def _finalize_run(path: Path, status: Status, notes: Sequence[str]) -> bool:
    """Add the notes to the Run at `path` and, if it was cut short, say why. Return False if that was not possible."""
    try:
        for temporary in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
            temporary.unlink()
        if notes or status.state != "complete":
            run = load_run(path)
            changes: dict[str, object] = {"notes": (*run.notes, *notes)} if notes else {}
            if run.status == "incomplete":
                changes |= {"status": status.state, "error": status.message}
            if changes:
                save_run(run.model_copy(update=changes), path)
    except (OSError, LaneworkError):  # There is no Run, or the disk is full. The file then stays as it is.
        return False
    return True
