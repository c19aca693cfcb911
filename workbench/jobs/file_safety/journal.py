"""An on-disk record of what each path held before a script first changed it.

All state is in files, because the script's threads and its DataLoader workers share one journal.

    <journal folder>/paths/<hash of a path>    a PathRecord: what the name referred to
    <journal folder>/inodes/<device>-<inode>   an InodeRecord: a regular file's metadata, and where its backup is

A backup is a hard link where possible, so that deleting, renaming or replacing a large checkpoint copies nothing. The
content is copied only before it is changed in place.
"""

import hashlib
import json
import os
import shutil
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

BACKUP_FOLDER_PREFIX = ".lanework-originals-"
# Smaller files are copied and keep their inode, which matters to lock files and to programs that have them open.
_MIN_BYTES_TO_MOVE_ASIDE = 2**20


@dataclass(frozen=True)
class Metadata:
    """The permissions, owner and times of a file or folder."""

    mode: int
    uid: int
    gid: int
    atime_ns: int
    mtime_ns: int

    @classmethod
    def from_status(cls, status: os.stat_result) -> "Metadata":
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, status.st_atime_ns, status.st_mtime_ns)


@dataclass(frozen=True)
class PathRecord:
    """What a path referred to before the script first changed it."""

    path: str
    kind: Literal["absent", "file", "folder", "symlink", "special"]
    inode: str | None = None  # For a file: the name of its InodeRecord.
    target: str | None = None  # For a symlink.
    metadata: Metadata | None = None  # For a folder.


@dataclass(frozen=True)
class InodeRecord:
    """An original regular file, which may have several names. At least one of its two backups exists."""

    backup: str
    metadata: Metadata

    @property
    def hard_link(self) -> Path:
        return Path(f"{self.backup}.link")

    @property
    def copy(self) -> Path:
        return Path(f"{self.backup}.copy")


def inode_name(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}"


def status_of(path: Path) -> os.stat_result | None:
    """Return a path's status without following a symlink, or None if nothing is there."""
    try:
        return path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None


class Journal:
    """Saves originals. Each `before_…` method takes an absolute path with no symlink among its parents."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = folder / "paths"
        self._inodes = folder / "inodes"
        self._backup_folders = folder / "backup-folders"
        self._handled: set[Path] = set()  # Saves this process from reading the same record again.

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True)
        for folder in (self._paths, self._inodes, self._backup_folders):
            folder.mkdir()

    def before_change(self, path: Path) -> None:
        """Save what `path` refers to, before it is created, removed, replaced or given other metadata."""
        if path in self._handled:
            return
        with self._lock():
            if self._path_record(path) is None and not self._is_inside_new_folder(path):
                _write_json(self._record_file(path), asdict(self._save(path)))
        self._handled.add(path)

    def before_write(self, path: Path, *, truncates: bool) -> None:
        """Save a file's content before it is changed in place. `truncates` means that all of it will be discarded."""
        self.before_change(path)
        if self._uncopied_original(path) is None:
            return
        with self._lock():
            original = self._uncopied_original(path)
            if original is None:
                return
            if not (truncates and _replace_with_empty_file(path)):
                _copy_durably(path, original.copy)

    def before_rename(self, source: Path, destination: Path) -> None:
        """Save both ends of a rename and, for a folder, both ends for everything in it."""
        self.before_change(source)
        self.before_change(destination)
        if source.is_symlink():
            return
        for parent, folders, files in os.walk(source):
            for name in (*folders, *files):
                child = Path(parent, name)
                self.before_change(child)
                self.before_change(destination / child.relative_to(source))

    def path_records(self) -> list[PathRecord]:
        """Return every record, each folder's before those of its contents."""
        records = [_read_path_record(file) for file in self._paths.glob("[!.]*")]
        return sorted(records, key=lambda record: Path(record.path).parts)

    def inode_record(self, name: str) -> InodeRecord | None:
        try:
            fields = json.loads((self._inodes / name).read_text())
        except FileNotFoundError:
            return None
        return InodeRecord(fields["backup"], Metadata(**fields["metadata"]))

    def linked_original(self, path: Path) -> InodeRecord | None:
        """Return the record of the original file that `path` now names, under whichever name it was saved."""
        status = status_of(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        record = self.inode_record(inode_name(status))
        # Without a hard link to hold it, the inode's number may have been given to a new file.
        return record if record is not None and record.hard_link.exists() else None

    def backup_folders(self) -> list[Path]:
        return [Path(json.loads(file.read_text())) for file in self._backup_folders.glob("[!.]*")]

    def delete(self) -> None:
        """Delete the journal and its backups. The records go first, so that none outlives its backup."""
        shutil.rmtree(self._paths, ignore_errors=True)
        for folder in (*self.backup_folders(), self.folder):
            shutil.rmtree(folder, ignore_errors=True)

    def _lock(self) -> FileLock:
        """Return a new lock object each time, so that it excludes other threads and forked processes alike."""
        return FileLock(self.folder / "lock")

    def _record_file(self, path: Path) -> Path:
        return self._paths / hashlib.sha256(os.fsencode(path)).hexdigest()

    def _path_record(self, path: Path) -> PathRecord | None:
        file = self._record_file(path)
        return _read_path_record(file) if file.exists() else None

    def _is_inside_new_folder(self, path: Path) -> bool:
        records = map(self._path_record, path.parents)
        return any(record is not None and record.kind != "folder" for record in records)

    def _uncopied_original(self, path: Path) -> InodeRecord | None:
        original = self.linked_original(path)
        return None if original is None or original.copy.exists() else original

    def _save(self, path: Path) -> PathRecord:
        status = status_of(path)
        if status is None:
            return PathRecord(str(path), "absent")
        if stat.S_ISLNK(status.st_mode):
            return PathRecord(str(path), "symlink", target=os.readlink(path))  # noqa: PTH115 - Path would tidy it.
        if stat.S_ISDIR(status.st_mode):
            return PathRecord(str(path), "folder", metadata=Metadata.from_status(status))
        if not stat.S_ISREG(status.st_mode):
            return PathRecord(str(path), "special")
        name = inode_name(status)
        if self.inode_record(name) is None:
            record = InodeRecord(str(self._backup_folder(path, status.st_dev) / name), Metadata.from_status(status))
            try:
                record.hard_link.unlink(missing_ok=True)  # Left by a process that was killed at this point.
                record.hard_link.hardlink_to(path)
            except OSError:  # The file system has no hard links, or the file belongs to another user.
                _copy_durably(path, record.copy)
            _write_json(self._inodes / name, asdict(record))
        return PathRecord(str(path), "file", inode=name)

    def _backup_folder(self, path: Path, device: int) -> Path:
        """Return a folder for backups on the same file system as `path`, since a hard link cannot leave it.

        Away from the journal's own file system, that is a hidden folder as far above `path` as this user may write,
        where the script is least likely to come across it.
        """
        if self.folder.stat().st_dev == device:
            return self.folder
        pointer = self._backup_folders / str(device)
        if pointer.exists():
            return Path(json.loads(pointer.read_text()))
        for parent in reversed(path.parents):
            if parent.stat().st_dev == device:
                folder = parent / f"{BACKUP_FOLDER_PREFIX}{self.folder.name}"
                with suppress(OSError):
                    folder.mkdir(mode=0o700, exist_ok=True)
                    _write_json(pointer, str(folder))
                    return folder
        return self.folder


def _replace_with_empty_file(path: Path) -> bool:
    """Give `path` a new empty file, leaving a large original untouched under its hard link. Return whether it did."""
    status = path.stat()
    has_other_names = status.st_nlink > 2  # Besides `path` and the backup. They must see the script's writes.
    if status.st_size < _MIN_BYTES_TO_MOVE_ASIDE or has_other_names:
        return False
    empty = temporary_beside(path)
    try:
        empty.touch()
        empty.chmod(stat.S_IMODE(status.st_mode))
        empty.replace(path)
    except OSError:  # The folder is read-only, or the file is a mount point.
        with suppress(OSError):
            empty.unlink()
        return False
    return True


def temporary_beside(path: Path) -> Path:
    """Return an unused hidden name in the same folder as `path`."""
    return path.with_name(f".lanework-{os.urandom(6).hex()}.tmp")


def _copy_durably(source: Path, destination: Path) -> None:
    """Copy a file so that `destination` exists only once all of it is on the disk."""
    partial = temporary_beside(destination)
    shutil.copyfile(source, partial)
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(destination)


def _write_json(file: Path, value: object) -> None:
    partial = temporary_beside(file)
    partial.write_text(json.dumps(value))
    partial.replace(file)


def _read_path_record(file: Path) -> PathRecord:
    fields = json.loads(file.read_text())
    if fields["metadata"] is not None:
        fields["metadata"] = Metadata(**fields["metadata"])
    return PathRecord(**fields)
