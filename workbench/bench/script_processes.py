"""Runs one of the sample scripts in a process of its own, a stage at a time. See `sample_nets/scripts/harness.py`."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import psutil

SCRIPTS_FOLDER = Path(str(files("lanework.sample_nets"))) / "scripts"

AS_WRITTEN = "python"
TRAIN = "train"
TRAIN_FUSED = "train --fuse"
COMPILE_MODES = ("default", "reduce-overhead")

_STAGE_MARK = "@stage"


class PacedScript:
    """A script that waits between its stages. `figures` collects what it reports, and `log` gets all that it prints."""

    def __init__(self, script: str, method: str, *, on_gpu: bool, log: Path, environment: dict[str, str]) -> None:
        self.script = script
        self.method = method
        self.log = log
        self.figures: dict[str, float] = {}
        command = [str(SCRIPTS_FOLDER / f"{script}.py"), "--paced"]
        environment = {**os.environ, **environment}
        if on_gpu:
            command.append("--big")
        else:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if method in COMPILE_MODES:
            command += ["--compile", method]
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

    def kill(self) -> None:
        """End the script and the processes that it started, if they are still running."""
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.wait()
