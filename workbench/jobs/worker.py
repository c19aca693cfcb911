"""The worker process: it reads a JobRequest, runs its experiments, saves their Runs, and reports as it goes."""

import gc
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, NoReturn

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from lanework.engine.errors import LaneworkError, RunError
from lanework.engine.runs.folders import OWNER_ONLY
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import save_run
from lanework.engine.spec.settings import Settings

from .logs import configure_logging
from .messages import JobRequest, Limits, LossReport, NvmlReport, Report, RunRequest, Status
from .processes import kill_group, memory_bytes

_PRELOADED_MODULES = (
    "lanework.engine.experiment.experiment",
    "lanework.workbench.jobs.networks",
    "sklearn.datasets",
    "torch.profiler",
    "torchvision.models",
)
# How long to wait for the other ranks before leaving. After a failure, they may never arrive.
_RANK_TIMEOUT_S = {"complete": 120.0, "failed": 5.0}


class _Reporter:
    """Sends reports to the job, from any thread."""

    def __init__(self, channel: BinaryIO) -> None:
        self._channel = channel
        self._lock = threading.RLock()

    def progress(self, done: float, message: str) -> None:
        self.send(Status(done=done, message=message))

    def send(self, report: Report) -> None:
        with self._lock:
            self._channel.write(report.model_dump_json().encode() + b"\n")
            self._channel.flush()

    def finish(self, status: Status) -> NoReturn:
        """Send the final status, and end the process without running any `finally` block or exit handler."""
        with suppress(OSError, ValueError):  # The user's code may have closed it.
            sys.stdout.flush()
        with self._lock:
            try:
                self.send(status)
            finally:
                os._exit(0)  # After a CUDA fault, an orderly shutdown can hang or print pages of errors.


def main(parent_pid: str, preload: str = "") -> None:
    reporter = _Reporter(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What the user's code prints must not mix with the reports.
    threading.Thread(target=exit_with_parent, args=(int(parent_pid),), daemon=True).start()
    if preload:
        _preload()
    request_json = sys.stdin.buffer.read()
    if not request_json:
        return  # The server ended before it had a job for this worker.
    request = JobRequest.model_validate_json(request_json)
    lock = FileLock(request.device_lock)  # Held until the process ends, when the GPU is really free.
    group = None
    try:
        configure_logging()
        if request.orders[0].predict:
            hide_gpus()
        elif not request.rank and not request.outline_only:  # The other ranks wait for rank 0.
            _lock_device(lock, reporter, may_fail=all(order.fallback for order in request.orders))
        if request.limits:
            threading.Thread(target=_enforce_limits, args=(request.limits, reporter), daemon=True).start()
        reporter.progress(0.0, "loading PyTorch")
        if request.rank is not None:
            from .rank_group import RankGroup

            device = request.orders[0].settings.device
            group = RankGroup(device, on_rank_lost=lambda cause: reporter.finish(Status.failure(cause)))
        status = _run_request(request, reporter)
    except Exception as error:  # noqa: BLE001 - the last chance to tell the user the cause.
        status = status_for_error(error, request.orders[0].settings)
    if group:
        group.leave(_RANK_TIMEOUT_S[status.state])
    reporter.finish(status)


def _preload() -> None:
    """Do the imports that take most of a short run's time. An error here recurs in the job, which reports it."""
    gc.disable()  # Imports create millions of objects, and almost no garbage.
    with suppress(ImportError, OSError):
        import torch

        for name in _PRELOADED_MODULES:
            import_module(name)
        torch.optim.SGD([torch.zeros(1)]).zero_grad()  # An optimizer's first use imports PyTorch's compiler.
    gc.freeze()  # Each schedule starts with a garbage collection, which need not visit these objects.
    gc.enable()


def _run_request(request: JobRequest, reporter: _Reporter) -> Status:
    if request.journal_folder is not None:
        _profile(request.orders[0], request.journal_folder, reporter)
    if request.outline_only:
        _send_outline(request.orders[0], reporter)
        return Status.finished(error=None)
    if request.orders[0].predict:
        _predict(request.orders[0], reporter)
        return Status.finished(error=None)
    runs = (_train(request, index, reporter) for index in range(len(request.orders)))
    return Status.finished("\n".join(run.error for run in runs if run.error))


def status_for_error(error: Exception, settings: Settings) -> Status:
    """Return the final status of a job that this error ended."""
    if isinstance(error, LaneworkError):
        line = _failing_line(error, settings.network)
        return Status(state="failed", message=str(error), exit_status=error.exit_status, line=line)
    from lanework.engine.experiment.failures import explain

    return Status.failure(explain(error))


def _failing_line(error: BaseException, network: str) -> int | None:
    """Return the innermost line of the file in `FILE.py:NAME` that led to the error."""
    cause = error.__cause__ or error
    file = os.path.realpath(network.rpartition(":")[0])
    if isinstance(cause, SyntaxError) and cause.filename == file:
        return cause.lineno
    lines = [frame.lineno for frame in traceback.extract_tb(cause.__traceback__) if frame.filename == file]
    return lines[-1] if lines else None


def _lock_device(lock: BaseFileLock, reporter: _Reporter, *, may_fail: bool) -> None:
    """Wait until no other run is measuring, since two at once would spoil each other's timings."""
    folder = Path(lock.lock_file).parent
    try:
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        reporter.progress(0.0, "waiting for another run to finish")
        lock.acquire()
    except OSError as error:
        if not may_fail:
            raise RunError(f"Cannot write to {folder}: {error.strerror}.") from error


def _train(request: JobRequest, index: int, reporter: _Reporter) -> Run:
    """Run one order's experiment, saving its Run after each schedule."""
    from lanework.engine.experiment.experiment import run_with_knobs
    from lanework.engine.experiment.listener import Listener

    from .networks import knobs_for, load_workload, with_network_text

    order = request.orders[index]

    def save(run: Run) -> None:
        if run.results and not request.rank:
            _save(with_network_text(run), order)

    listener = Listener(
        on_progress=lambda done, message: reporter.progress((index + done) / len(request.orders), message),
        on_partial=save,
        on_loss=lambda schedule, loss: reporter.send(LossReport(schedule=schedule, loss=loss)),
        on_reading=lambda schedule, sample: reporter.send(NvmlReport(schedule=schedule, sample=sample)),
    )
    run = run_with_knobs(load_workload(order.settings), order.settings, knobs_for(order.settings), listener)
    save(run)
    return run


def _predict(order: RunRequest, reporter: _Reporter) -> None:
    from .networks import predict_network

    _save(predict_network(order.settings, reporter.progress), order)


def hide_gpus() -> None:
    """Keep this process off every GPU, whatever the user's code asks for. PyTorch must not have used one yet."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # On Windows, an empty value would unset the variable.


def _profile(order: RunRequest, journal_folder: Path, reporter: _Reporter) -> NoReturn:
    """Profile a script, and end the process where the script stands, so that none of its code runs afterwards."""
    from lanework.engine.loops.profile.script import profile_script

    from .file_safety.watcher import FileWatcher, flush_open_files

    working_directory = Path.cwd()

    def finish(outcome: Run | Exception) -> NoReturn:
        with watcher.paused():
            flush_open_files()
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                os.chdir(working_directory)  # The script may have changed it, and the Run's path may be relative.
                _save(outcome, order)
                status = Status.finished(outcome.error)
            except Exception as error:  # noqa: BLE001 - it must not unwind the script's stack.
                status = status_for_error(error, order.settings)
            reporter.finish(status)

    watcher = FileWatcher(journal_folder, Path(order.settings.network), on_error=finish)
    watcher.install()
    try:
        run = profile_script(
            order.settings,
            order.script_arguments or (),
            reporter.progress,
            before_measuring=flush_open_files,  # Measuring takes long enough for the user to cancel it.
            on_outcome=finish,
        )
    except Exception as error:  # noqa: BLE001 - it is reported to the user.
        finish(error)
    finish(run)


def _save(run: Run, order: RunRequest) -> None:
    """Save a Run. Once it has gone to the fallback it stays there, so that the fallback is never the older file."""
    if order.fallback is None:
        save_run(run, order.path)
        return
    try:
        save_run(run, order.fallback if order.fallback.exists() else order.path)
    except RunError as error:
        print(f"{error} The run goes on, but will not be in the workbench.", file=sys.stderr)
        save_run(run, order.fallback)
        with suppress(OSError):
            order.path.unlink()  # An earlier, partial version of this same run.


def _send_outline(order: RunRequest, reporter: _Reporter) -> None:
    from lanework.engine.experiment.inspection import outline_workload

    from .networks import load_workload

    reporter.send(outline_workload(load_workload(order.settings), order.settings))


def _enforce_limits(limits: Limits, reporter: _Reporter) -> None:
    """End the process when it has used up its time or its memory."""
    deadline = time.monotonic() + limits.seconds
    process = psutil.Process()
    while time.monotonic() < deadline and memory_bytes(process) < limits.memory_mib * 2**20:
        time.sleep(0.05)
    limit = f"{limits.seconds:g} seconds" if time.monotonic() >= deadline else f"{limits.memory_mib:,g} MiB of memory"
    reporter.finish(Status.failure(f"The run passed this server's limit of {limit}."))


def exit_with_parent(pid: int) -> None:
    """Kill this worker's process group when its parent has died.

    This polls, because on Windows a thread that is blocked on standard input hangs the import of NumPy.
    """
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    kill_group(os.getpid())


if __name__ == "__main__":
    main(*sys.argv[1:])
