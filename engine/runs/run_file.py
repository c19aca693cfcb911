"""Reading and writing a Run as strict JSON, gzipped if the name ends in `.gz`."""

import gzip
import os
import re
import stat
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from ..errors import InputError, RunError
from .outside_files import once_free, parse_json, read_bytes
from .run import FORMAT, Run, RunHeader

_HEADER_BYTES = 16_384


def load_run(path: str | os.PathLike[str]) -> Run:
    return parse_run(read_bytes(Path(path)), Path(path).name)


def load_header(path: Path) -> RunHeader:
    """Quick for a file that Lanework wrote. Any other is read whole, which also names what is wrong."""
    with suppress(OSError, EOFError, zlib.error, ValueError), gzip.open(path) as file:
        header = RunHeader.model_validate(from_json(file.read(_HEADER_BYTES), allow_partial=True))
        if header.format == FORMAT:
            return header
    return load_run(path)


def parse_run(content: bytes, name: str) -> Run:
    document = parse_json(content, name)
    version = document.get("format") if isinstance(document, dict) else None
    if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(version)):  # A tool that rewrote the file may have made it 1.0.
        raise InputError(f'{name} is not a Lanework Run: it has no "format" number.')
    if float(str(version)) > FORMAT:
        raise InputError(
            f"{name} has format {version}, and this Lanework reads up to format {FORMAT}. Upgrade Lanework."
        )
    try:
        return Run.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{name} is damaged at {place}: {problem['msg']}.") from error


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    content = run.model_dump_json().encode()
    target = Path(path)
    write_atomically(target, gzip.compress(content, 6, mtime=0) if target.suffix == ".gz" else content)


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
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("wb") as file:
            if target.exists():
                _copy_permissions(target, temporary)  # First, so that private content is never readable by others.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        once_free(lambda: temporary.replace(target))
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
