"""A code editor whose text is kept for the visitor. It is Ace, served from its package, so it works offline."""

import json
import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

import streamlit as st

from ..present import web
from . import memory

_MARK = (
    ".lw-fault { position: absolute; background: #D55E0026; } .lw-word { position: absolute; background: #D55E0066; }"
)


@dataclass(frozen=True)
class Draft:
    name: str  # A file's name, with its ending.
    text: str
    # The editor owns its text, and takes another only when this changes.
    version: str = field(default_factory=lambda: secrets.token_hex(4))


@dataclass(frozen=True)
class Fault:
    message: str
    line: int | None = None
    word: str | None = None


def current(key: str, example: Path) -> Draft:
    """The draft under `key`, with whatever has been typed since the last rerun."""
    draft = memory.recall(key, None) or Draft(example.name, example.read_text(encoding="utf-8"), "example")
    event = st.session_state.get(f"{key} {draft.version}")
    if event and event["id"] and event["text"] != draft.text:
        memory.keep(key, draft := replace(draft, text=event["text"]))
    return draft


def show(key: str, draft: Draft, language: str, fault: Fault | None) -> None:
    from code_editor import code_editor  # It imports pandas, which no other page should wait for.

    props = {
        "debounceChangePeriod": 0,  # With a delay, a rerun would put back the text as it was before the last keys.
        "enableLiveAutocompletion": False,
        "enableSnippets": False,
        "navigateToFileEnd": False,
        "fontSize": 12,
        "scrollMargin": [0, 0, 0, 0],  # With a margin, the line numbers slip from their lines on scrolling.
        "tabSize": 4 if language == "python" else 2,
    }
    code_editor(
        draft.text,
        lang=language,
        height="470px",
        response_mode="debounce",
        options={
            "showLineNumbers": True,
            "useWorker": False,
            "animatedScroll": False,
            "showFoldWidgets": False,
            "wrap": True,
        },
        props=props | _marks(draft.text, fault),
        component_props={"globalCSS": _MARK},
        key=f"{key} {draft.version}",
    )
    if fault and fault.line:
        scroll = st.components.v2.component("lanework_show_line", js=web.read("show_line.js"))
        scroll(data=json.dumps({"editor": draft.version, "line": fault.line}))


def download_button(draft: Draft) -> None:
    if st.button("Download", help="The text as it stands, with or without errors."):
        save = st.components.v2.component("lanework_save_text", js=web.read("save_text.js"))
        save(data=json.dumps({"click": secrets.token_hex(4), "name": draft.name, "text": draft.text}), width="content")


def _marks(text: str, fault: Fault | None) -> dict[str, list[dict[str, object]]]:
    lines = re.split(r"\r\n|\r|\n", text)
    if not (fault and fault.line):
        return {"annotations": [], "markers": []}
    row = min(fault.line, len(lines)) - 1
    spans = [("lw-fault", "fullLine", 0, 1)]
    if fault.word and (found := re.search(rf"(?<!\w){re.escape(fault.word)}(?!\w)", lines[row])):
        spans.append(("lw-word", "text", *found.span()))
    return {
        "annotations": [{"row": row, "column": 0, "type": "error", "text": fault.message}],
        "markers": [
            {"startRow": row, "endRow": row, "startCol": start, "endCol": end, "className": name, "type": kind}
            for name, kind, start, end in spans
        ],
    }
