"""Runs one of the sample scripts in a process of its own, a stage at a time. See `sample_nets/scripts/harness.py`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import psutil

from .process_signals import signal_each

SCRIPTS_FOLDER = Path(str(files("lanework.sample_nets"))) / "scripts"

AS_WRITTEN = "python"
TRAIN = "train"
TRAIN_FUSED = "train --fuse"
PROFILE = "profile"
COMPILE_MODES = ("default", "reduce-overhead")

_STAGE_MARK = "@stage"
_PROFILED_STEPS = 400  # More than `profile` ever takes.


class PacedScript:
    """A script that waits between its stages. `figures` collects what it reports, and `log` gets all that it prints."""

    def __init__(self, script: str, method: str, *, on_gpu: bool, log: Path, environment: dict[str, str]) -> None:
        self.script = script
        self.method = method
        self.log = log
        self.run_file = log.with_suffix(".json.gz")  # Where `profile` writes its Run.
        self.figures: dict[str, float] = {}
        command = [str(SCRIPTS_FOLDER / f"{script}.py"), "--paced"]
        environment = {**os.environ, **environment}
        if on_gpu:
            command.append("--big")
        else:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if method in COMPILE_MODES:
            command += ["--compile", method]
        elif method == PROFILE:
            flags = ["--schedules", "serial", "--out", str(self.run_file)]
            command = ["-m", "lanework.workbench", PROFILE, *flags, *command, "--steps", str(_PROFILED_STEPS)]
        elif method != AS_WRITTEN:
            command = ["-m", "lanework.workbench", *method.split(), *command]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, *command], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment, text=True
        )

    def wait_for_stage(self) -> None:
        """Return once the script has ended a stage, or has exited."""
        assert self._process.stdout
        with self.log.open("a", encoding="utf-8", buffering=1) as log:
            for line in self._process.stdout:
                log.write(line)
                if line.startswith(_STAGE_MARK):
                    self.figures |= json.loads(line.removeprefix(_STAGE_MARK))
                    return

    def run_stage(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # It has failed, and so reports no figures.
            os.write(self._process.stdin.fileno(), b"\n")
        self.wait_for_stage()

    def suspend_at_first_step(self) -> None:
        """`profile` gives a script no standard input, so there it does not wait by itself."""
        self.wait_for_stage()
        self._signal_children(psutil.Process.suspend)

    def resume_to_end(self) -> None:
        self._signal_children(psutil.Process.resume)
        assert self._process.stdout
        with self.log.open("a", encoding="utf-8") as log:
            log.writelines(self._process.stdout)

    def kill(self) -> None:
        """End the script and the processes that it started, if they are still running."""
        self._signal_children(psutil.Process.kill)
        self._process.kill()
        self._process.wait()

    def _signal_children(self, send: Callable[[psutil.Process], None]) -> None:
        with suppress(psutil.NoSuchProcess):
            signal_each(send, psutil.Process(self._process.pid).children(recursive=True))
