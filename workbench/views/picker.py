"""Choosing the run to look at. The choice follows the user from page to page, and is kept in the URL."""

from collections import Counter
from collections.abc import Callable, Sequence

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.run import RunHeader

from .. import store
from ..present import wording
from ..store import Entry
from .display import forget, remember

FIRST_SHOWN = "recorded-googlenet-b32"


def choose(run_id: str) -> None:
    st.session_state["run"] = run_id
    remember("run", run_id)


def open_run(run_id: str) -> None:
    st.switch_page(st.session_state["home page"], query_params={"run": run_id})


def readable_entries() -> dict[str, Entry]:
    return {entry.id: entry for entry in (*store.saved_entries(), *store.recorded_entries()) if entry.header}


def label(entry: Entry) -> str:
    assert entry.header
    run, settings = entry.header, entry.header.settings
    words = [wording.name(run), f"batch {settings.batch}"]
    if entry.recorded and "pipelined" in settings.schedules and not run.title:
        words.append(wording.count(settings.fragments, "fragment"))
    if settings.over and not run.title:
        words.append(f"swept over {', '.join(settings.over)}")
    words.append(run.device.name if run.device.type == "cuda" else "CPU")
    words.append(f"recorded {run.created:%Y-%m-%d}" if entry.recorded else f"{run.created.astimezone():%Y-%m-%d %H:%M}")
    return " · ".join(words if run.status == "complete" else [*words, run.status])


def labels(entries: dict[str, Entry]) -> dict[str, str]:
    """Streamlit tells options apart by their labels, so no two may be equal."""
    seen: Counter[str] = Counter()
    unique = {}
    for run_id, entry in reversed(entries.items()):
        seen[text := label(entry)] += 1
        unique[run_id] = text if seen[text] == 1 else f"{text} ({seen[text]})"
    return unique


def pick(
    suits: Callable[[RunHeader], bool] = lambda header: True, usual: str = FIRST_SHOWN, resets: Sequence[str] = ()
) -> Entry:
    """`resets` names the page's controls that belong to one run, and must not carry over to another."""
    every = readable_entries()
    entries = {run_id: entry for run_id, entry in every.items() if entry.header and suits(entry.header)}
    if not entries:
        raise InputError("There is no run to show yet. Press Run in the sidebar.")
    wanted = st.query_params.get("run") or st.session_state.get("run") or FIRST_SHOWN
    if wanted not in every and wanted == st.query_params.get("run"):
        st.toast("The run in this link is not on this machine, so another is shown.")
        forget(resets)
    chosen = next(run_id for run_id in (wanted, usual, *entries) if run_id in entries)
    if chosen == wanted or wanted not in every:  # A run that only this page cannot show stays chosen for the others.
        choose(chosen)
    st.session_state["picker"] = chosen

    def changed() -> None:
        choose(st.session_state["picker"])
        forget(resets)

    st.selectbox(
        "Run to show",
        list(entries),
        format_func=labels(entries).__getitem__,
        key="picker",
        on_change=changed,
        label_visibility="collapsed",
    )
    return entries[chosen]
