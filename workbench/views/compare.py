"""Compare, the home page: one run's schedules side by side."""

from functools import lru_cache, partial
from typing import Literal

import streamlit as st

from lanework.engine.runs import folders
from lanework.engine.runs.run import Run

from .. import store
from ..present.actions import RUN_AGAIN, Action, FillForm, OpenPage, OpenRecordedRun
from ..present.file_names import file_stem
from ..present.run_view import RunPage, run_page
from ..present.summary import WHAT_LANEWORK_DOES
from ..reports import RUN_FORMATS
from ..store import Entry
from . import display, live, network_text, new_run, picker, profile_script


def show() -> None:
    st.markdown(WHAT_LANEWORK_DOES)
    run_again = False
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        chosen = picker.pick_or_watch()
        if isinstance(chosen, Entry):
            # The sidebar cannot start a user's own loop, and the view may have this button already.
            if not chosen.load().wrapped and RUN_AGAIN not in _page(chosen).actions.values():
                run_again = st.button(RUN_AGAIN.label, key="run-again")
            network_text.show_button(chosen.load())
            _download_buttons(chosen)
    if not isinstance(chosen, Entry):
        live.show(chosen)
        return
    page = _page(chosen)
    pressed = display.show(page.html)
    action = RUN_AGAIN if run_again else page.actions.get(pressed or "")
    if action:
        _carry_out(action, chosen.load())


def _carry_out(action: Action, run: Run) -> None:
    pages = st.session_state["pages"]
    match action:
        case FillForm(changes=changes):
            changed = ", with that change" if changes else ""
            new_run.fill(run.settings.model_copy(update=changes), changed)
            if run.settings.over:
                st.switch_page(pages["Sweeps"])
            st.rerun()
        case OpenPage(title=title):
            if run.script:
                profile_script.fill(run)
            st.switch_page(pages[title])
        case OpenRecordedRun():
            picker.open_run(_recorded_gpu_run(run.network))


def _recorded_gpu_run(network: str) -> str:
    """Return the id of a shipped GPU run of the network, or else of the default one."""
    for entry in store.recorded_entries():
        header = entry.header
        if header and header.network == network and header.device.type == "cuda":
            return entry.id
    return picker.DEFAULT_RUN


def _download_buttons(entry: Entry) -> None:
    run = entry.load()
    stem = file_stem(run)
    has_timeline = any(result.timeline for result in run.results)

    def report_button(suffix: str, label: str, width: Literal["content", "stretch"]) -> None:
        display.download_button(
            label,
            partial(RUN_FORMATS[suffix].write, run),
            file_name=stem + suffix,
            mime=RUN_FORMATS[suffix].mime,
            disabled=suffix == ".trace.json" and not has_timeline,
            width=width,
        )

    report_button(".html", "Download report", width="content")
    with st.popover("Other formats"):
        for suffix, report_format in RUN_FORMATS.items():
            if suffix != ".html":
                report_button(suffix, report_format.title, width="stretch")
        display.download_button(
            "Run file", entry.content, stem + folders.SUFFIX, "application/octet-stream", width="stretch"
        )


@lru_cache(maxsize=8)
def _page(entry: Entry) -> RunPage:
    return run_page(entry.load(), entry.recorded, entry.id)
