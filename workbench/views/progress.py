"""The status strip above every page: the visitor's runs in progress, how they ended, and a line about other runs."""

import time
from collections.abc import Callable
from itertools import takewhile
from textwrap import indent

import streamlit as st

from lanework.engine.runs import folders
from lanework.engine.spec.settings import Settings

from ..present import wording
from ..present.controls import naming_controls
from ..present.notices import message_blocks
from ..privacy import is_hosted
from ..server import polls
from ..server.job_board import board
from ..server.roster import roster
from ..server.session import sign_in_id, visitor
from ..server.tickets import Ticket
from . import picker
from .display import plain, visible_text

_BUSY_POLL_S = 0.5
_IDLE_POLL_S = 2.0
_WAITING_POLL_S = 2.7  # Not the strip's period, because a poll that arrives during another is dropped.
_OTHERS_RUNS_DELAY_S = 20.0


def start(
    settings: Settings,
    *,
    go_and_watch: bool = False,
    script_arguments: tuple[str, ...] | None = None,
    prediction_id: str | None = None,
) -> None:
    """Submit a run. A page that can show it does so; from any other, `go_and_watch` takes the visitor to Compare."""
    ticket = board().submit(settings, visitor(), script_arguments)
    if prediction_id:
        ticket.update(prediction_id=prediction_id)
    for earlier in own_tickets():
        if earlier.state == "cancelled" and not earlier.dismissed:
            earlier.update(dismissed=True)
    if picker.watch(ticket) or not go_and_watch:
        st.rerun()
    picker.open_run(ticket.id)


def show() -> None:
    """Draw the strip as a polling fragment. Rerunning the whole page would close dialogs and interrupt the visitor."""
    is_busy = any(needs_quick_polls(ticket) for ticket in own_tickets())
    st.fragment(_strip, run_every=_BUSY_POLL_S if is_busy else _IDLE_POLL_S)()


def needs_quick_polls(ticket: Ticket) -> bool:
    """Return whether a page should follow a run closely. In a class, most runs wait for minutes."""
    return ticket.state == "running" or (ticket.active and not is_hosted())


def state_of(ticket: Ticket) -> str:
    """Return what a run is doing, or its place in the queue and how long it will wait."""
    if job := board().job_of(ticket):
        return visible_text(job.status.message)
    return _place_in_queue(ticket) or ticket.state


def follow(ticket: Ticket, draw: Callable[[Ticket], None], period_s: float) -> None:
    """Draw a polling fragment that follows a run: every `period_s`, or less often while it waits in a class."""
    st.fragment(draw, run_every=period_s if needs_quick_polls(ticket) else _WAITING_POLL_S)(ticket)


def skip_polls_while_waiting(ticket: Ticket) -> None:
    """In a fragment that shows a run's wait, skip the polls until the run starts or its wait changes. Call it first."""
    if place := _place_in_queue(ticket):
        polls.skip_while(lambda: _place_in_queue(ticket) == place)


def skip_polls_without_progress(ticket: Ticket) -> None:
    """In a fragment that shows `state_of` a running run, skip the polls until that changes. Call it first."""

    def current() -> object:
        job = board().job_of(ticket)
        return ticket.state, job and job.status.message

    drawn = current()
    polls.skip_while(lambda: current() == drawn)


def own_tickets() -> list[Ticket]:
    visitor_id = visitor().id
    return [ticket for ticket in board().tickets() if ticket.owner == visitor_id]


def _place_in_queue(ticket: Ticket) -> str | None:
    waiting_ids = [waiting.id for waiting in board().waiting()]
    if ticket.id not in waiting_ids:
        return None
    place = f"{wording.ordinal(waiting_ids.index(ticket.id) + 1)} in line"
    if board().is_paused:
        return f"{place}, and the lecturer has paused the queue"
    return f"{place}, and starts in {wording.rough_duration(board().wait_s(ticket))}"


def _skip_polls_without_news() -> None:
    """Skip the strip's polls while it would stay as it is. To a student, estimates and others' runs may come later."""
    viewer, sign_in, followed = visitor(), sign_in_id(), picker.followed()
    delay_s = 0.0 if viewer.manages_all else _OTHERS_RUNS_DELAY_S

    def own() -> list[Ticket]:
        return [ticket for ticket in board().tickets() if ticket.owner == viewer.id]

    def own_runs() -> list[object]:
        return [
            (ticket.state, ticket.seen, ticket.dismissed, ticket.active or ticket.id in followed, _progress_of(ticket))
            for ticket in own()
        ]

    def active_runs() -> list[object]:
        states = [(ticket.id, ticket.state) for ticket in board().tickets() if ticket.active]
        return [board().is_paused, states, [_place_in_queue(ticket) for ticket in own()]]

    def is_current() -> bool:
        if (sign_in and not roster().is_signed_in(sign_in)) or own_runs() != drawn_own_runs:
            return False
        return time.monotonic() - drawn_at_s < delay_s or active_runs() == drawn_active_runs

    drawn_own_runs, drawn_active_runs, drawn_at_s = own_runs(), active_runs(), time.monotonic()
    polls.skip_while(is_current)


def _progress_of(ticket: Ticket) -> object:
    """Return a value that changes when a run makes progress that shows, in the queue or in training."""
    if job := board().job_of(ticket):
        return job.status.message, round(job.status.done, 2), wording.time_left(job.time_left_s())
    if ticket.state == "waiting":
        return board().is_paused, len(list(takewhile(lambda other: other is not ticket, board().waiting())))
    return None


def _strip() -> None:
    _skip_polls_without_news()
    tickets = own_tickets()
    last_success = max((index for index, ticket in enumerate(tickets) if _has_succeeded(ticket)), default=-1)
    old_failures = []
    for index, ticket in enumerate(tickets):
        if ticket.active:
            picker.followed().add(ticket.id)
            _progress_bar(ticket)
        elif not _needs_notice(ticket):
            continue
        elif ticket.state in ("failed", "cancelled") and index < last_success:
            old_failures.append(ticket)
        else:
            _outcome(ticket)
    if old_failures:
        _folded_outcomes(old_failures)
    visitor_id = visitor().id
    others = [ticket for ticket in board().tickets() if ticket.active and ticket.owner != visitor_id]
    is_on_queue_page = visitor().manages_all and st.session_state.get("page path") == "class"
    if others and not is_on_queue_page:
        _other_visitors_runs(others)


def _has_succeeded(ticket: Ticket) -> bool:
    """Return whether a run worked. An uploaded Run is complete too, but no job has left a message on its ticket."""
    return ticket.state == "complete" and bool(ticket.message)


def _needs_notice(ticket: Ticket) -> bool:
    if ticket.dismissed:
        return False
    if ticket.state == "complete":
        return _has_unseen_result(ticket)
    return not (picker.is_showing(ticket.id) and ticket.path.exists())  # Its own view says what went wrong.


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
            time_left = wording.time_left(job.time_left_s())
            st.progress(min(job.status.done, 1.0), plain(f"{_name(ticket)} · {state_of(ticket)} · {time_left}"))
        else:
            st.markdown(plain(f"{_name(ticket)} · yours, {state_of(ticket)}"), width="stretch")
        if not picker.is_showing(ticket.id) and st.button("Watch", key=f"watch {ticket.id}"):
            picker.open_run(ticket.id)
        _cancel_button(ticket)


def _cancel_button(ticket: Ticket) -> None:
    st.button("Cancel", key=f"cancel {ticket.id}", on_click=lambda: board().cancel(ticket, visitor()))


def _outcome(ticket: Ticket) -> None:
    with st.container(horizontal=True, vertical_alignment="center", key=f"outcome-{ticket.id}"):
        details = f":gray[{plain(_details(ticket))}]"
        name = plain(_name(ticket))
        if ticket.state == "complete":
            kind = "prediction" if ticket.predicted else "run"
            st.success(f"Your {kind} of **{name}** has finished. {details}", icon=":material/check_circle:")
        elif ticket.state == "failed":
            st.error(f"**{name} failed.** {details}  \n{_cause(ticket)}", icon=":material/error:")
        else:
            st.info(f"**{name}**: {_cause(ticket)} {details}", icon=":material/cancel:")
        if ticket.path.exists() and not picker.is_showing(ticket.id):
            label = "Open the result" if ticket.state == "complete" else "Open the partial result"
            if st.button(label, key=f"open outcome {ticket.id}"):
                picker.open_run(ticket.id)
        st.button("Dismiss", key=f"dismiss {ticket.id}", on_click=ticket.update, kwargs={"dismissed": True})


def _details(ticket: Ticket) -> str:
    """Return what tells a run from others of the same network: when it was submitted, and its main settings."""
    settings = ticket.settings
    parts = []
    if submitted := folders.submission_time(ticket.path):
        parts.append(f"{submitted.astimezone():%Y-%m-%d %H:%M:%S}")
    if not _is_script(ticket):
        parts.append(f"batch {settings.batch}")
        if not ticket.predicted:
            parts.append(wording.count(settings.steps, "step"))
        parts.append(settings.precision)
    if settings.over:
        parts.append(f"swept over {', '.join(settings.over)}")
    return " · ".join(parts)


def _is_script(ticket: Ticket) -> bool:
    """A saved ticket has lost its script's arguments, but a network in a Python file is named `FILE.py:NAME`."""
    return ticket.script_arguments is not None or ticket.settings.network.endswith(".py")


def _cause(ticket: Ticket) -> str:
    return as_markdown(ticket.message, is_script=_is_script(ticket))


def as_markdown(message: str, *, is_script: bool = False) -> str:
    """Return a job's message as Markdown. Its indented lines, which quote code or output, become a code block."""
    message = visible_text(message)
    if not is_script:  # A script's flags are its own.
        message = naming_controls(message)
    blocks = [
        indent(block.text, " " * 4) if block.is_quoted else plain(block.text) for block in message_blocks(message)
    ]
    return "\n\n".join(blocks)


def _folded_outcomes(tickets: list[Ticket]) -> None:
    """Put the notices of runs that failed or were cancelled before the last success behind one small button."""

    def dismiss_all() -> None:
        for ticket in tickets:
            ticket.update(dismissed=True)

    label = f"{wording.count(len(tickets), 'earlier run')} did not finish"
    with st.popover(label, type="tertiary", icon=":material/history:", key="earlier-failures"):
        for ticket in reversed(tickets):
            _outcome(ticket)
        st.button("Dismiss all", key="dismiss all", on_click=dismiss_all)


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
        parts = [picker.owner_name(ticket.id), f"{_name(ticket)}, batch {ticket.settings.batch}", state]
        st.text(" · ".join(filter(None, parts)), width="stretch")
        _cancel_button(ticket)
