"""Choose the run that a page shows. The choice follows the visitor from page to page, and is kept in the URL."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.run import RunHeader

from .. import store
from ..present import wording
from ..server.access import LECTURER
from ..server.job_board import board
from ..server.roster import roster
from ..server.session import visitor
from ..server.tickets import Ticket
from ..store import Entry
from .display import remember

DEFAULT_RUN = "recorded-mini-inception-b32-f2"  # What Run gives on a GPU with the default settings.
# The URL paths of the two pages that can show a run in progress.
_COMPARE_PATH = ""
_SWEEPS_PATH = "sweeps"

RunFilter = Callable[[RunHeader], bool]


def saved_entries() -> list[Entry]:
    """Return the saved runs that the visitor may see, newest first. Pages must list runs through this."""
    if visitor().manages_all:
        return store.saved_entries(hide_folders=not visitor().is_owner)
    return store.saved_entries(hide_folders=True, only=board().visible_run_ids(visitor()))


def entry_of(ticket: Ticket) -> Entry | None:
    """Return what a run has saved so far, if anything."""
    return store.find(ticket.path, hide_folders=not visitor().is_owner)


def readable_entries() -> dict[str, Entry]:
    """Return the saved and recorded runs that can be opened, by id. A run in progress is left out."""
    active_ids = {ticket.id for ticket in board().tickets() if ticket.active}
    entries = [*saved_entries(), *store.recorded_entries()]
    return {entry.id: entry for entry in entries if entry.header and entry.id not in active_ids}


def owner_name(run_id: str) -> str:
    """Return whose run this is, to the lecturer. To anyone else, and for a run of no one's, return nothing."""
    ticket = board().find(run_id)
    return roster().name_of(ticket.owner) if ticket and visitor() == LECTURER else ""


def is_uploaded(run_id: str) -> bool:
    """Return whether a run's file was uploaded, and so was not measured by this server."""
    ticket = board().find(run_id)
    return ticket is not None and ticket.uploaded


def choose(run_id: str) -> None:
    """Make a run the one that every page shows."""
    st.session_state["run"] = run_id
    remember("run", run_id)
    mark_seen(run_id)


def mark_seen(run_id: str) -> None:
    """Record that the visitor has opened a run, so that no notice announces that it has finished."""
    followed().discard(run_id)
    ticket = board().find(run_id)
    if ticket and ticket.owner == visitor().id and not ticket.seen:
        ticket.update(seen=True)


def open_run(run_id: str) -> None:
    """Go to the Compare page, showing this run."""
    st.switch_page(st.session_state["pages"]["Compare"], query_params={"run": run_id})


def followed() -> set[str]:
    """Return the ids of the visitor's runs that this tab saw in progress, and has not shown since they ended."""
    return st.session_state.setdefault("followed", set())


def watch(ticket: Ticket) -> bool:
    """Make this tab show a run while it is in progress. Return whether the current page can; if not, Compare will."""
    st.session_state["watched"] = ticket.id
    if not _page_can_watch(ticket):
        return False
    remember("run", ticket.id)
    return True


def is_showing(run_id: str) -> bool:
    """Return whether the current page shows this submitted run."""
    ticket = board().find(run_id)
    return st.query_params.get("run") == run_id and ticket is not None and _page_can_watch(ticket)


def warn_if_missing(run_id: str | None, entries: Mapping[str, Entry]) -> None:
    """Tell the visitor if the run that their link names is not among `entries`."""
    if not run_id or run_id in entries:
        return
    notices = st.session_state["link notices"]
    ticket = board().find(run_id)
    if not board().may_see(run_id, visitor()):
        notices.warning("The run in this link is not one of yours, so another is shown.")
    elif ticket and ticket.state in ("complete", "deleted") and not ticket.path.exists():
        notices.warning("The run in this link was deleted, so another is shown.")
    elif ticket and ticket.active:
        notices.info("The run in this link has not finished yet, so another is shown.")
    elif ticket and ticket.owner == visitor().id and ticket.state != "complete" and not ticket.dismissed:
        return  # It ended with nothing saved, and the status strip above says why.
    else:
        notices.warning("The run in this link is not on this machine, so another is shown.")


def label(entry: Entry, status: str | None = None) -> str:
    """Return a one-line description of a run. It ends with `status`, or with the run's own if that is not complete."""
    assert entry.header
    run = entry.header
    settings = run.settings
    parts = [wording.name(run), f"batch {settings.batch}"]
    if not entry.recorded and (owner := owner_name(entry.id)):
        parts.insert(0, owner)
    if settings.accumulate > 1:
        parts.append(f"{settings.accumulate} micro-batches")
    elif entry.recorded and "pipelined" in settings.schedules and not run.title:
        parts.append(wording.count(settings.fragments, "fragment"))
    if settings.over and not run.title:
        parts.append(f"swept over {', '.join(settings.over)}")
    device = run.device.name if run.device.type == "cuda" else "CPU"
    parts.append(f"predicted for {device}" if run.predicted else device)
    parts.append(f"recorded {run.created:%Y-%m-%d}" if entry.recorded else f"{run.created.astimezone():%Y-%m-%d %H:%M}")
    if status or run.status != "complete":
        parts.append(status or run.status)
    if is_uploaded(entry.id):
        parts.append("uploaded")
    if not entry.recorded and board().is_shared(entry.id):
        parts.append("shared")
    return " · ".join(parts)


def labels(entries: dict[str, Entry]) -> dict[str, str]:
    """Return a distinct label for each run. Equal ones are numbered from the oldest, so a label never changes."""
    return _made_unique({run_id: label(entry) for run_id, entry in reversed(entries.items())})


def pick(accepts: RunFilter = lambda header: True, fallback: str = DEFAULT_RUN, resets: Sequence[str] = ()) -> Entry:
    """Draw a select box over the runs that have ended, and return the chosen one.

    `fallback` is shown when `accepts` rejects the visitor's choice. `resets` names the page's controls that must not
    carry over to another run.
    """
    chosen = _pick(accepts, fallback, tickets={}, resets=resets)
    assert isinstance(chosen, Entry)
    return chosen


def pick_or_watch(accepts: RunFilter = lambda header: True, fallback: str = DEFAULT_RUN) -> Entry | Ticket:
    """Like `pick`, but also offer the visitor's own runs in progress, and one that the link names."""
    tickets = {}
    for ticket in board().tickets():
        is_wanted = ticket.owner == visitor().id or ticket.id == st.query_params.get("run")
        if ticket.active and is_wanted and _page_can_watch(ticket) and board().may_see(ticket.id, visitor()):
            tickets[ticket.id] = ticket
    return _pick(accepts, fallback, tickets)


def _pick(accepts: RunFilter, fallback: str, tickets: dict[str, Ticket], resets: Sequence[str] = ()) -> Entry | Ticket:
    all_entries = readable_entries()
    entries = {run_id: entry for run_id, entry in all_entries.items() if entry.header and accepts(entry.header)}
    options: dict[str, Entry | Ticket] = {**tickets, **entries}
    if not options:
        raise InputError("There is no run to show yet. Start one on the Compare page.")

    linked = st.query_params.get("run")
    if linked and linked not in tickets and linked not in all_entries:
        warn_if_missing(linked, all_entries)
        remember("run", None, resets=resets)
    wanted = _wanted_run(linked, all_entries, tickets)
    chosen = next(run_id for run_id in (wanted, fallback, *options) if run_id in options)
    if chosen in tickets:
        watch(tickets[chosen])
    elif chosen == wanted:
        choose(chosen)
    elif linked not in all_entries:  # A run that only this page cannot show stays chosen for the other pages.
        remember("run", None)

    in_progress_labels = {run_id: _label_in_progress(ticket) for run_id, ticket in tickets.items()}
    option_labels = labels(entries) | _made_unique(in_progress_labels)
    key = _select_box_key(tuple(tickets))

    def on_change() -> None:
        st.session_state.pop("watched", None)
        remember("run", st.session_state[key], resets=resets)

    st.session_state[key] = chosen
    st.selectbox(
        "Run to show",
        list(options),
        format_func=option_labels.__getitem__,
        key=key,
        on_change=on_change,
        label_visibility="collapsed",
    )
    return options[chosen]


def _wanted_run(linked: str | None, entries: Mapping[str, Entry], tickets: Mapping[str, Ticket]) -> str:
    """Return the first that exists of: the link's run, the run being watched, the last run chosen, and the default."""
    watched = st.session_state.get("watched")
    for run_id in (linked, watched if watched in tickets else None, st.session_state.get("run")):
        if run_id and (run_id in entries or run_id in tickets):
            return run_id
    return DEFAULT_RUN


def _select_box_key(ids_in_progress: tuple[str, ...]) -> str:
    """Return a widget key that changes whenever the runs in progress do.

    A run's label changes when it ends, and the same widget would take the old label for a choice of another run.
    No earlier key is reused, because a slow browser may still send that widget's value.
    """
    history = st.session_state.setdefault("runs in progress", [()])
    if history[-1] != ids_in_progress:
        history.append(ids_in_progress)
    return f"picker {len(history)}" if len(history) > 1 else "picker"


def _page_can_watch(ticket: Ticket) -> bool:
    page = st.session_state.get("page path")
    return page == _COMPARE_PATH or (page == _SWEEPS_PATH and bool(ticket.settings.over))


def _made_unique(labels_by_id: dict[str, str]) -> dict[str, str]:
    """Number the repeats among labels, because Streamlit tells options apart by their labels."""
    counts: Counter[str] = Counter()
    unique = {}
    for run_id, text in labels_by_id.items():
        counts[text] += 1
        unique[run_id] = text if counts[text] == 1 else f"{text} ({counts[text]})"
    return unique


def _label_in_progress(ticket: Ticket) -> str:
    parts = [wording.network_name(ticket.settings.network)]
    if owner := owner_name(ticket.id):
        parts.insert(0, owner)
    if ticket.script_arguments is None:  # A profiled script chooses its own batch size.
        parts.append(f"batch {ticket.settings.batch}")
    # The box is not redrawn when a waiting run starts, so one label must hold for both states.
    return " · ".join([*parts, "not finished yet"])
