"""The process that predicts for the server. It imports PyTorch once, and forks a copy of itself for each prediction.

    server ── PredictionRequest ─▶ this process ── fork ─▶ copy: predicts, writes its outcome to a file, and exits
           ◀─ the copy's pid ────┘

So a network that hangs, crashes or changes global state harms only its own copy, and each copy reads the user's files
anew. Windows cannot fork. There the process takes one request itself, and the server starts another.
"""

import gc
import os
import select
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from filelock import FileLock, Timeout

from lanework.engine.runs.folders import device_lock
from lanework.engine.runs.output_files import write_atomically

from .logs import configure_logging
from .messages import PredictionOutcome, PredictionRequest, Status
from .worker import exit_with_parent, hide_gpus, status_for_error

_NEEDED_BY_ALL = ("lanework.workbench.jobs.networks", "torch._dynamo", "sklearn.datasets")
# Each takes seconds, so these are imported only while no request is waiting, and no run is being timed.
_NEEDED_BY_SOME = (
    "torchvision.models",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "timm",
)
_GC_THRESHOLD = 100_000  # New objects between collections. A prediction makes many, and little garbage.
_NICENESS = 5  # Pages, and a run that is being timed, come first.


def main(server_pid: int) -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What the user's code prints must not mix with the replies.
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    hide_gpus()
    gc.disable()  # Imports create millions of objects, and almost no garbage.
    for name in _NEEDED_BY_ALL:
        _preload(name)
    if not hasattr(os, "fork"):
        if line := requests.readline():
            replies.write(b"%d\n" % os.getpid())
            _predict(PredictionRequest.model_validate_json(line), server_pid)
        return

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the copies.
    to_preload = list(_NEEDED_BY_SOME)
    while True:
        while to_preload and not select.select([requests], [], [], 1.0)[0]:
            if not _is_a_run_measuring():
                _preload(to_preload.pop(0))
        if not (line := requests.readline()):
            return
        pid = os.fork()
        if pid == 0:
            requests.close()
            replies.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            os.nice(_NICENESS)
            _predict(PredictionRequest.model_validate_json(line), server_pid)
        with suppress(OSError):  # Both set the group, so that it exists before the server can try to kill it.
            os.setpgid(pid, pid)
        replies.write(b"%d\n" % pid)


def _preload(name: str) -> None:
    """Import a module. An error here recurs in the prediction that needs it, which reports it."""
    with suppress(ImportError, OSError):
        import_module(name)
    gc.freeze()  # A collection in a copy would otherwise touch, and so duplicate, every page.


def _is_a_run_measuring() -> bool:
    try:
        if not device_lock().exists():  # Making it would also make its folder, which a run keeps private.
            return False
        with FileLock(device_lock(), timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # No run can take such a lock either.
        return False


def _predict(request: PredictionRequest, server_pid: int) -> NoReturn:
    try:
        gc.set_threshold(_GC_THRESHOLD)
        gc.enable()
        sys.dont_write_bytecode = True  # Python would miss a second edit of an imported file within one second.
        threading.Thread(target=exit_with_parent, args=(server_pid,), daemon=True).start()
        write_atomically(request.outcome_path, _outcome_of(request).model_dump_json().encode())
        sys.stdout.flush()
    finally:
        os._exit(0)


def _outcome_of(request: PredictionRequest) -> PredictionOutcome:
    try:
        configure_logging()
        from .networks import predict_network

        return PredictionOutcome(status=Status.finished(error=None), run=predict_network(request.settings))
    except Exception as error:  # noqa: BLE001 - the last chance to tell the user the cause.
        return PredictionOutcome(status=status_for_error(error, request.settings))


if __name__ == "__main__":
    main(int(sys.argv[1]))
