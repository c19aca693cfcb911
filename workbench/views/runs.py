"""Runs: a table of the visitor's runs, from which to open, rename, delete, share, export or compare them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache, partial

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.runs.folders import SUFFIX
from lanework.engine.runs.input_files import unpack

from .. import privacy, store
from ..present import web, wording
from ..present.file_names import file_stem
from ..present.run_table import IN_PROGRESS, RunRow, damaged_row, run_row, run_table_html
from ..reports import RUN_FORMATS
from ..reports.archive import zip_archive
from ..reports.csv_table import csv_of_runs
from ..server import class_settings, hosting
from ..server.access import LECTURER
from ..server.job_board import board
from ..server.session import visitor
from ..store import Entry
from . import display, picker, run_comparison
from .display import showing_errors

_BUSY_POLL_S = 2.0
_IDLE_POLL_S = 10.0
_PENDING_DIALOG = "runs dialog"


def show() -> None:
    if run_comparison.is_requested():
        run_comparison.show()
        return
    picker.warn_if_missing(st.query_params.get("run"), picker.readable_entries())
    display.remember("run", None)
    display.introduce("Saved runs.", "Tick two to compare them, or any number to export them.")
    table = st.container()
    _upload()  # Handled first, so that the table above it includes the uploaded run.
    is_busy = any(ticket.active and board().may_see(ticket.id, visitor()) for ticket in board().tickets())
    is_busy = is_busy or any(map(_in_progress, picker.saved_entries()))
    with table:  # It polls, so that a run's status follows the run.
        st.fragment(_table, run_every=_BUSY_POLL_S if is_busy else _IDLE_POLL_S)()
    if open_dialog := st.session_state.pop(_PENDING_DIALOG, None):
        open_dialog()


def _table() -> None:
    saved = picker.saved_entries()
    entries = {entry.id: entry for entry in (*saved, *store.recorded_entries())}
    rows = {run_id: _row(entry) for run_id, entry in entries.items()}
    toolbar = st.container(horizontal=True, vertical_alignment="center")
    component = st.components.v2.component(
        "lanework_run_table",
        js=web.component_script("run_table_component.js"),
        css=web.stylesheet(),
        isolate_styles=False,
    )
    html = run_table_html(list(rows.values()))
    events = component(data=html, key="run-table", on_ticked_change=lambda: None, on_action_change=lambda: None)

    ticked = [entries[run_id] for run_id in events.ticked or () if run_id in rows and rows[run_id].is_readable]
    with toolbar:
        _compare_button(ticked)
        _export_menu(ticked)
        if ticked:
            st.caption(f"{wording.count(len(ticked), 'run')} ticked")
        elif not saved:
            where = "here or with `lanework run`" if visitor().manages_all else "here"
            st.caption(f"These are recorded examples. Every run that you start {where} is saved, and joins them.")
    if events.action:
        verb, run_id = events.action
        if run_id in entries:
            _carry_out(verb, entries[run_id])


def _row(entry: Entry) -> RunRow:
    row = _row_from_file(entry)
    if entry.recorded:
        return row
    row = replace(
        row,
        owner=picker.owner_name(entry.id),
        is_shared=board().is_shared(entry.id),
        uploaded=picker.is_uploaded(entry.id),
    )
    if _in_progress(entry):
        return replace(row, status=IN_PROGRESS, is_sound=True)
    return replace(row, may_change=_may_change(entry), may_share=visitor() == LECTURER)


@lru_cache(maxsize=4096)
def _row_from_file(entry: Entry) -> RunRow:
    try:
        return run_row(entry.id, entry.load_figures(), recorded=entry.recorded)
    except InputError as error:
        return damaged_row(entry.id, entry.path.name, privacy.visible(str(error), hide_folders=entry.hide_folders))


def _in_progress(entry: Entry) -> bool:
    """Return whether a run is still being measured. Its file says that it has ended before its worker has exited."""
    if not entry.header or entry.header.status != "incomplete":
        return False
    ticket = board().find(entry.id)
    return ticket.active if ticket else store.is_being_written(entry)


def _may_change(entry: Entry) -> bool:
    """Return whether the visitor may rename or delete a run. If it is in progress, its next save would undo either."""
    ticket = board().find(entry.id)
    is_active = ticket.active if ticket else store.is_being_written(entry)
    return board().may_change(entry.id, visitor()) and not entry.recorded and not is_active


def _check_may_change(entry: Entry) -> None:
    if not _may_change(entry):
        raise InputError("This run is someone else's, or still in progress.")


def _carry_out(verb: str, entry: Entry) -> None:
    if verb == "open":
        picker.open_run(entry.id)
    with showing_errors():
        if verb in ("rename", "delete"):  # A dialog that the table's fragment opened would close at the next poll.
            st.session_state[_PENDING_DIALOG] = partial(_rename if verb == "rename" else _delete, entry)
        elif visitor() == LECTURER:
            class_settings.set_shared(entry.id, shared=verb == "share")
        st.rerun()


def _compare_button(ticked: Sequence[Entry]) -> None:
    if len(ticked) != 2:
        st.button("Tick two to compare", disabled=True)
    elif st.button("Compare the two", type="primary"):
        run_comparison.request(*ticked)


def _export_menu(ticked: Sequence[Entry]) -> None:
    """Offer the ticked runs as one table, and as a file each. Several files come in a ZIP archive."""
    with st.popover("Export", disabled=not ticked, key="export-runs"):
        if not ticked:
            return
        stem = _stem(ticked[0]) if len(ticked) == 1 else f"lanework-{len(ticked)}-runs-{date.today()}"

        def table() -> bytes:
            return csv_of_runs(entry.load_figures() for entry in ticked)

        display.download_button("CSV table", table, f"{stem}.csv", "text/csv", width="stretch")
        for extension in (".html", ".md"):
            report = RUN_FORMATS[extension]
            _files_button(report.title, ticked, partial(_report, extension), stem, extension, report.mime)
        _files_button("Run file", ticked, Entry.content, stem, SUFFIX, "application/gzip")


def _files_button(
    label: str, entries: Sequence[Entry], write: Callable[[Entry], bytes], stem: str, extension: str, mime: str
) -> None:
    def archive() -> bytes:
        return zip_archive(((_stem(entry), write(entry)) for entry in entries), extension)

    if len(entries) == 1:
        display.download_button(label, partial(write, entries[0]), stem + extension, mime, width="stretch")
    else:
        name = f"{stem}{extension.replace('.', '-')}.zip"
        display.download_button(f"{label} of each", archive, name, "application/zip", width="stretch")


def _report(extension: str, entry: Entry) -> bytes:
    return RUN_FORMATS[extension].write(entry.load())


def _stem(entry: Entry) -> str:
    assert entry.header
    return file_stem(entry.header)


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
    st.text(f"{picker.label(entry) if entry.header else entry.path.name}\nThis cannot be undone.")
    if st.button("Delete for good", type="primary"):
        with showing_errors():
            _check_may_change(entry)
            store.delete(entry)
            board().register_deletion(entry.id, visitor())
            st.rerun()


def _upload() -> None:
    hint = "A .json or .json.gz file from `lanework run --out`, or from Other formats on the Compare page."
    file = st.file_uploader("Upload a Run file", help=hint, max_upload_size=hosting.upload_limit_mb())
    if file and st.session_state.get("uploaded") != file.file_id:
        with showing_errors():
            entry = store.add(unpack(file.getvalue(), file.name, hosting.unpacked_limit()), file.name)
            board().register_upload(entry.path, entry.load().settings, visitor())
            st.session_state["uploaded"] = file.file_id
