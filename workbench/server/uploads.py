"""The file that a member of a class last uploaded to a page, kept in `uploads/VISITOR/` to outlive the server."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically


@dataclass(frozen=True)
class Upload:
    id: str
    name: str
    content: bytes


_ID_AND_NAME = TypeAdapter(tuple[str, str])  # The first line of a saved upload. Its content follows.


def save(visitor_id: str, key: str, upload: Upload | None) -> None:
    """Replace what the visitor uploaded under `key`. Raises RunError if it cannot be written."""
    if upload:
        first_line = _ID_AND_NAME.dump_json((upload.id, upload.name))
        write_atomically(_path(visitor_id, key), first_line + b"\n" + upload.content)
    else:
        _path(visitor_id, key).unlink(missing_ok=True)


def load(visitor_id: str, key: str) -> Upload | None:
    with suppress(OSError, ValidationError), _path(visitor_id, key).open("rb") as file:
        upload_id, name = _ID_AND_NAME.validate_json(file.readline())
        return Upload(upload_id, name, file.read())
    return None


def _path(visitor_id: str, key: str) -> Path:
    return folders.home() / "uploads" / visitor_id / folders.slug(key)
