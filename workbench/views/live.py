"""Show a run in progress, in the place where its result will appear."""

import streamlit as st

from ..present.live_view import live_html
from ..server.job_board import board
from ..server.tickets import Ticket
from . import display, picker, progress

# Infrequent, because the browser may share the cores that are being timed. It is not a multiple of the status strip's
# period, because a poll that arrives during another is dropped.
_REDRAW_S = 0.83


def show(ticket: Ticket) -> None:
    progress.follow(ticket, _draw, _REDRAW_S)


def _draw(ticket: Ticket) -> None:
    if not ticket.active:
        st.rerun()
    progress.skip_polls_while_waiting(ticket)
    job = board().job_of(ticket)
    entry = picker.entry_of(ticket)
    # These are copied, because the job's thread goes on appending to them.
    losses = {name: list(values) for name, values in job.losses.copy().items()} if job else {}
    readings = {name: list(values) for name, values in job.readings.copy().items()} if job else {}
    queue_position = None if job else progress.state_of(ticket)

    point_count = sum(map(len, losses.values())) + sum(map(len, readings.values()))
    version = (ticket.id, queue_position, entry, point_count)
    if st.session_state.get("live version") != version:
        partial_run = entry.load() if entry and entry.header else None
        is_script = ticket.script_arguments is not None
        html = live_html(ticket.settings, queue_position, partial_run, losses, readings, script=is_script)
        st.session_state["live html"] = html
        st.session_state["live version"] = version
    display.show(st.session_state["live html"], key="live")
