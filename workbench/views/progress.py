"""The status strip above every page: the visitor's runs in progress, how they ended, and a line about other runs."""

import streamlit as st

from lanework.engine.spec.settings import Settings

from ..present import wording
from ..server.job_board import board
from ..server.session import visitor
from ..server.tickets import Ticket
from . import picker
from .display import plain, visible_text

_BUSY_POLL_S = 0.5
_IDLE_POLL_S = 2.0


def start(settings: Settings, *, go_and_watch: bool = False, script_arguments: tuple[str, ...] | None = None) -> None:
    """Submit a run. A page that can show it does so; from any other, `go_and_watch` takes the visitor to Compare."""
    ticket = board().submit(settings, visitor(), script_arguments)
    for earlier in own_tickets():
        if earlier.state == "cancelled" and not earlier.dismissed:
            earlier.update(dismissed=True)
    if picker.watch(ticket) or not go_and_watch:
        st.rerun()
    picker.open_run(ticket.id)


def show() -> None:
    """Draw the strip as a polling fragment. Rerunning the whole page would close dialogs and interrupt the visitor."""
    is_busy = any(ticket.active for ticket in own_tickets())
    st.fragment(_strip, run_every=_BUSY_POLL_S if is_busy else _IDLE_POLL_S)()


def state_of(ticket: Ticket) -> str:
    """Return what a run is doing, or its place in the queue."""
    if job := board().job_of(ticket):
        return visible_text(job.status.message)
    waiting_ids = [waiting.id for waiting in board().waiting()]
    if ticket.id in waiting_ids:
        return f"{wording.ordinal(waiting_ids.index(ticket.id) + 1)} in line"
    return ticket.state


def own_tickets() -> list[Ticket]:
    return [ticket for ticket in board().tickets() if ticket.owner == visitor().id]


def _strip() -> None:
    for ticket in own_tickets():
        if ticket.active:
            picker.followed().add(ticket.id)
            _progress_bar(ticket)
        elif not ticket.dismissed and (ticket.state != "complete" or _has_unseen_result(ticket)):
            _outcome(ticket)
    others = [ticket for ticket in board().tickets() if ticket.active and ticket.owner != visitor().id]
    if others:
        _other_visitors_runs(others)


def _has_unseen_result(ticket: Ticket) -> bool:
    is_unopened = ticket.id in picker.followed() or not ticket.seen
    return is_unopened and not picker.is_showing(ticket.id) and ticket.path.exists()


def _name(ticket: Ticket) -> str:
    if not board().may_see(ticket.id, visitor()):
        return "one"
    return wording.network_name(ticket.settings.network)


def _progress_bar(ticket: Ticket) -> None:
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
        cause = plain(visible_text(f"{_name(ticket)}: {ticket.message}"))
        if ticket.state == "complete":
            st.success(plain(f"Your run of {_name(ticket)} has finished."))
        elif ticket.state == "failed":
            st.error(cause)
        else:
            st.info(cause)
        if ticket.path.exists() and not picker.is_showing(ticket.id):
            label = "Open the result" if ticket.state == "complete" else "Open the partial result"
            if st.button(label, key=f"open outcome {ticket.id}"):
                picker.open_run(ticket.id)
        st.button("Dismiss", key=f"dismiss {ticket.id}", on_click=ticket.update, kwargs={"dismissed": True})


def _other_visitors_runs(tickets: list[Ticket]) -> None:
    parts = [f"{_name(ticket)} is running" for ticket in tickets if ticket.state == "running"]
    waiting = len(tickets) - len(parts)
    if waiting:
        parts.append(f"{waiting} waiting")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(plain("Others' runs: " + ", and ".join(parts)), width="content")
        if visitor().manages_all:
            with st.popover("Manage", type="tertiary", key="manage"):
                for ticket in tickets:
                    _managed_run(ticket)


def _managed_run(ticket: Ticket) -> None:
    state = "running" if ticket.state == "running" else state_of(ticket)
    with st.container(horizontal=True, vertical_alignment="center", width=420):
        st.markdown(plain(f"{_name(ticket)}, batch {ticket.settings.batch} · {state}"), width="stretch")
        _cancel_button(ticket)
