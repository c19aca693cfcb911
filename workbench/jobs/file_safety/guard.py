"""Makes sure that a journal is restored, whichever process dies.

① The job's own process restores it once the worker is dead.
② If that process is killed, a watchdog process, which runs this module, ends the worker and restores it.
③ If the watchdog is killed too, or the power fails, the next `lanework` command restores it.

Whoever holds the lock may restore. It is held from before a script starts until its files are back, so that no
script takes another's temporary changes for the originals.
"""

import json
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from lanework.engine.errors import RunError
from lanework.engine.runs import folders

from ..processes import kill_group_and_wait
from .journal import Journal
from .restore import Restoration, restore

_HEARTBEAT_S = 0.5
_HEARTBEAT_SLACK_S = 2.0  # The script may have run for this long after the last heartbeat.


class FileGuard:
    """Owns the journal of one profiled script, in the process that started the worker."""

    def __init__(self, worker_pid: int) -> None:
        self._worker_pid = worker_pid
        self._root = _journals_folder()
        self._lock = _lock_for(self._root)
        self._watchdog: subprocess.Popen[bytes] | None = None
        self.journal = Journal(self._root / secrets.token_hex(6))

    def try_start(self, timeout_s: float) -> bool:
        """Create the journal and its watchdog. Return False if another script is still being profiled."""
        try:
            folders.make_folder(self._root)
            self._lock.acquire(timeout=timeout_s)
            _restore_all(self._root)
            self.journal.create()
            _record_worker(self.journal, self._worker_pid)
            command = [sys.executable, "-P", "-m", __name__, str(self.journal.folder)]
            self._watchdog = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except Timeout:
            return False
        except OSError as error:
            self._lock.release()
            raise RunError(
                f"Cannot write to {self._root}: {error.strerror}. The script was not started, because that is where "
                "Lanework keeps the originals of the files that it changes. Set LANEWORK_HOME to a writable folder."
            ) from error
        return True

    def finish(self) -> Restoration:
        """End whatever is left of the script, and restore its files."""
        if self._watchdog is None:
            return Restoration()
        try:
            kill_group_and_wait(self._worker_pid)
            return restore(self.journal)
        except OSError as error:
            return Restoration(failures=[f"Cannot read the originals in {self.journal.folder}: {error.strerror}."])
        finally:
            self._watchdog.kill()
            self._watchdog.wait()
            self._lock.release()


def restore_abandoned_journals() -> None:
    """Restore the files of any script whose profile was killed, and say so on standard error."""
    root = _journals_folder()
    with suppress(OSError):  # This includes Timeout: a script is being profiled right now.
        if _journals_in(root):
            with _lock_for(root).acquire(timeout=0):
                _restore_all(root)


def _journals_folder() -> Path:
    return folders.home().resolve() / "originals"


def _journals_in(root: Path) -> list[Journal]:
    return [Journal(folder) for folder in root.iterdir() if folder.is_dir()]


def _lock_for(root: Path) -> FileLock:
    return FileLock(root / "lock", thread_local=False)


def _record_worker(journal: Journal, pid: int) -> None:
    """Note the worker's pid, and its start time, which tells it from a later process with the same pid."""
    with suppress(psutil.NoSuchProcess):
        (journal.folder / "worker").write_text(json.dumps([pid, psutil.Process(pid).create_time()]))


def _end_worker(journal: Journal) -> None:
    with suppress(psutil.Error, OSError, ValueError):
        pid, started_at = json.loads((journal.folder / "worker").read_text())
        if psutil.Process(pid).create_time() == started_at:
            kill_group_and_wait(pid)


def _restore_all(root: Path) -> None:
    """Restore journals that may be old, so their files may hold the user's later work. The caller holds the lock."""
    for journal in _journals_in(root):
        _end_worker(journal)
        heartbeat = journal.folder / "heartbeat"
        signs_of_life = [path.stat().st_mtime for path in (heartbeat, journal.folder / "paths") if path.exists()]
        _report(restore(journal, script_ended_at=max(signs_of_life, default=0.0) + _HEARTBEAT_SLACK_S))


def _report(restoration: Restoration) -> None:
    lines = [*restoration.notes(), *restoration.failures]
    if lines:
        print("An earlier `lanework profile` was interrupted.", *lines, sep="\n", file=sys.stderr)


def _watch(journal: Journal) -> None:
    """Wait until the lock is free, which means that the job's process has died, and then do its work."""
    lock = _lock_for(journal.folder.parent)
    while journal.folder.exists():
        with suppress(OSError):
            (journal.folder / "heartbeat").touch()
        with suppress(Timeout), lock.acquire(timeout=_HEARTBEAT_S):
            _end_worker(journal)
            _report(restore(journal))
            return


if __name__ == "__main__":
    _watch(Journal(Path(sys.argv[1])))
