"""Saved runs: one file each, in the user's data folder or LANEWORK_HOME."""

import gzip
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from lanework.engine.errors import InputError, RunError
from lanework.engine.runs.folders import SUFFIX, device_lock, new_run_path, runs_folder
from lanework.engine.runs.run import Run, RunHeader
from lanework.engine.runs.run_file import load_header, load_run, parse_run, save_run
from lanework.sample_nets import RECORDED_RUNS, RECORDED_TECHNIQUES

from .privacy import is_hosted, visible, visible_fields, visible_run


@dataclass(frozen=True)
class Entry:
    """A Run file, as far as its first lines tell."""

    id: str
    path: Path
    modified_ns: int
    recorded: bool
    header: RunHeader | None = field(compare=False)
    damage: str | None = None

    def load(self) -> Run:
        return _load(self.path, self.modified_ns)

    def content(self) -> bytes:
        """The Run file, gzipped, as `load` shows it."""
        return gzip.compress(self.load().model_dump_json().encode(), 6, mtime=0)


def saved_entries() -> list[Entry]:
    """The newest first."""
    return _entries(runs_folder(), recorded=False)[::-1]


def recorded_entries(*, techniques: bool = True) -> list[Entry]:
    folders = [RECORDED_RUNS, RECORDED_TECHNIQUES] if techniques else [RECORDED_RUNS]
    return [entry for folder in folders for entry in _entries(folder, recorded=True)]


def recorded_run(name: str) -> Run:
    return _entry(RECORDED_RUNS / f"{name}{SUFFIX}", recorded=True).load()


def find(path: Path) -> Entry | None:
    with suppress(FileNotFoundError):
        return _entry(path, recorded=False)
    return None


def is_being_written(entry: Entry) -> bool:
    """A run that is unfinished while someone holds the device would undo a change at its next save."""
    if not entry.header or entry.header.status != "incomplete":
        return False
    try:
        with FileLock(device_lock(), timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def id_of(path: Path) -> str:
    return f"{'recorded' if path.is_relative_to(RECORDED_RUNS) else 'saved'}-{path.name.removesuffix(SUFFIX)}"


def add(content: bytes, name: str) -> Entry:
    """Keep an uploaded Run."""
    run = parse_run(content, name)
    path = new_run_path(run.network)
    save_run(run, path)
    return _entry(path, recorded=False)


def rename(entry: Entry, title: str) -> None:
    save_run(load_run(entry.path).model_copy(update={"title": title.strip() or None}), entry.path)


def delete(entry: Entry) -> None:
    try:
        entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot delete {entry.path.name}: {error.strerror}.") from error


def _entries(folder: Path, recorded: bool) -> list[Entry]:
    entries = []
    for path in sorted(folder.glob("[!.]*.json*"), key=lambda path: _natural(path.name)):
        with suppress(FileNotFoundError):  # Another browser may just have deleted it.
            entries.append(_entry(path, recorded))
    return entries


def _natural(name: str) -> str:
    """Puts `b8` before `b32`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _entry(path: Path, recorded: bool) -> Entry:
    return _read_entry(path, path.stat().st_mtime_ns, recorded)


@lru_cache(maxsize=4096)
def _read_entry(path: Path, modified_ns: int, recorded: bool) -> Entry:
    try:
        header = load_header(path)
        if is_hosted():
            header = RunHeader.model_validate(visible_fields(header.model_dump(include=set(RunHeader.model_fields))))
        return Entry(id_of(path), path, modified_ns, recorded, header)
    except InputError as error:
        return Entry(id_of(path), path, modified_ns, recorded, None, visible(str(error)))


@lru_cache(maxsize=8)
def _load(path: Path, modified_ns: int) -> Run:
    return visible_run(load_run(path))
