"""The paths in Lanework's data folder."""

import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath

from platformdirs import user_data_path

_TIMESTAMP_FORMAT = "%Y%m%d-%H%M%S"
SUFFIX = ".json.gz"
OWNER_ONLY = 0o700


def home() -> Path:
    """Return the data folder: LANEWORK_HOME, or else the platform's usual place."""
    return Path(os.environ.get("LANEWORK_HOME") or user_data_path("lanework", appauthor=False)).expanduser()


def runs_folder() -> Path:
    return home() / "runs"


def networks_folder() -> Path:
    """Return the folder for the texts that were run from the workbench's editor."""
    return home() / "networks"


def make_folder(folder: Path) -> None:
    """Create a folder and its parents. If those include the data folder or `runs`, other accounts cannot read them."""
    for private_folder in (home(), runs_folder()):
        target = Path(os.path.realpath(private_folder))
        if Path(os.path.realpath(folder)).is_relative_to(target):
            target.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def slug(text: str) -> str:
    """Return a short form of `text` that is safe in a file name or a URL."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-40:].strip("-") or "run"


def new_run_path(network: str) -> Path:
    """Return a unique path for a new Run. The names sort by time.

    The name leaves out the folders of the network's file, whichever kind of slash separates them.
    """
    timestamp = datetime.now(UTC).strftime(_TIMESTAMP_FORMAT)
    return runs_folder() / f"{timestamp}-{slug(PureWindowsPath(network).name)}-{secrets.token_hex(3)}{SUFFIX}"


def submission_time(run_path: Path) -> datetime | None:
    """Return when `new_run_path` made this path, or None if it has another name."""
    date, _, rest = run_path.name.partition("-")
    try:
        return datetime.strptime(f"{date}-{rest.partition('-')[0]}", _TIMESTAMP_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return None


def device_lock() -> Path:
    """Return the lock file that a run holds while it measures, since two runs would spoil each other's timings."""
    return home() / "device.lock"
