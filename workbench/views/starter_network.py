"""The lecturer's menu for handing out a Caffe network, which the students' editor then starts with."""

from pathlib import Path

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.input_files import decode
from lanework.engine.spec.settings import Settings, parse_shape
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages
from lanework.engine.workloads.caffe.text_format import MAX_BYTES

from ..server import class_settings, drafts, hosting
from ..server.drafts import Draft
from ..server.session import visitor
from .display import showing_errors
from .tab_drafts import CAFFE


def show_lecturers_menu() -> None:
    starter = class_settings.current().starter
    with st.popover("Starter network", key="starter-network"), showing_errors():
        if starter:
            st.text(f"The class has {starter.name}.")
            if st.button("Withdraw it"):
                class_settings.change(starter=None)
                st.rerun()
        st.caption(
            "On Open a network, each student's editor starts with it. Those who have a text of their own keep that, "
            "and get a button that opens this one."
        )
        file = st.file_uploader("A Caffe .prototxt", max_upload_size=MAX_BYTES // 2**20)
        if file and file.name.lower().endswith(".py"):
            raise InputError(hosting.refusal("runs no Python files, so the starter network must be a Caffe file"))
        if file:
            name = f"{folders.slug(Path(file.name).stem)}.prototxt"
            draft = Draft(language=CAFFE, name=name, text=decode(file.getvalue()))
        elif saved := drafts.saved_drafts(visitor()):
            draft = saved[0]
            st.text(f"Or the text that you last edited on Open a network, {draft.name}.")
        else:
            return
        if st.button("Hand it out", type="primary"):
            _hand_out(draft)
            st.rerun()


def _hand_out(draft: Draft) -> None:
    """Make a draft the starter network, or raise InputError if students could not run it."""
    stages = parse_stages(draft.stages)
    net = read_net(draft.text, draft.name, stages=stages, input_shape=parse_shape(draft.input_shape))
    hosting.check_visitors_caffe(Settings(network=draft.name, batch=1), net, stages)
    class_settings.change(starter=draft.model_copy(update={"id": "", "editor_key": drafts.new_id()}))
