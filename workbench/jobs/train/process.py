"""Starts and ends Lanework's part in one of a script's processes. It imports torch only if the script has."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util as multiprocessing_util
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from lanework import engine
from lanework.engine.activity import logger
from lanework.engine.analysis.script_training import replay_count, training_summary
from lanework.engine.errors import LaneworkError, first_line
from lanework.engine.runs.folders import new_run_path, runs_folder
from lanework.engine.runs.run_file import save_run

from ..logs import configure_logging
from .request import TrainRequest

if TYPE_CHECKING:
    from lanework.engine.loops.train.session import TrainingSession

_ENGINE_FOLDER = str(Path(engine.__file__).parent)
_NO_TRAINING = f"{replay_count(0, 0)}: the script ran no backward pass."


def start(request_json: str, *, is_first: bool) -> Callable[[], None]:
    """Start replaying what the script trains. Return the function to call as the process exits."""
    process = _TrainedProcess(TrainRequest.model_validate_json(request_json), is_first=is_first)
    if "torch" in sys.modules:
        configure_logging()
        logger.addFilter(_is_asked_for)
        process.start_session()
        if not logger.isEnabledFor(logging.DEBUG):
            _hide_own_frames()
        multiprocessing_util.register_after_fork(process, _TrainedProcess.after_fork)
    return process.finish


def _is_asked_for(record: logging.LogRecord) -> bool:
    """Keep Lanework's records out of the script's own log, although that gives the root logger a low level."""
    return logger.level != logging.NOTSET or record.levelno >= logging.WARNING


class _TrainedProcess:
    """Each process that trains prints a summary. If none does, the first process says so."""

    def __init__(self, request: TrainRequest, *, is_first: bool) -> None:
        self._request = request
        self._is_first = is_first
        self._pid = os.getpid()
        self._session: TrainingSession | None = None
        self._runs_folder = runs_folder().absolute()  # The script may change its directory, or its environment.

    def start_session(self) -> None:
        from lanework.engine.loops.train.session import TrainingSession

        self._session = TrainingSession(self._request.settings, self._request.arguments)
        self._session.start()

    def after_fork(self) -> None:
        """Start afresh in a process that `multiprocessing` has forked, unless its parent was already training."""
        if self._session and not self._session.has_trained:
            self._session.close()
            self._pid, self._is_first = os.getpid(), False
            self.start_session()
            multiprocessing_util.Finalize(None, self.finish, exitpriority=0)  # It runs no `atexit` function.

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        session, self._session = self._session, None
        summary = self._summary(session) if session and session.has_trained else None
        marker = self._request.marker
        with suppress(OSError):
            if self._is_first:
                summary = summary or (None if marker.exists() else _NO_TRAINING)
                marker.unlink(missing_ok=True)
            elif summary:
                marker.touch()
        if summary:
            _print(summary)

    def _summary(self, session: "TrainingSession") -> str:
        if session.rank:
            return f"{replay_count(*session.counts())} on rank {session.rank}."
        try:
            run = session.finish()
            summary = training_summary(run)
        except Exception as error:  # noqa: BLE001 - as after a CUDA error, which the script has already reported.
            logger.debug("Summarising failed.", exc_info=True)
            return f"{replay_count(*session.counts())}.\nLanework failed to summarise the rest: {first_line(error)}"
        path = self._runs_folder / new_run_path(run.network).name
        try:
            save_run(run, path)
        except LaneworkError as error:
            return f"{summary}\nThe Run was not saved. {error}"
        return f"{summary}\nSaved as {path}"


def _print(summary: str) -> None:
    """Write to standard error, after all that the script printed. It may have replaced or closed its streams."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with suppress(OSError):
        os.write(2, f"{summary}\n".encode(getattr(sys.__stderr__, "encoding", "utf-8"), errors="replace"))


def _hide_own_frames() -> None:
    """Leave Lanework's frames out of the traceback of an error that ends the script."""
    show = sys.excepthook

    def show_without_own_frames(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        waiting, seen = [error], set()
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen.add(id(item))
                item.__traceback__ = _without_own_frames(item.__traceback__)
                waiting += filter(None, (item.__cause__, item.__context__))
        show(kind, error, error.__traceback__)

    sys.excepthook = show_without_own_frames


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_ENGINE_FOLDER):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
