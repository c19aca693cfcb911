"""Replaces `lanework train` with a Python that runs the script."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from lanework.engine.errors import InputError
from lanework.engine.spec.schedules import AUTO, EAGER, FUSED, ScheduleSpec
from lanework.engine.spec.settings import Settings

from .request import TrainRequest


def train_script(script: str, arguments: list[str], schedule: str, *, fuse: bool) -> NoReturn:
    """Run the script in this very process, so that its streams, signals and exit status are its own."""
    marker = Path(tempfile.gettempdir(), f"lanework-train-{secrets.token_hex(8)}")
    request = TrainRequest(settings=_settings(script, schedule, fuse), arguments=_printable(arguments), marker=marker)
    is_unbuffered = getattr(sys.stdout, "write_through", False)  # torchrun starts Python with -u.
    command = [sys.executable, *(["-u"] if is_unbuffered else []), "--", script, *arguments]
    if sys.platform == "win32":  # There `exec` starts a new process, and the shell does not wait for it.
        signal.signal(signal.SIGINT, lambda *_: None)  # The script gets Ctrl+C too, and decides what it means.
        sys.exit(subprocess.run(command, env=request.environment(), check=False).returncode)
    os.execve(sys.executable, command, request.environment())


def _settings(script: str, schedule: str, fuse: bool) -> Settings:
    if not (Path(script).is_file() or Path(script, "__main__.py").is_file()):
        raise InputError(f"There is no file {script}. Name a training script, such as train.py, before its arguments.")
    spec = ScheduleSpec.parse(schedule).checked()
    if EAGER in spec or spec.splits_batch_by:
        raise InputError(f"train takes schedules of the whole batch, such as {AUTO}, and not {schedule}.")
    if FUSED in spec and not fuse:
        raise InputError(f"{schedule} rounds differently from your script. To allow that, add --fuse.")
    return Settings.parse(network=_printable([script])[0], schedules=(schedule,), fuse=fuse)


def _printable(words: list[str]) -> tuple[str, ...]:
    """Return the words as JSON can hold them. A file's name need not be valid Unicode."""
    return tuple(word.encode(errors="replace").decode() for word in words)
