"""The code editor of Open a network. It is Ace, served from its Python package, so it works offline."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

import streamlit as st

from ..present import web
from ..server.drafts import Draft
from . import tab_drafts

_MARKER_CSS = (
    ".lw-fault { position: absolute; background: #D55E0026; } .lw-word { position: absolute; background: #D55E0066; }"
)


@dataclass(frozen=True)
class SourceProblem:
    """An error in the editor's text, with the line and the word to highlight, where they are known."""

    message: str
    line: int | None = None
    word: str | None = None


def save_typed_text() -> None:
    """Save whatever was typed since the last rerun.

    Call this before drawing the page. The last keystrokes can arrive together with a click that replaces the editor.
    """
    for draft in tab_drafts.all_open():
        event = st.session_state.get(_widget_key(draft))
        if event and event["id"]:
            tab_drafts.edit(draft.language, text=event["text"])


def show(draft: Draft, problem: SourceProblem | None) -> None:
    """Draw the editor, with `problem` highlighted and scrolled into view."""
    from code_editor import code_editor  # It imports pandas, which no other page should wait for.

    is_python = draft.language == tab_drafts.PYTHON
    props = {
        "debounceChangePeriod": 0,  # With a delay, a rerun would restore the text from before the last keystrokes.
        "enableLiveAutocompletion": False,
        "enableSnippets": False,
        "navigateToFileEnd": False,
        "fontSize": 12,
        "scrollMargin": [0, 0, 0, 0],  # With a margin, the line numbers drift from their lines on scrolling.
        "tabSize": 4 if is_python else 2,
    }
    event = code_editor(
        draft.text,
        lang="python" if is_python else "protobuf",
        height="470px",
        response_mode="debounce",
        options={
            "showLineNumbers": True,
            "useWorker": False,
            "animatedScroll": False,
            "showFoldWidgets": False,
            "wrap": True,
        },
        props=props | _highlights(draft.text, problem),
        component_props={"globalCSS": _MARKER_CSS},
        key=_widget_key(draft),
    )
    if event["id"] and event["text"] != draft.text:
        # After a restart, the text that the browser sent can be read only once the editor has been drawn.
        tab_drafts.edit(draft.language, text=event["text"])
        st.rerun()
    if problem and problem.line:
        scroll = st.components.v2.component("lanework_show_line", js=web.read("show_line.js"))
        scroll(data=json.dumps({"editor": draft.editor_key, "line": problem.line}))


def download_button(draft: Draft) -> None:
    if st.button("Download", help="Download the text as it is now, even if it has errors."):
        save = st.components.v2.component("lanework_save_text", js=web.read("save_text.js"))
        save(data=json.dumps({"click": secrets.token_hex(4), "name": draft.name, "text": draft.text}), width="content")


def _widget_key(draft: Draft) -> str:
    return f"editor {draft.editor_key}"


def _highlights(text: str, problem: SourceProblem | None) -> dict[str, list[dict[str, Any]]]:
    """Return Ace's annotations and markers for the line and the word at fault."""
    if not problem or not problem.line:
        return {"annotations": [], "markers": []}
    lines = re.split(r"\r\n|\r|\n", text)
    row = min(problem.line, len(lines)) - 1
    rows = {"startRow": row, "endRow": row}
    markers = [{**rows, "startCol": 0, "endCol": 1, "className": "lw-fault", "type": "fullLine"}]
    if problem.word and (word := re.search(rf"(?<!\w){re.escape(problem.word)}(?!\w)", lines[row])):
        markers.append({**rows, "startCol": word.start(), "endCol": word.end(), "className": "lw-word", "type": "text"})
    return {"annotations": [{"row": row, "column": 0, "type": "error", "text": problem.message}], "markers": markers}
