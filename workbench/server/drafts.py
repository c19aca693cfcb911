"""The texts that visitors have edited or uploaded on Open a network, saved so that they outlive the server.

Each draft is a file in `drafts/VISITOR/`. Only the tab that created a draft changes its text, and only until another
tab loads it. Any other edit makes a copy, so two tabs never overwrite each other.
"""

import secrets
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically

from .access import Visitor, guest_id

Language = Literal["Caffe prototxt", "Python"]
MAX_DRAFTS_PER_VISITOR = 50
_unshared_ids: set[str] = set()  # The drafts that this process created, and that only one tab has open.


def new_id() -> str:
    return secrets.token_hex(4)


class Draft(BaseModel):
    """The text of a network's file, with the settings that apply to this file alone."""

    model_config = ConfigDict(frozen=True)

    language: Language
    name: str  # The file's name, with its suffix.
    text: str
    input_shape: str = ""
    stages: str = ""
    id: str = ""  # Empty until the draft is saved.
    # The editor in the browser owns its text, and loads `text` again only when this key changes.
    editor_key: str = Field(default_factory=new_id)
    saved_at_s: float = 0.0


def made_writable(draft: Draft) -> Draft:
    """Return `draft` if the calling tab may change its file, or else a copy with an id of its own."""
    if draft.id in _unshared_ids:
        return draft
    copy = draft.model_copy(update={"id": new_id()})
    _unshared_ids.add(copy.id)
    return copy


def mark_shared(draft: Draft) -> None:
    """Record that a tab has loaded a saved draft, so that no tab changes its text from now on."""
    _unshared_ids.discard(draft.id)


def save(draft: Draft, visitor: Visitor) -> None:
    """Write a draft, and delete the visitor's oldest beyond the limit. Raises RunError if it cannot be written."""
    folder = _folder(visitor.id)
    write_atomically(folder / f"{draft.id}.json", draft.model_dump_json().encode())
    for oldest in _drafts_in(folder)[MAX_DRAFTS_PER_VISITOR:]:
        (folder / f"{oldest.id}.json").unlink(missing_ok=True)


def saved_drafts(visitor: Visitor) -> list[Draft]:
    """Return the drafts that the visitor may open, newest first."""
    drafts = _drafts_in(_folder(visitor.id))
    if visitor.is_owner:
        drafts += _drafts_in(_folder(guest_id(visitor.id)))  # What they wrote before they opened the owner's link.
    else:
        drafts = [draft for draft in drafts if draft.language != "Python"]
    return sorted(drafts, key=lambda draft: draft.saved_at_s, reverse=True)


def _folder(visitor_id: str) -> Path:
    return folders.home() / "drafts" / visitor_id


def _drafts_in(folder: Path) -> list[Draft]:
    drafts = []
    for path in folder.glob("*.json"):
        with suppress(OSError, ValidationError):
            status = path.stat()
            drafts.append(_read(path, status.st_mtime_ns, status.st_ino))
    return sorted(drafts, key=lambda draft: draft.saved_at_s, reverse=True)


@lru_cache(maxsize=40 * MAX_DRAFTS_PER_VISITOR)
def _read(path: Path, modified_ns: int, inode: int) -> Draft:
    """Parse a draft's file. The last two arguments are for the cache, so that a changed file is read again."""
    return Draft.model_validate_json(path.read_bytes())
