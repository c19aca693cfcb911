"""List, load, rename and delete Run files: those saved in the data folder, and those that ship with Lanework."""

import gzip
import re
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from lanework.engine.errors import InputError, RunError
from lanework.engine.runs.folders import SUFFIX, device_lock, networks_folder, new_run_path, runs_folder
from lanework.engine.runs.run import Run, RunHeader
from lanework.engine.runs.run_file import load_header, load_run, load_without_timelines, parse_run, save_run
from lanework.sample_nets import RECORDED_RUNS, RECORDED_TECHNIQUES

from .privacy import is_hosted, run_without_folders, visible, without_folders

CACHED_RUNS = 40  # Each student of a class may have a run of their own on their page.


@dataclass(frozen=True)
class Entry:
    """A Run file of which only the header has been read. Entries are hashable, so pages use them as cache keys."""

    id: str
    path: Path
    modified_ns: int
    recorded: bool  # The run ships with Lanework.
    hide_folders: bool
    header: RunHeader | None = field(compare=False)
    damage: str | None = None  # Why there is no header.

    def load(self) -> Run:
        """Return the whole Run."""
        return _load(self.path, self.modified_ns, self.hide_folders)

    def load_figures(self) -> Run:
        """Return the Run for a list of runs. It may lack its timelines."""
        run = load_without_timelines(self.path)
        return run_without_folders(run) if self.hide_folders else run

    def content(self) -> bytes:
        """Return the Run that `load` gives, as a gzipped file to download."""
        return gzip.compress(self.load().model_dump_json().encode(), compresslevel=6, mtime=0)


def saved_entries(*, hide_folders: bool = False, only: Container[str] | None = None) -> list[Entry]:
    """Return the runs in the data folder, newest first. `only` holds the ids of those to return, if not all."""
    return _entries_in(runs_folder(), hide_folders, only)[::-1]


def recorded_entries(*, techniques: bool = True) -> list[Entry]:
    """Return the runs that ship with Lanework. `techniques` includes those that each demonstrate one technique."""
    entries = _entries_in(RECORDED_RUNS)
    if techniques:
        entries += _entries_in(RECORDED_TECHNIQUES)
    return entries


def recorded_run(name: str) -> Run:
    """Load a run that ships with Lanework, by its file's name without the suffix."""
    return _entry(RECORDED_RUNS / f"{name}{SUFFIX}").load()


def find(path: Path, *, hide_folders: bool = False) -> Entry | None:
    """Return the entry for a saved run, or None if the file does not exist."""
    with suppress(FileNotFoundError):
        return _entry(path, hide_folders)
    return None


def is_being_written(entry: Entry) -> bool:
    """Return whether a process may still save this run: it is incomplete, and someone holds the device lock."""
    if not entry.header or entry.header.status != "incomplete":
        return False
    # Runs take turns, so one that began after this run's last save has had the lock since, and this run is dead.
    headers = [other.header for other in saved_entries() if other.header and other.id != entry.id]
    if any(entry.modified_ns / 1e9 < header.created.timestamp() <= time.time() for header in headers):
        return False
    try:
        with FileLock(device_lock(), timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


@lru_cache(maxsize=4096)
def id_of(path: Path) -> str:
    """Return the name by which URLs refer to a Run file."""
    kind = "recorded" if _is_recorded(path) else "saved"
    return f"{kind}-{path.name.removesuffix(SUFFIX)}"


def editor_text(network: str) -> str | None:
    """Return the text of a network that was run from the workbench's editor, or None for any other network."""
    path = Path(network)
    file = path.parent / path.name.partition(":")[0]  # A colon starts the stages, or a Python network's name.
    if not file.is_relative_to(networks_folder()) or not file.is_file():
        return None
    return file.read_bytes().decode(errors="replace")


def add(content: bytes, name: str) -> Entry:
    """Save an uploaded Run in the data folder. `name` is used in error messages."""
    run = parse_run(content, name)
    path = new_run_path(run.network)
    save_run(run, path)
    return _entry(path)


def rename(entry: Entry, title: str) -> None:
    """Set a saved run's title. A blank title removes it."""
    run = load_run(entry.path)  # Not `entry.load()`, which may have dropped the folders.
    save_run(run.model_copy(update={"title": title.strip() or None}), entry.path)


def delete(entry: Entry) -> None:
    try:
        entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot delete {entry.path.name}: {error.strerror}.") from error


def _is_recorded(path: Path) -> bool:
    return path.is_relative_to(RECORDED_RUNS)


def _entries_in(folder: Path, hide_folders: bool = False, only: Container[str] | None = None) -> list[Entry]:
    paths = [path for path in folder.glob("[!.]*.json*") if only is None or id_of(path) in only]
    entries = []
    for path in sorted(paths, key=_natural_sort_key):
        with suppress(FileNotFoundError):  # Another browser may just have deleted it.
            entries.append(_entry(path, hide_folders))
    return entries


def _natural_sort_key(path: Path) -> str:
    """Return a key that sorts `b8` before `b32`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), path.name)


def _entry(path: Path, hide_folders: bool = False) -> Entry:
    return _read_entry(path, path.stat().st_mtime_ns, hide_folders or is_hosted())


@lru_cache(maxsize=4096)
def _read_entry(path: Path, modified_ns: int, hide_folders: bool) -> Entry:
    """Read a file's header. `modified_ns` is part of the cache key, so a changed file is read again."""
    header: RunHeader | None = None
    damage = None
    try:
        header = load_header(path)
    except InputError as error:
        damage = visible(str(error), hide_folders=hide_folders)
    if header and hide_folders:
        header = RunHeader.model_validate(without_folders(header.model_dump(include=set(RunHeader.model_fields))))
    return Entry(
        id=id_of(path),
        path=path,
        modified_ns=modified_ns,
        recorded=_is_recorded(path),
        hide_folders=hide_folders,
        header=header,
        damage=damage,
    )


@lru_cache(maxsize=CACHED_RUNS)
def _load(path: Path, modified_ns: int, hide_folders: bool) -> Run:
    run = load_run(path)
    return run_without_folders(run) if hide_folders else run
