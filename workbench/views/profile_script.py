"""Profile a script: start `lanework profile` from the page."""

import shlex
from pathlib import Path

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.spec.settings import help_for

from ..jobs.scripts import PROFILED_SCHEDULES, script_settings
from ..server import hosting
from ..server.session import visitor
from . import progress
from .display import plain
from .memory import keep, kept


def show() -> None:
    if not visitor().is_owner:
        st.info(f"{hosting.refusal('runs no scripts')} On your own machine, run `lanework profile train.py`.")
        return
    st.markdown("#### How much faster would your own script be?", anchors=False)
    st.markdown(
        "Lanework runs your training script, unchanged, for a few dozen steps. It measures one step under each "
        f"schedule, and then stops the script. The working directory is {plain(str(Path.cwd()))}. "
        "Existing files that the script changes are restored afterwards, and the result lists any new ones. "
        "It also predicts what you would gain from `lanework train`, which runs the script to its end with replays.",
        width=720,
    )
    with st.container(width=720):
        example = "train.py --batch-size 32"
        command = kept(st.text_input, "Script and its arguments", placeholder=example, key="script-line")
        schedules = kept(st.text_input, "Schedules", ",".join(PROFILED_SCHEDULES), key="script-schedules")
        fuse = kept(st.toggle, "Fuse kernels", help=help_for("fuse"), key="script-fuse")
        pressed = st.button("Profile", type="primary", key="profile-button")
    if pressed:
        try:
            script, *arguments = shlex.split(command)
        except ValueError as error:
            raise InputError("Enter the script's path followed by its arguments, and close any quotes.") from error
        settings = script_settings(Path(script).expanduser(), schedules, fuse)
        progress.start(settings, go_and_watch=True, script_arguments=tuple(arguments))


def fill(run: Run) -> None:
    """Have the page offer the script, arguments and schedules of an earlier run, when it is next opened."""
    arguments = run.script.arguments if run.script else ()
    keep("script-line", shlex.join([run.network, *arguments]))
    keep("script-schedules", ",".join(run.settings.schedules))
    keep("script-fuse", run.settings.fuse)
