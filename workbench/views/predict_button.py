"""What a Predict button does: it predicts beside the queue of runs, saves the Run, and opens it."""

from dataclasses import dataclass

import streamlit as st

from lanework.engine.errors import LaneworkError
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import save_run
from lanework.engine.spec.predictable import why_unpredictable
from lanework.engine.spec.schedules import EAGER
from lanework.engine.spec.settings import Settings

from .. import store
from ..present import wording
from ..server.job_board import board
from ..server.predictions import PredictionJob
from ..server.session import visitor
from . import predicting, progress
from .display import plain

_POLL_S = 0.3
_STATE_KEY = "requested prediction"


@dataclass
class _RequestedPrediction:
    settings: Settings  # As the visitor gave them, with anything that cannot be predicted.
    job: PredictionJob
    page_path: str  # Where the button was pressed.
    error: str | None = None

    @property
    def name(self) -> str:
        return plain(wording.network_name(self.settings.network))


def start(settings: Settings) -> None:
    """Start a prediction. The caller must have checked that the visitor may use `settings`."""
    earlier: _RequestedPrediction | None = st.session_state.get(_STATE_KEY)
    is_double_click = earlier and earlier.settings == settings and not earlier.error
    if not is_double_click:
        _dismiss()
        job = predicting.submit(settings)
        st.session_state[_STATE_KEY] = _RequestedPrediction(settings, job, st.session_state["page path"])
    st.rerun()


def show_status() -> None:
    """Draw the notice of the tab's prediction, while it is in progress or after it has failed."""
    requested: _RequestedPrediction | None = st.session_state.get(_STATE_KEY)
    is_pending = requested is not None and requested.error is None
    # The fragment always exists, because Streamlit logs a warning for a late poll of one that is gone.
    st.fragment(_notice, run_every=_POLL_S if is_pending else None)()


def _notice() -> None:
    requested: _RequestedPrediction | None = st.session_state.get(_STATE_KEY)
    if requested is None:
        return
    if requested.error:
        with st.container(horizontal=True, vertical_alignment="center", key="outcome-prediction"):
            cause = progress.as_markdown(requested.error)
            st.error(f"**{requested.name} cannot be predicted.**  \n{cause}", icon=":material/error:")
            st.button("Dismiss", key="dismiss prediction", on_click=_dismiss)
        return
    if requested.job.running:
        with st.container(horizontal=True, vertical_alignment="center", border=True, key="job-prediction"):
            st.markdown(f"Predicting **{requested.name}** for an H200…", width="stretch")
            if st.button("Cancel", key="cancel prediction"):
                _dismiss()
                st.rerun()  # This ends the polling.
        return
    try:
        run_id = _save(predicting.run_of(requested.job), requested.settings)
    except LaneworkError as error:
        requested.error = str(error)
        st.rerun()
    _dismiss()
    if requested.page_path != st.session_state["page path"]:
        st.rerun()  # The visitor has moved on, and the status strip offers the result.
    page = st.session_state["pages"]["Sweeps" if requested.settings.over else "Compare"]
    st.switch_page(page, query_params={"run": run_id})


def _dismiss() -> None:
    if requested := st.session_state.pop(_STATE_KEY, None):
        requested.job.cancel()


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
