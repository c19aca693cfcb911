"""A run in progress, in the place where its result will be."""

import streamlit as st

from .. import store
from ..present.live_view import live_html
from ..server.job_board import board
from ..server.tickets import Ticket
from . import display, progress

# Seldom, since a browser may draw on the cores that are being timed; and out of step with the strip's polls, since one
# that meets another is dropped.
_REDRAW_S = 0.83


@st.fragment(run_every=_REDRAW_S)
def show(ticket: Ticket) -> None:
    if not ticket.active:
        st.rerun()
    job, entry = board().job_of(ticket), store.find(ticket.path)
    # Copies, because the job's own thread goes on adding to these.
    losses = {name: values[:] for name, values in job.losses.copy().items()} if job else {}
    readings = {name: values[:] for name, values in job.readings.copy().items()} if job else {}
    place = None if job else progress.state_of(ticket)
    state = ticket.id, place, entry, sum(map(len, losses.values())) + sum(map(len, readings.values()))
    if st.session_state.get("live view", (None,))[0] != state:
        so_far = entry.load() if entry and entry.header else None
        html = live_html(ticket.settings, place, so_far, losses, readings, script=ticket.script_arguments is not None)
        st.session_state["live view"] = state, html
    display.show(st.session_state["live view"][1], key="live")
