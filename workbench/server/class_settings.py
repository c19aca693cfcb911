"""What the lecturer has decided for the class. It is saved in `class/settings.json`, to outlive the server."""

import threading
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically

from .drafts import Draft


class ClassSettings(BaseModel, frozen=True):
    queue_paused: bool = False
    shared_run_ids: frozenset[str] = frozenset()  # The runs that every student sees.
    starter: Draft | None = None  # The network that the students' editor offers.
    port: int | None = None  # The server's last port, which is in every link that the class has.


_settings_by_path: dict[Path, ClassSettings] = {}
_lock = threading.RLock()


def current() -> ClassSettings:
    path = _path()
    with _lock:
        if path not in _settings_by_path:
            _settings_by_path[path] = ClassSettings()
            with suppress(OSError, ValidationError):
                _settings_by_path[path] = ClassSettings.model_validate_json(path.read_bytes())
        return _settings_by_path[path]


def change(**changes: object) -> None:
    """Change some fields. Raises RunError, and changes nothing, if they cannot be saved."""
    with _lock:
        changed = current().model_copy(update=changes)
        write_atomically(_path(), changed.model_dump_json().encode())
        _settings_by_path[_path()] = changed


def set_shared(run_id: str, *, shared: bool) -> None:
    """Show a run to every student, or stop showing it."""
    with _lock:
        run_ids = current().shared_run_ids
        change(shared_run_ids=run_ids | {run_id} if shared else run_ids - {run_id})


def _path() -> Path:
    return folders.home() / "class" / "settings.json"
