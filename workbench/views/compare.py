"""Compare, the home page: one run's schedules side by side."""

from functools import lru_cache, partial
from typing import Literal

import streamlit as st

from lanework.engine.runs import folders
from lanework.engine.runs.run import Run

from ..present.actions import (
    PREDICT_RUN,
    RUN_AGAIN,
    Action,
    FillForm,
    MeasurePrediction,
    OpenPage,
    OpenRecordedRun,
    PredictRun,
)
from ..present.file_names import file_stem
from ..present.run_view import RunPage, run_page
from ..present.summary import WHAT_LANEWORK_DOES
from ..reports import RUN_FORMATS
from ..server.gpus import gpu_names
from ..server.job_board import board
from ..server.session import visitor
from ..store import CACHED_RUNS, Entry
from . import (
    display,
    live,
    network_text,
    new_run,
    picker,
    predict_button,
    profile_script,
    progress,
    rebuilding,
    run_comparison,
)


def show() -> None:
    st.markdown(WHAT_LANEWORK_DOES)
    toolbar = st.container(horizontal=True, vertical_alignment="center", gap="xsmall")
    with toolbar:
        chosen = picker.pick_or_watch()
    if not isinstance(chosen, Entry):
        live.show(chosen)
        return
    messages = st.container()
    with toolbar:
        prediction = _prediction_to_show_beside(chosen)
    if prediction:
        with toolbar:
            run_comparison.download_buttons(prediction, chosen)
        display.show(run_comparison.html_of(prediction, chosen))
        return

    page = _page(chosen, bool(gpu_names()))
    action = None
    with toolbar:
        for offered, key in _toolbar_actions(chosen.load()):
            if offered not in page.actions.values() and st.button(offered.label, key=key):
                action = offered
        network_text.show_button(chosen.load())
        _download_buttons(chosen)
    pressed = display.show(page.html)
    if action := action or page.actions.get(pressed or ""):
        with messages, display.showing_errors():
            _carry_out(action, chosen)


def _prediction_to_show_beside(entry: Entry) -> Entry | None:
    """If the run was started from a prediction, draw a switch, and return the prediction while that is on."""
    ticket = board().find(entry.id)
    prediction = picker.readable_entries().get(ticket.prediction_id) if ticket and ticket.prediction_id else None
    if prediction is None or entry.load().status != "complete":
        return None
    is_on = display.url_control(st.toggle, "Beside its prediction", "beside", (True, False), True)
    return prediction if is_on else None


def _toolbar_actions(run: Run) -> list[tuple[Action, str]]:
    """Return the actions that a run always offers, each with its button's key."""
    if run.wrapped:  # Lanework cannot rebuild a user's own loop.
        return []
    if run.predicted:
        return [(FillForm("Change these settings"), "run-again")]
    if run.device.type == "cpu" and run.baseline:
        return [(PREDICT_RUN, "predict-run"), (RUN_AGAIN, "run-again")]
    return [(RUN_AGAIN, "run-again")]


def _carry_out(action: Action, entry: Entry) -> None:
    pages, run = st.session_state["pages"], entry.load()
    match action:
        case FillForm(changes=changes) if run.network_text is not None and not visitor().is_owner:
            # Only the owner can name the text's file in the sidebar.
            settings = run.settings.model_copy(
                update={**changes, "network": new_run.chosen_network(), "input_shape": None}
            )
            new_run.fill(settings, message="The editor now has this run's text, and the sidebar its settings.")
            network_text.open_in_editor(run)
        case FillForm(changes=changes):
            changed = ", with that change" if changes else ""
            new_run.fill(run.settings.model_copy(update=changes), changed, predicted=run.predicted is not None)
            if run.settings.over:
                st.switch_page(pages["Sweeps"])
            st.rerun()
        case OpenPage(title=title):
            if run.script:
                profile_script.fill(run)
            st.switch_page(pages[title])
        case OpenRecordedRun():
            picker.open_run(picker.DEFAULT_RUN)
        case PredictRun():
            predict_button.start(rebuilding.settings_of(entry))
        case MeasurePrediction():
            progress.start(rebuilding.settings_of(entry), prediction_id=entry.id)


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


@lru_cache(maxsize=CACHED_RUNS)
def _page(entry: Entry, has_gpu: bool) -> RunPage:
    return run_page(entry.load(), entry.recorded, entry.id, has_gpu=has_gpu)
