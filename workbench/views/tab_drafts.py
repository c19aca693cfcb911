"""The drafts that one browser tab has open on Open a network: one for each language.

Every change is saved at once, and the URL names the draft on show. So a tab gets its own text back after a reload or a
server restart, and any text that left the editor can be reopened from `history`.
"""

import time

import streamlit as st

from lanework.engine.errors import RunError
from lanework.sample_nets import EXAMPLE_PROTOTXT

from ..privacy import is_hosted
from ..server import class_settings, drafts
from ..server.drafts import Draft, Language
from ..server.session import visitor
from . import display

CAFFE: Language = "Caffe prototxt"
PYTHON: Language = "Python"
EXAMPLES = {CAFFE: EXAMPLE_PROTOTXT, PYTHON: EXAMPLE_PROTOTXT.with_name("two_tower_lstm.py")}


def restore_from_url() -> Draft | None:
    """In a new session, open and return the draft that the URL names, if it is this visitor's."""
    if _open_drafts():
        return None
    for draft in drafts.saved_drafts(visitor()):
        if draft.id == st.query_params.get("draft"):
            drafts.mark_shared(draft)
            # Its editor key stays, so an editor that outlived the server keeps what was typed in the meantime.
            _open_drafts()[draft.language] = draft
            return draft
    return None


def show_in_url(draft: Draft) -> None:
    display.remember("draft", draft.id, default="")


def current(language: Language) -> Draft:
    """Return the tab's draft. A new tab starts with the visitor's latest one, the starter, or the example."""
    if language not in _open_drafts():
        saved = [draft for draft in drafts.saved_drafts(visitor()) if draft.language == language]
        if saved:
            drafts.mark_shared(saved[0])
            draft = saved[0].model_copy(update={"editor_key": drafts.new_id()})
        elif handed_out := starter():
            draft = handed_out
        else:
            example = EXAMPLES[language]
            text = example.read_text(encoding="utf-8")
            draft = Draft(language=language, name=example.name, text=text, editor_key=example.stem)
        _open_drafts()[language] = draft
    return _open_drafts()[language]


def starter() -> Draft | None:
    """Return the network that the lecturer has handed out to the class, if any."""
    return class_settings.current().starter if is_hosted() else None


def all_open() -> list[Draft]:
    return list(_open_drafts().values())


def edit(language: Language, **changes: str) -> Draft:
    """Change fields of the tab's draft, save it if that made a difference, and return it."""
    draft = current(language)
    edited = draft.model_copy(update=changes)
    return draft if edited == draft else _save(drafts.made_writable(edited))


def load(draft: Draft) -> None:
    """Put another text in the editor. The draft that it replaces stays in `history`."""
    drafts.mark_shared(draft)
    draft = draft.model_copy(update={"editor_key": drafts.new_id()})
    _save(draft if draft.id else drafts.made_writable(draft))


def history(shown: Draft) -> list[Draft]:
    """Return the visitor's saved drafts whose text differs from `shown` and from each other, newest first."""
    seen = {shown.text}
    distinct = []
    for draft in drafts.saved_drafts(visitor()):
        if draft.text not in seen:
            seen.add(draft.text)
            distinct.append(draft)
    return distinct


def save_error() -> str | None:
    """Return why the last change could not be saved, if it could not."""
    return st.session_state.get("draft save error")


def _save(draft: Draft) -> Draft:
    draft = draft.model_copy(update={"saved_at_s": time.time()})
    _open_drafts()[draft.language] = draft
    try:
        drafts.save(draft, visitor())
    except RunError as error:
        st.session_state["draft save error"] = str(error)
    else:
        st.session_state["draft save error"] = None
    return draft


def _open_drafts() -> dict[Language, Draft]:
    return st.session_state.setdefault("open drafts", {})
