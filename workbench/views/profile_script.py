"""`lanework profile`, from the page."""

import shlex
from pathlib import Path

import streamlit as st

from lanework.engine.errors import InputError

from ..jobs.scripts import PROFILED_SCHEDULES, script_settings
from ..privacy import is_hosted
from . import progress


def show() -> None:
    if is_hosted():
        st.info("This shared server runs no scripts. On your own machine, run `lanework profile train.py`.")
        return
    st.markdown(
        "Runs a training script as it is for some dozens of steps, measures one of them under each schedule, and ends "
        "it. The script starts in the workbench's folder, and writes whatever it usually writes."
    )
    with st.form("script"):
        command = st.text_input("Script and its arguments", placeholder="train.py --batch-size 32", key="script-line")
        schedules = st.text_input("Schedules", ",".join(PROFILED_SCHEDULES), key="script-schedules")
        pressed = st.form_submit_button("Profile", type="primary", key="profile-button")
    if pressed:
        try:
            script, *arguments = shlex.split(command)
        except ValueError as error:
            raise InputError("Give a script's path and then its arguments, with any quotes closed.") from error
        settings = script_settings(Path(script).expanduser(), schedules, fuse=False)
        progress.start(settings, go_and_watch=True, script_arguments=tuple(arguments))
