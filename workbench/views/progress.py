"""The strip above every page: the visitor's runs in progress, how they ended, and a line for everyone else's."""

import streamlit as st

from lanework.engine.spec.settings import Settings

from ..present import wording
from ..privacy import visible
from ..server.job_board import board
from ..server.tickets import Ticket
from . import picker
from .display import plain
from .memory import visitor

_BUSY_POLL_S, _IDLE_POLL_S = 0.5, 2.0


def start(settings: Settings, *, go_and_watch: bool = False, script_arguments: tuple[str, ...] | None = None) -> None:
    """A page that can show the run does so at once. On any other the visitor stays, unless `go_and_watch`."""
    ticket = board().submit(settings, visitor(), script_arguments)
    for earlier in own_tickets():
        if earlier.state == "cancelled" and not earlier.dismissed:
            earlier.update(dismissed=True)
    if picker.watch(ticket) or not go_and_watch:
        st.rerun()
    picker.open_run(ticket.id)


def show() -> None:
    """It never reruns the whole page, which would close a dialog and interrupt whatever the visitor is doing."""
    busy = any(ticket.active for ticket in own_tickets())
    st.fragment(_strip, run_every=_BUSY_POLL_S if busy else _IDLE_POLL_S)()


def state_of(ticket: Ticket) -> str:
    if job := board().job_of(ticket):
        return visible(job.status.message)
    ids = [waiting.id for waiting in board().waiting()]
    return f"{wording.ordinal(ids.index(ticket.id) + 1)} in line" if ticket.id in ids else ticket.state


def own_tickets() -> list[Ticket]:
    return [ticket for ticket in board().tickets() if ticket.owner == visitor().id]


def _strip() -> None:
    for ticket in own_tickets():
        if ticket.active:
            picker.followed().add(ticket.id)
            _bar(ticket)
        elif not ticket.dismissed and (ticket.state != "complete" or _is_news(ticket)):
            _outcome(ticket)
    if others := [ticket for ticket in board().tickets() if ticket.active and ticket.owner != visitor().id]:
        _others(others)


def _is_news(ticket: Ticket) -> bool:
    unopened = ticket.id in picker.followed() or not ticket.seen
    return unopened and not picker.is_showing(ticket.id) and ticket.path.exists()


def _name(ticket: Ticket) -> str:
    return wording.network_name(ticket.settings.network)


def _bar(ticket: Ticket) -> None:
    with st.container(horizontal=True, vertical_alignment="center", border=True, key=f"job-{ticket.id}"):
        if job := board().job_of(ticket):
            st.progress(min(job.status.done, 1.0), plain(f"{_name(ticket)} · {state_of(ticket)}"))
        else:
            st.markdown(plain(f"{_name(ticket)} · yours, {state_of(ticket)}"), width="stretch")
        if not picker.is_showing(ticket.id) and st.button("Watch", key=f"watch {ticket.id}"):
            picker.open_run(ticket.id)
        _cancel_button(ticket)


def _cancel_button(ticket: Ticket) -> None:
    st.button("Cancel", key=f"cancel {ticket.id}", on_click=board().cancel, args=(ticket, visitor()))


def _outcome(ticket: Ticket) -> None:
    with st.container(horizontal=True, vertical_alignment="center", key=f"outcome-{ticket.id}"):
        if ticket.state == "complete":
            st.success(plain(f"Your run of {_name(ticket)} has finished."))
        else:
            (st.error if ticket.state == "failed" else st.info)(plain(visible(f"{_name(ticket)}: {ticket.message}")))
        if ticket.path.exists() and not picker.is_showing(ticket.id):
            label = "Open the result" if ticket.state == "complete" else "Open what finished"
            if st.button(label, key=f"open outcome {ticket.id}"):
                picker.open_run(ticket.id)
        st.button("Dismiss", key=f"dismiss {ticket.id}", on_click=ticket.update, kwargs={"dismissed": True})


def _others(tickets: list[Ticket]) -> None:
    running = [f"{_name(ticket)} is running" for ticket in tickets if ticket.state == "running"]
    waiting = len(tickets) - len(running)
    line = plain("Others' runs: " + ", and ".join([*running, *[f"{waiting} waiting"] * (waiting > 0)]))
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(line, width="content")
        if visitor().manages_all:
            with st.popover("Manage", type="tertiary", key="manage"):
                for ticket in tickets:
                    with st.container(horizontal=True, vertical_alignment="center", width=420):
                        state = "running" if ticket.state == "running" else state_of(ticket)
                        st.markdown(plain(f"{_name(ticket)}, batch {ticket.settings.batch} · {state}"), width="stretch")
                        _cancel_button(ticket)
