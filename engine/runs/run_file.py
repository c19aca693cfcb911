"""Reads and writes a Run as strict JSON, gzipped if the file's name ends in `.gz`."""

import gzip
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError
from pydantic_core import from_json

from ..errors import InputError
from .input_files import MAX_UNPACKED_BYTES, parse_json, read_bytes
from .output_files import write_atomically
from .run import FORMAT, Algorithms, Kernel, OperationNode, PlannedLaunch, Run, RunHeader, ScheduleResult

_HEADER_BYTES = 16_384
_UNREAD = "(unread)"  # No file has this key, so a field with this alias keeps its default.


class _ResultWithoutTimeline(ScheduleResult):
    timeline: tuple[Kernel, ...] | None = Field(default=None, validation_alias=_UNREAD)
    operations: tuple[OperationNode, ...] = Field(default=(), validation_alias=_UNREAD)
    plan: tuple[PlannedLaunch, ...] = Field(default=(), validation_alias=_UNREAD)
    algorithms: Algorithms | None = Field(default=None, validation_alias=_UNREAD)


class _RunWithoutTimelines(Run):
    results: tuple[_ResultWithoutTimeline, ...]


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a saved Run, or raise an InputError that says what is wrong with the file."""
    return parse_run(read_bytes(Path(path)), Path(path).name)


def load_header(path: Path) -> RunHeader:
    """Read a Run's header, from just the start of the file if Lanework wrote it.

    Any other file is read whole, which also gives the right error for a damaged one.
    """
    with suppress(OSError, EOFError, zlib.error, ValueError), gzip.open(path) as file:
        header = RunHeader.model_validate(from_json(file.read(_HEADER_BYTES), allow_partial=True))
        if header.format == FORMAT:
            return header
    return load_run(path)


def load_without_timelines(path: Path) -> Run:
    """Read a Run without its kernels and operations, which is several times faster if Lanework wrote the file.

    Any other file is read whole, which also gives the right error for a damaged one.
    """
    with suppress(OSError, EOFError, zlib.error, ValueError), gzip.open(path) as file:
        run = _RunWithoutTimelines.model_validate_json(file.read(MAX_UNPACKED_BYTES))
        if run.format == FORMAT:
            return run
    return load_run(path)


def parse_run(content: bytes, name: str) -> Run:
    """Parse the content of a Run file. `name` is what error messages call it."""
    document = parse_json(content, name)
    version = document.get("format") if isinstance(document, dict) else None
    if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(version)):  # A tool that rewrote the file may have made it 1.0.
        raise InputError(f'{name} is not a Lanework Run: it has no "format" number.')
    if float(str(version)) > FORMAT:
        raise InputError(
            f"{name} has format {version}, and this Lanework reads up to format {FORMAT}. Upgrade Lanework."
        )
    try:
        return _upgraded(Run.model_validate(document))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{name} is damaged at {place}: {problem['msg']}.") from error


def _upgraded(run: Run) -> Run:
    """Classify the notes of a file from before `Run.warning_notes`. Those releases wrote a fixed set of notes."""
    if "warning_notes" in run.model_fields_set:
        return run
    warnings = tuple(note for note in run.notes if note.startswith(("Other programs ", "This PyTorch ")))
    about_losses = tuple(note for note in run.notes if note.startswith("Losses and accuracies "))
    return run.model_copy(update={"warning_notes": warnings, "loss_notes": about_losses})


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    """Write a Run atomically, or raise RunError."""
    content = run.model_dump_json().encode()
    target = Path(path)
    if target.suffix == ".gz":
        content = gzip.compress(content, compresslevel=6, mtime=0)
    write_atomically(target, content)
