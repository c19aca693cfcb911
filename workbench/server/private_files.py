"""The parts of the data folder that other accounts must not read: tokens, names, runs and source files."""

import html
import os
import secrets
import stat
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from lanework.engine.errors import InputError
from lanework.engine.runs import folders

_PRIVATE_FOLDERS = ("runs", "tickets", "networks", "drafts", "solved", "uploads", "class", "access")
_TOKEN_BYTES = 24


def protect_data_folder() -> None:
    """Make the private folders, and close those that exist to other accounts.

    An existing data folder keeps its own mode, because LANEWORK_HOME may name one that has other uses.
    """
    folder = folders.home()
    try:
        folder.mkdir(folders.OWNER_ONLY, parents=True, exist_ok=True)
        for name in _PRIVATE_FOLDERS:
            folder = folders.home() / name
            folder.mkdir(folders.OWNER_ONLY, exist_ok=True)
            folder.chmod(folders.OWNER_ONLY)
            if not is_private(folder):
                raise PermissionError(0, "it belongs to another account, or its file system has no permissions")
    except OSError as error:
        raise InputError(
            f"Cannot make {folder} private: {error.strerror}. Set LANEWORK_HOME to a folder of your own."
        ) from error


def token_path() -> Path:
    return folders.home() / "access" / "token"


def owner_token() -> str:
    """Return the local server's token, creating it on first use.

    A token that other accounts could have read or written is replaced.
    """
    path = token_path()
    try:
        with FileLock(path.with_suffix(".lock"), mode=0o600):  # Two servers that start together must agree.
            token = ""
            if path.exists() and is_private(path):
                token = path.read_text(encoding="ascii", errors="ignore").strip()
            if len(token) < _TOKEN_BYTES:
                token = secrets.token_hex(_TOKEN_BYTES)
                write_private(path, f"{token}\n")
    except OSError as error:
        raise InputError(f"Cannot keep the access token in {path}: {error.strerror}.") from error
    return token


def write_redirect_page(link: str, port: int) -> Path:
    """Write a private HTML file that forwards to `link`, and return its path.

    The browser is given this file and not the link, because every account can read a process's command line.
    """
    path = token_path().with_name(f"open-{port}.html")
    target = html.escape(link)
    write_private(
        path,
        f'<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="0;url={target}">'
        f'<title>Lanework</title><a href="{target}">Open Lanework</a>\n',
    )
    return path


def is_private(path: Path) -> bool:
    """Return whether a file or folder belongs to this account, and is closed to others."""
    if sys.platform == "win32":  # Windows has no modes. The data folder inherits the access list of the user's profile.
        return True
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def write_private(path: Path, text: str) -> None:
    """Replace a file with one that only this account can read, from the moment that it exists."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
