"""The worker process: it reads a Request, trains, writes Runs, and reports as it goes."""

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
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import save_run

from .job import kill_group
from .messages import Limits, Loss, Order, Reading, Report, Request, Status

_PRELOADED = (
    "lanework.engine.experiment.experiment",
    "lanework.workbench.jobs.networks",
    "sklearn.datasets",
    "torch.profiler",
    "torchvision.models",
)
# How long to wait for the other ranks before leaving. After a failure, they may never come.
_PATIENCE_S = {"complete": 120.0, "failed": 5.0}


class _Reporter:
    def __init__(self, channel: BinaryIO) -> None:
        self._channel = channel
        self._sending = threading.RLock()

    def progress(self, done: float, message: str) -> None:
        self.send(Status(done=done, message=message))

    def send(self, report: Report) -> None:
        with self._sending:
            self._channel.write(report.model_dump_json().encode() + b"\n")
            self._channel.flush()

    def finish(self, status: Status) -> NoReturn:
        sys.stdout.flush()
        with self._sending:
            self.send(status)
            os._exit(0)  # After a CUDA fault, an orderly shutdown can hang or print pages of errors.


def main(parent_pid: str, preload: str = "") -> None:
    reporter = _Reporter(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What the user's code prints must not mix with the reports.
    threading.Thread(target=_end_with_parent, args=(int(parent_pid),), daemon=True).start()
    if preload:
        _preload()
    if not (text := sys.stdin.buffer.read()):
        return  # The server ended before it had a job for this worker.
    request = Request.model_validate_json(text)
    lock = FileLock(request.lock)  # Held until the process ends, when the GPU is really free.
    group = None
    try:
        if not request.rank and not request.outline_only:  # The other ranks wait for the first.
            _lock_device(lock, reporter, may_fail=all(order.fallback for order in request.orders))
        if request.limits:
            threading.Thread(target=_enforce, args=(request.limits, reporter), daemon=True).start()
        reporter.progress(0.0, "loading PyTorch")
        if request.rank is not None:
            from .rank_group import RankGroup

            group = RankGroup(request.orders[0].settings.device, lambda cause: reporter.finish(_failed(cause)))
        fulfil = _outline if request.outline_only else _train
        if request.orders[0].script_arguments is not None:
            fulfil = _profile
        errors = "\n".join(filter(None, (fulfil(request, index, reporter) for index in range(len(request.orders)))))
        status = _failed(errors) if errors else Status(state="complete", done=1.0, message="done")
    except LaneworkError as error:
        status = Status(
            state="failed",
            message=str(error),
            exit_status=error.exit_status,
            line=_line_of(error, request.orders[0].settings.network),
        )
    except Exception as error:  # noqa: BLE001 - the last chance to name the cause to the user.
        from lanework.engine.experiment.experiment import explain

        status = _failed(explain(error))
    if group:
        group.leave(_PATIENCE_S[status.state])
    reporter.finish(status)


def _preload() -> None:
    """Most of a short run's time would go on these imports. An error here comes again in the job, which reports it."""
    gc.disable()  # Imports make millions of objects, and next to no garbage.
    with suppress(ImportError, OSError):
        import torch

        for name in _PRELOADED:
            import_module(name)
        torch.optim.SGD([torch.zeros(1)]).zero_grad()  # An optimizer's first use imports PyTorch's compiler.
    gc.freeze()  # Each schedule starts with a collection, which need not visit them.
    gc.enable()


def _line_of(error: BaseException, network: str) -> int | None:
    """The innermost line of the file in `FILE.py:NAME` that led to the error."""
    cause, file = error.__cause__ or error, os.path.realpath(network.rpartition(":")[0])
    if isinstance(cause, SyntaxError) and cause.filename == file:
        return cause.lineno
    lines = [frame.lineno for frame in traceback.extract_tb(cause.__traceback__) if frame.filename == file]
    return lines[-1] if lines else None


def _failed(message: str) -> Status:
    return Status(state="failed", message=message, exit_status=1)


def _lock_device(lock: BaseFileLock, reporter: _Reporter, *, may_fail: bool) -> None:
    """Wait until no other run is measuring: two at once would spoil each other's timings."""
    folder = Path(lock.lock_file).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        reporter.progress(0.0, "waiting for another run to finish")
        lock.acquire()
    except OSError as error:
        if not may_fail:
            raise RunError(f"Cannot write to {folder}: {error.strerror}.") from error


def _train(request: Request, index: int, reporter: _Reporter) -> str | None:
    """Gives the run's error, if it has one."""
    from lanework.engine.experiment.experiment import run_with_knobs
    from lanework.engine.experiment.listener import Listener

    from .networks import knobs_for, load_workload

    order = request.orders[index]

    def save(run: Run) -> None:
        if run.results and not request.rank:
            _save(run, order)

    listener = Listener(
        on_progress=lambda done, doing: reporter.progress((index + done) / len(request.orders), doing),
        on_partial=save,
        on_loss=lambda schedule, loss: reporter.send(Loss(schedule=schedule, loss=loss)),
        on_reading=lambda schedule, sample: reporter.send(Reading(schedule=schedule, sample=sample)),
    )
    run = run_with_knobs(load_workload(order.settings), order.settings, knobs_for(order.settings), listener)
    save(run)
    return run.error


def _profile(request: Request, index: int, reporter: _Reporter) -> str | None:
    from lanework.engine.loops.profile.script import profile_script

    order, folder = request.orders[index], Path.cwd()

    def finish(run: Run) -> NoReturn:
        """The script still stands in its loop, and none of its code may run again."""
        os.chdir(folder)  # It may have gone elsewhere, and --out may be relative.
        _save(run, order)
        reporter.finish(_failed(run.error) if run.error else Status(state="complete", done=1.0, message="done"))

    return profile_script(order.settings, order.script_arguments or (), reporter.progress, finish).error


def _save(run: Run, order: Order) -> None:
    """Once a Run has gone to the fallback it stays there, so that the fallback is never the older file."""
    if order.fallback is None:
        return save_run(run, order.path)
    try:
        save_run(run, order.fallback if order.fallback.exists() else order.path)
    except RunError as error:
        print(f"{error} The run goes on, but will not be in the workbench.", file=sys.stderr)
        save_run(run, order.fallback)
        with suppress(OSError):
            order.path.unlink()  # An earlier part of this same run.


def _outline(request: Request, index: int, reporter: _Reporter) -> str | None:
    from lanework.engine.experiment.inspection import outline_workload

    from .networks import load_workload

    settings = request.orders[index].settings
    reporter.send(outline_workload(load_workload(settings), settings))
    return None


def _enforce(limits: Limits, reporter: _Reporter) -> None:
    deadline, process = time.monotonic() + limits.seconds, psutil.Process()
    while time.monotonic() < deadline and _memory_bytes(process) < limits.memory_mib * 2**20:
        time.sleep(0.05)
    limit = f"{limits.seconds:g} seconds" if time.monotonic() >= deadline else f"{limits.memory_mib:,g} MiB of memory"
    reporter.finish(_failed(f"The run passed this server's limit of {limit}."))


def _memory_bytes(process: psutil.Process) -> int:
    """Forked lanes share the worker's pages, so only their own count."""
    total = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total


def _end_with_parent(pid: int) -> None:
    """This polls: on Windows, a thread that is blocked on standard input hangs the import of NumPy."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    kill_group(os.getpid())


if __name__ == "__main__":
    main(*sys.argv[1:])
