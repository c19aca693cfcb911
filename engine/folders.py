"""Where Lanework keeps what it saves."""

import os
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    return Path(os.environ.get("LANEWORK_HOME") or user_data_path("lanework", appauthor=False)).expanduser()
