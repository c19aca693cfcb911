"""Choosing the run to look at. The choice follows the user from page to page, and is kept in the URL."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.run import RunHeader

from .. import store
from ..present import wording
from ..server.job_board import board
from ..server.tickets import Ticket
from ..store import Entry
from .display import remember
from .memory import visitor

FIRST_SHOWN = "recorded-mini-inception-b32-f2"  # What Run gives on a GPU if nothing is changed.
COMPARE, SWEEPS = "", "sweeps"  # The paths of the two pages that can show a run in progress.


def choose(run_id: str) -> None:
    st.session_state["run"] = run_id
    remember("run", run_id)
    mark_seen(run_id)


def mark_seen(run_id: str) -> None:
    """No notice need then say that it has finished."""
    followed().discard(run_id)
    if (ticket := board().find(run_id)) and ticket.owner == visitor().id and not ticket.seen:
        ticket.update(seen=True)


def open_run(run_id: str) -> None:
    st.switch_page(st.session_state["home page"], query_params={"run": run_id})


def followed() -> set[str]:
    """The visitor's runs that this tab saw in progress, and has not shown since they ended."""
    return st.session_state.setdefault("followed", set())


def watch(ticket: Ticket) -> bool:
    """Have this tab show the run while it lasts. Says whether this page can; if not, Compare will."""
    st.session_state["watched"] = ticket.id
    if _can_watch(ticket):
        remember("run", ticket.id)
    return _can_watch(ticket)


def is_showing(run_id: str) -> bool:
    ticket = board().find(run_id)
    return st.query_params.get("run") == run_id and ticket is not None and _can_watch(ticket)


def _can_watch(ticket: Ticket) -> bool:
    page = st.session_state.get("page path")
    return page == COMPARE or (page == SWEEPS and bool(ticket.settings.over))


def readable_entries() -> dict[str, Entry]:
    """A run in progress has a file already, but is listed only once it has ended."""
    active = {ticket.id for ticket in board().tickets() if ticket.active}
    entries = (*store.saved_entries(), *store.recorded_entries())
    return {entry.id: entry for entry in entries if entry.header and entry.id not in active}


def say_if_missing(run_id: str | None, entries: Mapping[str, Entry]) -> None:
    """For a run that a link names. If the visitor's own run ended with nothing saved, the strip above says why."""
    if run_id and run_id not in entries:
        ticket = board().find(run_id)
        if ticket and ticket.active:
            st.session_state["notes"].info("The run in this link has not finished yet, so another is shown.")
        elif not (ticket and ticket.owner == visitor().id and ticket.state != "complete" and not ticket.dismissed):
            st.session_state["notes"].warning("The run in this link is not on this machine, so another is shown.")


def label(entry: Entry, status: str | None = None) -> str:
    assert entry.header
    run, settings = entry.header, entry.header.settings
    words = [wording.name(run), f"batch {settings.batch}"]
    if settings.accumulate > 1:
        words.append(f"{settings.accumulate} micro-batches")
    elif entry.recorded and "pipelined" in settings.schedules and not run.title:
        words.append(wording.count(settings.fragments, "fragment"))
    if settings.over and not run.title:
        words.append(f"swept over {', '.join(settings.over)}")
    words.append(run.device.name if run.device.type == "cuda" else "CPU")
    words.append(f"recorded {run.created:%Y-%m-%d}" if entry.recorded else f"{run.created.astimezone():%Y-%m-%d %H:%M}")
    return " · ".join(words if run.status == "complete" and not status else [*words, status or run.status])


def labels(entries: dict[str, Entry]) -> dict[str, str]:
    return _told_apart({run_id: label(entry) for run_id, entry in reversed(entries.items())})


def _told_apart(texts: dict[str, str]) -> dict[str, str]:
    """Streamlit tells options apart by their labels, so no two may be equal."""
    seen: Counter[str] = Counter()
    unique = {}
    for run_id, text in texts.items():
        seen[text] += 1
        unique[run_id] = text if seen[text] == 1 else f"{text} ({seen[text]})"
    return unique


def pick(
    suits: Callable[[RunHeader], bool] = lambda header: True, usual: str = FIRST_SHOWN, resets: Sequence[str] = ()
) -> Entry:
    """Among the runs that have ended. `resets` names the page's controls that must not carry over to another run."""
    chosen = _pick(suits, usual, {}, resets)
    assert isinstance(chosen, Entry)
    return chosen


def pick_or_watch(suits: Callable[[RunHeader], bool] = lambda header: True, usual: str = FIRST_SHOWN) -> Entry | Ticket:
    """The same, with the visitor's own runs in progress, and any that the link names."""
    linked = st.query_params.get("run")
    active = [ticket for ticket in board().tickets() if ticket.active and _can_watch(ticket)]
    return _pick(suits, usual, {t.id: t for t in active if t.owner == visitor().id or t.id == linked})


def _pick(
    suits: Callable[[RunHeader], bool], usual: str, tickets: dict[str, Ticket], resets: Sequence[str] = ()
) -> Entry | Ticket:
    state, every, linked = st.session_state, readable_entries(), st.query_params.get("run")
    entries = {run_id: entry for run_id, entry in every.items() if entry.header and suits(entry.header)}
    options: dict[str, Entry | Ticket] = {**tickets, **entries}
    if not options:
        raise InputError("There is no run to show yet. Press Run in the sidebar.")
    if linked and linked not in tickets and linked not in every:
        say_if_missing(linked, every)
        remember("run", None, resets=resets)
    known = (linked, state.get("watched") if state.get("watched") in tickets else None, state.get("run"))
    wanted = next((run_id for run_id in known if run_id in every or run_id in tickets), FIRST_SHOWN)
    chosen = next(run_id for run_id in (wanted, usual, *options) if run_id in options)
    if chosen in tickets:
        watch(tickets[chosen])
    elif chosen == wanted:
        choose(chosen)
    elif linked not in every:  # A run that only this page cannot show stays chosen for the others.
        remember("run", None)
    names = labels(entries) | _told_apart({run_id: _label_in_progress(t) for run_id, t in tickets.items()})

    # A run's label changes when it ends, and the same widget would take its old label for a choice of another run.
    # Nor may an earlier key come back, since a slow browser may still send that widget's value.
    eras = state.setdefault("runs in progress", [()])
    if eras[-1] != tuple(tickets):
        eras.append(tuple(tickets))
    key = f"picker {len(eras)}" if len(eras) > 1 else "picker"

    def changed() -> None:
        state.pop("watched", None)
        remember("run", state[key], resets=resets)

    state[key] = chosen
    st.selectbox(
        "Run to show",
        list(options),
        format_func=names.__getitem__,
        key=key,
        on_change=changed,
        label_visibility="collapsed",
    )
    return options[chosen]


def _label_in_progress(ticket: Ticket) -> str:
    batch = [f"batch {ticket.settings.batch}"] if ticket.script_arguments is None else []
    return " · ".join([wording.network_name(ticket.settings.network), *batch, "in progress"])
