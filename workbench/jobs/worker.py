"""The worker process: it reads a Request, trains, writes Runs, and reports Status lines."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from lanework.engine.errors import LaneworkError, RunError
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import save_run

from .job import Limits, Request, Status, kill_group

# How long to wait for the other ranks before leaving. After a failure, they may never come.
_PATIENCE_S = {"complete": 120.0, "failed": 5.0}


class _Reporter:
    def __init__(self, channel: BinaryIO) -> None:
        self._channel = channel
        self._sending = threading.RLock()

    def progress(self, done: float, message: str) -> None:
        self._send(Status(done=done, message=message))

    def finish(self, status: Status) -> NoReturn:
        sys.stdout.flush()
        with self._sending:
            self._send(status)
            os._exit(0)  # After a CUDA fault, an orderly shutdown can hang or print pages of errors.

    def _send(self, status: Status) -> None:
        with self._sending:
            self._channel.write(status.model_dump_json().encode() + b"\n")
            self._channel.flush()


def main() -> None:
    request = Request.model_validate_json(sys.stdin.buffer.readline())
    reporter = _Reporter(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What the user's code prints must not mix with the Status lines.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    lock = FileLock(request.lock)  # Held until the process ends, when the GPU is really free.
    group = None
    try:
        if not request.rank:  # The other ranks wait for the first.
            _lock_device(lock, reporter)
        if request.limits:
            threading.Thread(target=_enforce, args=(request.limits, reporter), daemon=True).start()
        reporter.progress(0.0, "loading PyTorch")
        if request.rank is not None:
            from .rank_group import RankGroup

            group = RankGroup(request.orders[0].settings.device, lambda cause: reporter.finish(_failed(cause)))
        errors = "\n".join(filter(None, (_fulfil(request, index, reporter) for index in range(len(request.orders)))))
        status = _failed(errors) if errors else Status(state="complete", done=1.0, message="done")
    except LaneworkError as error:
        status = Status(state="failed", message=str(error), exit_status=error.exit_status)
    except Exception as error:  # noqa: BLE001 - the last chance to name the cause to the user.
        from lanework.engine.experiment.experiment import explain

        status = _failed(explain(error))
    if group:
        group.leave(_PATIENCE_S[status.state])
    reporter.finish(status)


def _failed(message: str) -> Status:
    return Status(state="failed", message=message, exit_status=1)


def _lock_device(lock: BaseFileLock, reporter: _Reporter) -> None:
    """Wait until no other run is measuring: two at once would spoil each other's timings."""
    folder = Path(lock.lock_file).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        reporter.progress(0.0, "waiting for another run to finish")
        lock.acquire()
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror}.") from error


def _fulfil(request: Request, index: int, reporter: _Reporter) -> str | None:
    from lanework.engine.experiment.experiment import run_with_knobs

    from .networks import knobs_for, load_workload

    order = request.orders[index]

    def progress(done: float, doing: str) -> None:
        reporter.progress((index + done) / len(request.orders), doing)

    def save(run: Run) -> None:
        if run.results and not request.rank:
            save_run(run, order.path)

    run = run_with_knobs(load_workload(order.settings), order.settings, knobs_for(order.settings), progress, save)
    save(run)
    return run.error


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


def _end_with_parent() -> None:
    while os.read(0, 1024):
        pass
    kill_group(os.getpid())


if __name__ == "__main__":
    main()
