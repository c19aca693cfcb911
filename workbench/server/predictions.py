"""The server's predictions. They run beside the queue of runs, in copies of one warm worker, and use no GPU.

job = predictor().submit(settings, limited=True)
if job.wait().state == "complete":
    show(job.run)
"""

import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from lanework.engine.errors import RunError
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run
from lanework.engine.spec.settings import Settings

from ..jobs.messages import Limits, PredictionOutcome, PredictionRequest, Status
from ..jobs.processes import kill_group, memory_bytes

VISITOR_LIMITS = Limits(seconds=60, memory_mib=3072)
OWNER_LIMITS = Limits(seconds=900, memory_mib=math.inf)
MAX_UNFINISHED = 200
# More than a small machine has cores, so that a sample network need not wait for a few large ones.
_MAX_AT_ONCE = min(max(os.cpu_count() or 1, 4), 8)
_POLL_S = 0.02
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # A thread pool does not survive a fork.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # Otherwise macOS kills a copy that looks up the proxy settings.
}
_CANCELLED = Status(state="cancelled", message="The prediction was cancelled.", exit_status=130)
_CRASHED = Status.failure("The prediction's process ended early. The network's code crashed it, or memory ran out.")


class PredictionJob:
    """One prediction. `run` is set before `status` becomes complete."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.settings = settings
        self.limits = limits
        self.status = Status(message="predicting")
        self.run: Run | None = None
        self.peak_memory_mib = 0.0  # Of its process, including what that shares with the worker.
        self._lock = threading.Lock()
        self._ended = threading.Event()

    @property
    def running(self) -> bool:
        return self.status.state == "running"

    def wait(self, timeout_s: float | None = None) -> Status:
        """Wait until the prediction has ended, or until the timeout."""
        self._ended.wait(timeout_s)
        return self.status

    def cancel(self) -> Status:
        """End the prediction, unless it has ended already. Return its final status."""
        self.finish(PredictionOutcome(status=_CANCELLED))
        return self.status

    def finish(self, outcome: PredictionOutcome) -> None:
        """Set the outcome. Only the first counts."""
        with self._lock:
            if self.running:
                self.run, self.status = outcome.run, outcome.status
                self._ended.set()


class Predictor:
    """Keeps the worker warm, and follows each prediction from a thread. It is safe to use from many threads."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._worker_lock = threading.Lock()
        self._request_lock = threading.Lock()
        self._slots = threading.Semaphore(_MAX_AT_ONCE)
        self._room = threading.Semaphore(MAX_UNFINISHED)

    def warm_up(self) -> None:
        """Start the worker, so that its imports are done by the first prediction. This does not wait for them."""
        with suppress(OSError):  # The first prediction reports it.
            self._live_worker()

    def submit(self, settings: Settings, *, limited: bool) -> PredictionJob:
        """Start a prediction, or queue it. `limited` is for anyone but the server's owner."""
        job = PredictionJob(settings, VISITOR_LIMITS if limited else OWNER_LIMITS)
        if self._room.acquire(blocking=False):
            threading.Thread(target=self._run, args=(job,), daemon=True).start()
        else:
            job.finish(_failure(f"{MAX_UNFINISHED} predictions are waiting already. Try again shortly."))
        return job

    def close(self) -> None:
        """End the worker. A later prediction starts another."""
        with self._worker_lock:
            if self._worker:
                with suppress(OSError), self._worker:
                    self._worker.kill()
            self._worker = None

    def _run(self, job: PredictionJob) -> None:
        try:
            with self._slots, tempfile.TemporaryDirectory(prefix="lanework-", ignore_cleanup_errors=True) as folder:
                if job.running:
                    request = PredictionRequest(settings=job.settings, outcome_path=Path(folder) / "outcome.json")
                    _follow(job, self._start(request), request.outcome_path)
        except OSError as error:
            job.finish(_failure(f"Cannot start a prediction: {error.strerror}."))
        except RunError as error:
            job.finish(_failure(str(error)))
        finally:
            job.finish(PredictionOutcome(status=_CRASHED))
            self._room.release()

    def _start(self, request: PredictionRequest) -> int:
        """Send a request to the worker, and return the id of the process that predicts it."""
        with self._request_lock:
            for _ in range(2):  # The worker may have been killed a moment ago.
                worker = self._live_worker()
                assert worker.stdin and worker.stdout
                with suppress(OSError, ValueError):
                    worker.stdin.write(request.model_dump_json().encode() + b"\n")
                    worker.stdin.flush()
                    pid = int(worker.stdout.readline())
                    if not hasattr(os, "fork"):  # The worker is used up.
                        self._worker = None
                        self.warm_up()
                    return pid
                self.close()
        raise RunError("The prediction worker could not start. The server's terminal shows why.")

    def _live_worker(self) -> "subprocess.Popen[bytes]":
        with self._worker_lock:
            if self._worker is None or self._worker.poll() is not None:
                self._worker = start_prediction_worker()
            return self._worker


def start_prediction_worker() -> "subprocess.Popen[bytes]":
    # -P keeps the user's folder, which may hold a `random.py` of its own, off the import path.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "lanework.workbench.jobs.prediction_worker", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _WORKER_ENVIRONMENT,
        start_new_session=True,
    )


def _follow(job: PredictionJob, pid: int, outcome_path: Path) -> None:
    """Finish the job when its process does, or kill the process when the job is cancelled or passes a limit."""
    limits = job.limits
    deadline = time.monotonic() + limits.seconds
    try:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while job.wait(_POLL_S).state == "running" and not outcome_path.exists():
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                job.peak_memory_mib = max(job.peak_memory_mib, memory_bytes(process) / 2**20)
                if time.monotonic() > deadline:
                    job.finish(_failure(f"The prediction passed this server's limit of {limits.seconds:g} seconds."))
                elif job.peak_memory_mib > limits.memory_mib:
                    limit = f"{limits.memory_mib:,g} MiB of memory"
                    job.finish(_failure(f"The prediction passed this server's limit of {limit}."))
    finally:
        kill_group(pid)  # The network's code may have started processes too.
    if job.running and outcome_path.exists():
        job.finish(PredictionOutcome.model_validate_json(outcome_path.read_bytes()))


def _failure(message: str) -> PredictionOutcome:
    return PredictionOutcome(status=Status.failure(message))


_creation_lock = threading.Lock()


def predictor() -> Predictor:
    """Return the one Predictor of the current data folder."""
    with _creation_lock:
        return _predictor_of(folders.home())


@cache
def _predictor_of(home: Path) -> Predictor:
    return Predictor()
