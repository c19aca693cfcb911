"""Where Lanework keeps what it saves."""

import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath

from platformdirs import user_data_path

SUFFIX = ".json.gz"


def home() -> Path:
    return Path(os.environ.get("LANEWORK_HOME") or user_data_path("lanework", appauthor=False)).expanduser()


def runs_folder() -> Path:
    return home() / "runs"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-40:].strip("-") or "run"


def new_run_path(network: str) -> Path:
    """Names sort by time, never collide, and tell nothing of a file's folders, with either kind of slash."""
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    return runs_folder() / f"{stamp}-{slug(PureWindowsPath(network).name)}-{secrets.token_hex(3)}{SUFFIX}"


def device_lock() -> Path:
    """Held by whoever is measuring, since two runs at once would spoil each other's timings."""
    return home() / "device.lock"
