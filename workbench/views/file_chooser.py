"""The controls above the editor that choose its text: upload a file, switch the language, or reopen an earlier text."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import streamlit as st

from lanework.engine.runs import folders
from lanework.engine.runs.input_files import decode
from lanework.engine.workloads.caffe.text_format import MAX_BYTES

from ..present import wording
from ..server import hosting
from ..server.drafts import Draft, Language
from ..server.session import visitor
from . import editor, memory, tab_drafts
from .display import plain, visible_text
from .tab_drafts import CAFFE, EXAMPLES, PYTHON

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19]")


@dataclass(frozen=True)
class _UploadUndo:
    """The draft that the undo button brings back. Pressing it swaps the two, so neither text is lost."""

    other: Draft
    is_undone: bool = False


def show() -> Draft:
    """Draw the controls, and return the draft that the editor should show."""
    if linked := tab_drafts.restore_from_url():
        _select_language(linked.language)
    editor.save_typed_text()

    label = "A Caffe .prototxt, or a Python file" if visitor().is_owner else "A Caffe .prototxt"
    hint = "A Caffe train or deploy file, in the new syntax or the old. Uploading a file runs none of its code."
    st.file_uploader(label, key="upload", on_change=_on_upload, help=hint, max_upload_size=MAX_BYTES // 2**20)
    messages = st.container()
    if refusal := st.session_state.pop("refused upload", None):
        messages.error(plain(refusal))
    if error := tab_drafts.save_error():
        messages.warning(plain(visible_text(f"{error} Download the text, or it will be lost when this tab closes.")))

    with st.container(horizontal=True, vertical_alignment="center"):
        draft = tab_drafts.current(_language_control())
        st.caption(plain(draft.name))
        if undo := _undo_states().get(draft.language):
            label = "Redo the upload" if undo.is_undone else "Undo the upload"
            st.button(label, type="tertiary", key="undo upload", on_click=_swap_with_undo, args=(draft.language,))
        _history_menu(draft)
        if (starter := tab_drafts.starter()) and starter.text != draft.text:
            hint = "The lecturer handed it out. Your own text stays under Earlier texts."
            st.button("Open the starter network", help=hint, on_click=_reopen, args=(starter,))
    return draft


def _language_control() -> Language:
    if not visitor().is_owner:
        return CAFFE
    language = memory.kept(
        st.segmented_control,
        "Language",
        list(EXAMPLES),
        default=CAFFE,
        required=True,
        label_visibility="collapsed",
        key="language",
    )
    return language or CAFFE


def _select_language(language: Language) -> None:
    memory.keep("language", language)
    st.session_state["language"] = language


def _history_menu(shown: Draft) -> None:
    earlier = tab_drafts.history(shown)
    if not earlier:
        return
    with st.popover("Earlier texts", type="tertiary"):
        for draft in earlier:
            size = wording.count(len(draft.text.splitlines()), "line")
            label = plain(f"{draft.name} · {size} · {datetime.fromtimestamp(draft.saved_at_s):%Y-%m-%d %H:%M:%S}")
            st.button(label, key=f"reopen {draft.id}", type="tertiary", on_click=_reopen, args=(draft,))


def _reopen(draft: Draft) -> None:
    editor.save_typed_text()
    _undo_states().pop(draft.language, None)
    tab_drafts.load(draft)
    _select_language(draft.language)


def _on_upload() -> None:
    file = st.session_state["upload"]
    if not file:
        return
    path = Path(file.name)
    text = decode(file.getvalue())
    language = PYTHON if path.suffix.lower() == ".py" else CAFFE
    if refusal := _why_refused(file.name, text, language):
        st.session_state["refused upload"] = f"{refusal} The editor keeps its text."
        return
    editor.save_typed_text()
    _undo_states()[language] = _UploadUndo(other=tab_drafts.current(language))
    tab_drafts.load(Draft(language=language, name=folders.slug(path.stem) + EXAMPLES[language].suffix, text=text))
    _select_language(language)


def _why_refused(name: str, text: str, language: Language) -> str | None:
    if not text.strip():
        return f"{name} is empty."
    if _CONTROL_CHARACTERS.search(text):
        return f"{name} is not a text file."
    if language == PYTHON and not visitor().is_owner:
        return hosting.refusal("runs no Python files")
    return None


def _swap_with_undo(language: Language) -> None:
    if undo := _undo_states().get(language):
        editor.save_typed_text()
        _undo_states()[language] = _UploadUndo(other=tab_drafts.current(language), is_undone=not undo.is_undone)
        tab_drafts.load(undo.other)


def _undo_states() -> dict[Language, _UploadUndo]:
    return st.session_state.setdefault("upload undo", {})
