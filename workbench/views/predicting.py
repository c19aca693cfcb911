"""Get predictions for a page. They run beside the queue of runs, so they never wait for the device.

`preview` is for a page that follows its controls, and saves nothing. `start` is for a Predict button: the frame calls
`finish` once the page is drawn, which saves the Run and opens it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import save_run
from lanework.engine.spec.predictable import predictable_part, why_unpredictable
from lanework.engine.spec.schedules import EAGER
from lanework.engine.spec.settings import Settings

from .. import store
from ..present import wording
from ..server import prediction_cache
from ..server.job_board import board
from ..server.prediction_cache import PredictionKey
from ..server.predictions import PredictionJob, predictor
from ..server.session import visitor
from . import picker
from .display import plain, showing_errors

_POLL_S = 0.05
_PENDING = "pending prediction"


class PredictionError(InputError):
    """A prediction failed. `line` is the line of the network's Python file that led to that, if one did."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class _PendingPrediction:
    settings: Settings  # As the visitor gave them, with anything that cannot be predicted.
    job: PredictionJob
    page_path: str  # Where the button was pressed.


def preview(requests: Sequence[Settings], status: DeltaGenerator) -> list[Run]:
    """Return a prediction for each of `requests`, or raise PredictionError. `status` shows a message meanwhile.

    The caller must have checked that the visitor may name these networks. A job outlives a rerun that asks for the
    same prediction, and is cancelled by one that does not.
    """
    by_key = {PredictionKey.of(settings): settings for settings in requests}
    jobs: dict[PredictionKey, PredictionJob] = st.session_state.setdefault("preview jobs", {})
    for stale in jobs.keys() - by_key.keys():
        jobs.pop(stale).cancel()
    runs = {key: prediction_cache.find(key) for key in by_key}
    for key, settings in by_key.items():
        if runs[key] is None and key not in jobs:
            jobs[key] = _submit(settings)

    results = []
    for key, run in runs.items():
        if run is None:
            run = _wait(jobs[key], status, "Predicting…")
            if run.error:
                raise PredictionError(run.error)
            prediction_cache.add(key, run)
        results.append(run)
    return results


def start(settings: Settings) -> None:
    """Start a prediction that will be saved. The caller must have checked that the visitor may use `settings`."""
    pending: _PendingPrediction | None = st.session_state.get(_PENDING)
    if pending and pending.settings == settings:  # The second click of a double click.
        return
    _cancel_pending()
    st.session_state[_PENDING] = _PendingPrediction(settings, _submit(settings), st.session_state["page path"])


def finish(place: DeltaGenerator) -> None:
    """Wait for the prediction that `start` began, if there is one, with a notice in `place`. Save it, and open it."""
    pending: _PendingPrediction | None = st.session_state.get(_PENDING)
    if pending is None:
        return
    name = plain(wording.network_name(pending.settings.network))
    with place.container(horizontal=True, vertical_alignment="center", border=True, key="job-prediction"):
        status = st.container(width="stretch").empty()
        st.button("Cancel", key="cancel prediction", on_click=_cancel_pending)
    _wait_until_ended(pending.job, status, f"Predicting **{name}** for an H200…")
    del st.session_state[_PENDING]
    with place.container(), showing_errors():
        run_id = _save(_run_of(pending.job), pending.settings)
        if pending.page_path != st.session_state["page path"]:
            st.toast(f"The prediction of **{name}** is ready, under Runs.")
        elif pending.settings.over:
            st.switch_page(st.session_state["pages"]["Sweeps"], query_params={"run": run_id})
        else:
            picker.open_run(run_id)


def _submit(settings: Settings) -> PredictionJob:
    return predictor().submit(predictable_part(settings), limited=not visitor().is_owner)


def _cancel_pending() -> None:
    if pending := st.session_state.pop(_PENDING, None):
        pending.job.cancel()


def _wait(job: PredictionJob, status: DeltaGenerator, message: str) -> Run:
    _wait_until_ended(job, status, message)
    status.empty()
    return _run_of(job)


def _wait_until_ended(job: PredictionJob, status: DeltaGenerator, message: str) -> None:
    while job.wait(_POLL_S).state == "running":
        status.caption(message)  # Each update lets Streamlit interrupt the script if the visitor has moved on.


def _run_of(job: PredictionJob) -> Run:
    if job.run is None or not job.run.results:
        status = job.wait(0)
        raise PredictionError(status.message, status.line)
    return job.run


def _save(run: Run, requested: Settings) -> str:
    """Save a prediction as the visitor's, with a note on each thing that it had to leave out. Return its id."""
    notes = [
        f"{schedule} cannot be predicted, because {reason}."
        for schedule in requested.schedules
        if schedule != EAGER and (reason := why_unpredictable(schedule))
    ]
    if requested.fuse:
        notes.append("Fused kernels cannot be predicted, so these figures are for PyTorch's own.")
    path = folders.new_run_path(run.network)
    save_run(run.model_copy(update={"notes": (*run.notes, *notes)}), path)
    board().register_prediction(path, run.settings, visitor())
    return store.id_of(path)
