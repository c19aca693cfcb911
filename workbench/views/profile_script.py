"""`lanework profile`, from the page."""

import shlex
from pathlib import Path

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.spec.settings import Settings

from ..jobs.scripts import PROFILED_SCHEDULES, script_settings
from ..privacy import is_hosted
from . import progress
from .display import plain
from .memory import kept


def show() -> None:
    if is_hosted():
        st.info("This shared server runs no scripts. On your own machine, run `lanework profile train.py`.")
        return
    st.markdown("#### What would your own script gain?", anchors=False)
    st.markdown(
        "This runs a training script as it is for some dozens of steps, measures one of them under each schedule, and "
        f"ends it. The script starts in {plain(str(Path.cwd()))}, and writes whatever it usually writes.",
        width=720,
    )
    with st.container(width=720):
        example = "train.py --batch-size 32"
        command = kept(st.text_input, "Script and its arguments", placeholder=example, key="script-line")
        schedules = kept(st.text_input, "Schedules", ",".join(PROFILED_SCHEDULES), key="script-schedules")
        fuse = kept(st.toggle, "Fuse kernels", help=Settings.model_fields["fuse"].description, key="script-fuse")
        pressed = st.button("Profile", type="primary", key="profile-button")
    if pressed:
        try:
            script, *arguments = shlex.split(command)
        except ValueError as error:
            raise InputError("Give a script's path and then its arguments, with any quotes closed.") from error
        settings = script_settings(Path(script).expanduser(), schedules, fuse)
        progress.start(settings, go_and_watch=True, script_arguments=tuple(arguments))
