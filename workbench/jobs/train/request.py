"""What `lanework train` was asked to do. It reaches the script's processes through their environment."""

import os
import sys
from pathlib import Path

from pydantic import BaseModel

from lanework.engine.spec.settings import Settings


class TrainRequest(BaseModel, frozen=True):
    settings: Settings  # `network` is the script, and the last of `schedules` is the one to replay under.
    arguments: tuple[str, ...]
    marker: Path  # A process that the script started creates this file if it prints a summary.

    def environment(self) -> dict[str, str]:
        """Return the environment in which this Python, and any that it starts, runs startup/sitecustomize.py."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return dict(os.environ) | {
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            "LANEWORK_TRAIN_PREFIX": sys.prefix,
            "LANEWORK_TRAIN_FIRST_PROCESS": "1",
            "LANEWORK_TRAIN_REQUEST": self.model_dump_json(),
        }
