"""Show the network text that a run was made from, and reopen it in the editor."""

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run

from ..present.file_names import network_file_name
from ..server import hosting
from ..server.drafts import Draft, Language
from ..server.session import visitor
from . import display, memory, tab_drafts


def show_button(run: Run) -> None:
    """Draw a button that shows the run's network text, if it has one."""
    if run.network_text is not None and st.button("Network text"):
        _dialog(run, run.network_text)


def open_in_editor(run: Run) -> None:
    """Go to Open a network, with the run's text in the editor. The text that was there stays under Earlier texts."""
    language = _language(run)
    if language == tab_drafts.PYTHON and not visitor().is_owner:
        raise InputError(hosting.refusal("runs no Python files"))
    draft = Draft(
        language=language,
        name=network_file_name(run),
        text=run.network_text or "",
        stages=run.settings.network.partition(".prototxt:")[2],
        input_shape=",".join(map(str, run.settings.input_shape or ())),
    )
    tab_drafts.load(draft)
    memory.keep("language", language)
    st.switch_page(st.session_state["pages"]["Open a network"])


@st.dialog("The text that this run was made from", width="large")
def _dialog(run: Run, text: str) -> None:
    st.code(
        text, language="python" if _language(run) == tab_drafts.PYTHON else "protobuf", line_numbers=True, height=420
    )
    with st.container(horizontal=True):
        is_opened = st.button("Open in the editor", type="primary")
        display.download_button("Download the text", lambda: text, network_file_name(run), "text/plain")
    if is_opened:
        with display.showing_errors():
            open_in_editor(run)


def _language(run: Run) -> Language:
    return tab_drafts.PYTHON if network_file_name(run).endswith(".py") else tab_drafts.CAFFE
