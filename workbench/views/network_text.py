"""Show the network text that a run was made from, and reopen it in the editor."""

import streamlit as st

from lanework.engine.runs.run import Run

from ..present.file_names import network_file_name
from ..server.drafts import Draft
from ..server.session import visitor
from . import display, memory, tab_drafts


def show_button(run: Run) -> None:
    """Draw a button that shows the run's network text, if it has one."""
    if run.network_text is not None and st.button("Network text"):
        _dialog(run, run.network_text)


@st.dialog("The text that this run was made from", width="large")
def _dialog(run: Run, text: str) -> None:
    name = network_file_name(run)
    language = tab_drafts.PYTHON if name.endswith(".py") else tab_drafts.CAFFE
    st.code(text, language="python" if language == tab_drafts.PYTHON else "protobuf", line_numbers=True, height=420)
    with st.container(horizontal=True):
        if (language == tab_drafts.CAFFE or visitor().is_owner) and st.button("Open in the editor", type="primary"):
            stages = run.settings.network.partition(".prototxt:")[2]
            shape = ",".join(map(str, run.settings.input_shape or ()))
            tab_drafts.load(Draft(language=language, name=name, text=text, stages=stages, input_shape=shape))
            memory.keep("language", language)
            st.switch_page(st.session_state["pages"]["Open a network"])
        display.download_button("Download the text", lambda: text, name, "text/plain")
