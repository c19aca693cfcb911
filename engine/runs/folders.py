"""The paths in Lanework's data folder."""

import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath

from platformdirs import user_data_path

SUFFIX = ".json.gz"


def home() -> Path:
    """Return the data folder: LANEWORK_HOME, or else the platform's usual place."""
    return Path(os.environ.get("LANEWORK_HOME") or user_data_path("lanework", appauthor=False)).expanduser()


def runs_folder() -> Path:
    return home() / "runs"


def slug(text: str) -> str:
    """Return a short form of `text` that is safe in a file name or a URL."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-40:].strip("-") or "run"


def new_run_path(network: str) -> Path:
    """Return a unique path for a new Run. The names sort by time.

    The name leaves out the folders of the network's file, whichever kind of slash separates them.
    """
    timestamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    return runs_folder() / f"{timestamp}-{slug(PureWindowsPath(network).name)}-{secrets.token_hex(3)}{SUFFIX}"


def device_lock() -> Path:
    """Return the lock file that a run holds while it measures, since two runs would spoil each other's timings."""
    return home() / "device.lock"
