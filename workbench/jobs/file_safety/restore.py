"""Puts back the originals in a journal. Every step can be repeated, so an interrupted restore can start again."""

import filecmp
import itertools
import math
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .journal import InodeRecord, Journal, Metadata, PathRecord, inode_name, status_of, temporary_beside

_MAX_LISTED = 100


@dataclass
class Restoration:
    """What a restore did."""

    new_files: list[Path] = field(default_factory=list)  # The script made these, and they stay.
    restored: list[Path] = field(default_factory=list)
    saved_beside: list[Path] = field(default_factory=list)  # Originals whose own path now holds newer work.
    failures: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """Return the sentences that tell the user which files were affected."""
        headings = {
            "The script made these new files": self.new_files,
            "The script changed or removed these files, and they were restored": self.restored,
            "Some files have changed again since, so their originals were saved beside them": self.saved_beside,
        }
        return [f"{heading}: {_list_paths(paths)}." for heading, paths in headings.items() if paths]


def restore(journal: Journal, *, script_ended_at: float = math.inf) -> Restoration:
    """Undo the script's changes to existing paths, and then delete the journal, unless something failed.

    A file that changed after `script_ended_at` (seconds since the epoch) is somebody's later work, and is kept.
    """
    return _Restorer(journal, script_ended_at).run()


class _Restorer:
    def __init__(self, journal: Journal, script_ended_at: float) -> None:
        self._journal = journal
        self._script_ended_at = script_ended_at
        self._records = journal.path_records()
        self._result = Restoration()
        self._rewritten_inodes: set[str] = set()
        # Restoring one name changes the ctime of the file's other names, so this is decided before anything else.
        self._changed_later = {record.path for record in self._records if self._has_changed_later(record)}

    def run(self) -> Restoration:
        for record in self._records:
            if record.kind == "absent":
                with suppress(OSError):  # At worst, a second name for an original stays.
                    self._sort_out_new_path(Path(record.path))
        for record in self._records:
            try:
                self._restore_path(record)
            except OSError as error:
                self._result.failures.append(self._describe_failure(record, error))
        # Last and deepest first: filling a folder changes its times, and its own mode may forbid that.
        for record in reversed(self._records):
            if record.metadata is not None and record.path not in self._changed_later:
                with suppress(OSError):
                    _restore_metadata(Path(record.path), record.metadata)
        if not self._result.failures:
            self._journal.delete()
        return self._result

    def _has_changed_later(self, record: PathRecord) -> bool:
        paths = [Path(record.path)]
        if record.inode is not None:
            paths.append(self._original(record).hard_link)
        return any(self._is_newer_than_script(path) for path in paths)

    def _is_newer_than_script(self, path: Path) -> bool:
        try:
            return path.lstat().st_ctime > self._script_ended_at
        except OSError:
            return False

    def _original(self, record: PathRecord) -> InodeRecord:
        assert record.inode is not None
        original = self._journal.inode_record(record.inode)
        assert original is not None
        return original

    def _sort_out_new_path(self, path: Path) -> bool:
        """List the new files at or under `path`, and remove the new names of originals. Return whether `path` went.

        An original that the script renamed goes back to its old name. If the new name stayed as a hard link, a later
        write to either name would change both.
        """
        if path.is_dir() and not path.is_symlink():
            removed = [self._sort_out_new_path(child) for child in sorted(path.iterdir())]
            if removed and all(removed):
                path.rmdir()
                return True
        elif self._journal.linked_original(path) is not None and not self._is_newer_than_script(path):
            path.unlink()
            return True
        elif path.is_file() or path.is_symlink():
            self._result.new_files.append(path)
        return False

    def _restore_path(self, record: PathRecord) -> None:
        path = Path(record.path)
        if record.kind == "folder":
            self._restore_folder(path)
        elif record.kind == "symlink":
            self._restore_symlink(record)
        elif record.kind == "file" and record.path in self._changed_later:
            self._restore_without_overwriting(path, self._original(record))
        elif record.kind == "file":
            self._restore_file(record)

    def _restore_folder(self, path: Path) -> None:
        if path.is_symlink() or path.is_file():
            self._move_aside(path)
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            with suppress(OSError):
                path.chmod(path.stat().st_mode | stat.S_IRWXU)

    def _restore_symlink(self, record: PathRecord) -> None:
        path = Path(record.path)
        assert record.target is not None
        if path.is_symlink() and path.readlink() == Path(record.target):
            return
        if record.path in self._changed_later:
            path = _unused_name(path, "before-profile")
            self._result.saved_beside.append(path)
        else:
            self._make_room(path)
            path.unlink(missing_ok=True)
            self._result.restored.append(path)
        path.symlink_to(record.target)

    def _restore_file(self, record: PathRecord) -> None:
        path = Path(record.path)
        original = self._original(record)
        status = status_of(path)
        is_in_place = status is not None and stat.S_ISREG(status.st_mode) and inode_name(status) == record.inode
        # Content goes back into the original inode, so that hard links that the script never named are restored too.
        if original.hard_link.exists():
            self._restore_content(original.hard_link, original)
        elif is_in_place:
            self._restore_content(path, original)
        if not is_in_place:
            self._make_room(path)
            _put_back(original, path)
        if not is_in_place or original.backup in self._rewritten_inodes:
            self._result.restored.append(path)

    def _restore_content(self, file: Path, original: InodeRecord) -> None:
        if original.copy.exists() and not (os.access(file, os.R_OK) and _same_content(original.copy, file)):
            if not os.access(file, os.W_OK):
                file.chmod(stat.S_IRUSR | stat.S_IWUSR)
            with original.copy.open("rb") as source, file.open("wb") as destination:
                shutil.copyfileobj(source, destination)
                destination.flush()
                os.fsync(destination.fileno())  # The copy is about to be deleted.
            self._rewritten_inodes.add(original.backup)
        _restore_metadata(file, original.metadata)

    def _restore_without_overwriting(self, path: Path, original: InodeRecord) -> None:
        """Save the original under its own name if that is free, and otherwise beside what is there."""
        source = original.copy if original.copy.exists() else original.hard_link
        if path.is_file() and _same_content(source, path):
            return
        if os.path.lexists(path):
            path = _unused_name(path, "before-profile")
            self._result.saved_beside.append(path)
        else:
            self._result.restored.append(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)
        _restore_metadata(path, original.metadata)

    def _make_room(self, path: Path) -> None:
        """Make it possible to put a file at `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            self._move_aside(path)

    def _move_aside(self, path: Path) -> None:
        """Rename something that the script put where an original of another kind belongs."""
        self._sort_out_new_path(path.rename(_unused_name(path, "from-profile")))

    def _describe_failure(self, record: PathRecord, error: OSError) -> str:
        message = f"Cannot restore {record.path}: {error.strerror}."
        if record.inode is not None:
            original = self._original(record)
            message += f" The original is kept as {original.copy if original.copy.exists() else original.hard_link}."
        return f"{message} Lanework will try again at its next start."


def _put_back(original: InodeRecord, path: Path) -> None:
    """Replace whatever file is at `path` with the original. The backup stays until the whole restore has succeeded."""
    temporary = temporary_beside(path)
    try:
        if original.hard_link.exists():
            temporary.hardlink_to(original.hard_link)
        else:
            shutil.copyfile(original.copy, temporary)
            _restore_metadata(temporary, original.metadata)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _restore_metadata(path: Path, wanted: Metadata) -> None:
    """Set the owner, mode and times. Only a file's owner may do that, so a refusal is not an error."""
    current = Metadata.from_status(path.stat())
    if (current.uid, current.gid) != (wanted.uid, wanted.gid):
        with suppress(PermissionError):
            shutil.chown(path, wanted.uid, wanted.gid)
    with suppress(PermissionError):
        if current.mode != wanted.mode:
            path.chmod(wanted.mode)
        if current.mtime_ns != wanted.mtime_ns:
            os.utime(path, ns=(wanted.atime_ns, wanted.mtime_ns))


def _same_content(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # Its cache trusts sizes and times, which a restore sets back.
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _unused_name(path: Path, suffix: str) -> Path:
    def candidates() -> Iterator[Path]:
        yield path.with_name(f"{path.name}.{suffix}")
        for number in itertools.count(2):
            yield path.with_name(f"{path.name}.{suffix}-{number}")

    return next(candidate for candidate in candidates() if not os.path.lexists(candidate))


def _list_paths(paths: Sequence[Path]) -> str:
    """Join paths for a message, shortening those under the working directory."""
    here = Path.cwd()
    names = [str(path.relative_to(here) if path.is_relative_to(here) else path) for path in paths[:_MAX_LISTED]]
    # A file's name need not be valid Unicode, but a Run's JSON must be.
    text = os.fsencode(", ".join(names)).decode(errors="replace")
    if len(paths) > _MAX_LISTED:
        text += f", and {len(paths) - _MAX_LISTED:,} more"
    return text
