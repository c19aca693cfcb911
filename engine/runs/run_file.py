"""Reading and writing a Run as strict JSON, gzipped if the name ends in `.gz`."""

import gzip
import os
import re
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
    """A reader sees the old file or the new one, never a part; a failure leaves the old one."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            once_free(lambda: draft.replace(path))
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error
