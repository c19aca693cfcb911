"""Writes output files safely, and checks beforehand that they can be written."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, RunError
from .folders import make_folder
from .input_files import retry_while_locked


def require_writable(path: Path) -> None:
    """Raise InputError if `write_atomically` could not write `path`. Nothing is left on disk."""
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        # A rename would replace a read-only file, and os.access lets root write to any.
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise InputError(f"Cannot write {path}: it is read-only.")
        if path.exists() and not path.is_file():
            return
        target = Path(os.path.realpath(path))
        if target.is_symlink():
            raise InputError(f"Cannot write {path}: its symbolic links form a loop.")
        folder = next(parent for parent in target.parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise InputError(f"Cannot write {path}: {folder} is a file.")
        # Permission bits do not show a read-only mount, a quota or a name that is too long, so try it.
        probe = folder / _temporary_name(target)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees its old content or its new content, and a failure leaves the old.

    A symlink is written through, and an existing file keeps its permissions.
    """
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A device or a pipe, such as /dev/null, must not be replaced by a file.
        else:
            _replace_file(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def _replace_file(target: Path, content: bytes) -> None:
    make_folder(target.parent)
    temporary = target.with_name(_temporary_name(target))
    try:
        with temporary.open("wb") as file:
            if target.exists():
                _copy_permissions(target, temporary)  # First, so that private content is never readable by others.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        retry_while_locked(lambda: temporary.replace(target))
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group and mode, as far as this user and this file system allow."""
    status = source.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with suppress(OSError):
        destination.chmod(stat.S_IMODE(status.st_mode))


def _temporary_name(target: Path) -> str:
    return f".{target.name}.{os.urandom(4).hex()}.tmp"
