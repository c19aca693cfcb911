"""Runs: open, rename, delete or upload a saved run, and compare two runs."""

from functools import lru_cache

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.input_files import unpack

from .. import store
from ..present import wording
from ..present.two_runs import two_runs_html
from ..server import hosting
from ..server.job_board import board
from ..server.session import visitor
from ..store import Entry
from . import display, picker
from .display import plain, showing_errors

_RUNS_SHOWN_AT_FIRST = 12
_DEFAULT_PAIR = ("recorded-googlenet-b32", "recorded-googlenet-b128")


def show() -> None:
    history = st.container()
    _upload()  # Handled first, so that the list above it includes the uploaded run.
    with history:
        _history()
    st.markdown("#### Compare two runs", anchors=False)
    _compare()


def _history() -> None:
    st.markdown("#### Saved runs", anchors=False)
    entries = picker.saved_entries()
    if not entries and visitor().is_guest:
        st.caption("None yet. Every run that you start here is saved, and appears in this list.")
    elif not entries:
        st.caption(
            "None yet. Every run that you start, here or with `lanework run`, is saved and appears in this list."
        )
    shown = st.session_state.get("runs shown", _RUNS_SHOWN_AT_FIRST)
    for entry in entries[:shown]:
        _row(entry)
    if len(entries) > shown:
        st.button(f"Show more of {len(entries)}", on_click=st.session_state.update, args=({"runs shown": 2 * shown},))


def _row(entry: Entry) -> None:
    with st.container(horizontal=True, vertical_alignment="center", border=True, key=f"row-{folders.slug(entry.id)}"):
        st.markdown(plain(_describe(entry)), width="stretch")
        if entry.header and st.button("Open", key=f"open {entry.id}"):
            picker.open_run(entry.id)
        if _may_change(entry):
            if entry.header and st.button("Rename", key=f"rename {entry.id}"):
                _rename(entry)
            if st.button("Delete", key=f"delete {entry.id}"):
                _delete(entry)


def _in_progress(entry: Entry) -> bool:
    ticket = board().find(entry.id)
    return ticket.active if ticket else store.is_being_written(entry)


def _describe(entry: Entry) -> str:
    if not entry.header:
        return f"Cannot be opened: {entry.damage}"
    return picker.label(entry, "in progress" if _in_progress(entry) else None)


def _may_change(entry: Entry) -> bool:
    """Return whether the visitor may rename or delete a run. If it is in progress, its next save would undo either."""
    return board().may_change(entry.id, visitor()) and not _in_progress(entry)


def _check_may_change(entry: Entry) -> None:
    if not _may_change(entry):
        raise InputError("This run is someone else's, or still in progress.")


@st.dialog("Rename this run")
def _rename(entry: Entry) -> None:
    assert entry.header
    with st.form("rename", border=False):
        hint = "Leave it empty to use the network's name."
        network = wording.network_name(entry.header.network)
        title = st.text_input("Name", entry.header.title or "", max_chars=120, placeholder=network, help=hint)
        if st.form_submit_button("Save", type="primary"):
            with showing_errors():
                _check_may_change(entry)
                store.rename(entry, title)
                st.rerun()


@st.dialog("Delete this run?")
def _delete(entry: Entry) -> None:
    st.markdown(plain(f"{picker.label(entry) if entry.header else entry.path.name}\nThis cannot be undone."))
    if st.button("Delete for good", type="primary"):
        with showing_errors():
            _check_may_change(entry)
            store.delete(entry)
            st.rerun()


def _upload() -> None:
    hint = "A .json or .json.gz file from `lanework run --out`, or from Other formats on the Compare page."
    file = st.file_uploader("Upload a Run file", help=hint, max_upload_size=hosting.upload_limit_mb())
    if file and st.session_state.get("uploaded") != file.file_id:
        with showing_errors():
            entry = store.add(unpack(file.getvalue(), file.name, hosting.unpacked_limit()), file.name)
            board().register_upload(entry.path, entry.load().settings, visitor())
            st.session_state["uploaded"] = file.file_id


def _compare() -> None:
    """Draw two run pickers and the comparison. They start at the two latest saved runs, with the newer as B."""
    entries = picker.readable_entries()
    ids = list(entries)
    labels = picker.labels(entries)
    saved = [run_id for run_id in ids if not entries[run_id].recorded]
    defaults = [*reversed(saved[:2]), *_DEFAULT_PAIR][:2]
    picker.warn_if_missing(st.query_params.get("run"), entries)
    display.remember("run", None)
    chosen = []
    for column, name, default in zip(st.columns(2), "AB", defaults, strict=True):
        with column:
            picker.warn_if_missing(st.query_params.get(name.lower()), entries)
            run_id = display.url_control(
                st.selectbox, f"Run {name}", name.lower(), ids, default, format_func=labels.get
            )
            display.remember(name.lower(), run_id)  # The defaults change as runs are added, but a link must not.
            chosen.append(entries[run_id])
    display.show(_html(*chosen))


@lru_cache(maxsize=4)
def _html(first: Entry, second: Entry) -> str:
    return two_runs_html(first.load(), second.load(), f"{first.id}+{second.id}")
