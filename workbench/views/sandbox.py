"""The predicted timeline of Open a network, which follows the editor."""

import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import BRANCH_PARALLEL
from lanework.engine.spec.settings import Settings

from ..present.outline_view import sandbox_html
from ..server import network_texts
from ..server.drafts import Draft
from . import display, predicting
from .predicting import PredictionError

_TYPING_PAUSE_S = 0.2


@dataclass(frozen=True)
class _LastPrediction:
    editor_key: str
    text: str
    html: str


def scratch_path(draft: Draft) -> Path:
    """Return where this tab's text goes while it is predicted. The folder is deleted with the session."""
    if "sandbox folder" not in st.session_state:
        st.session_state["sandbox folder"] = tempfile.TemporaryDirectory(prefix="lanework-sandbox-")
    return network_texts.path_for(draft.name, draft.text, Path(st.session_state["sandbox folder"].name))


def predict(draft: Draft, settings: Settings, status: DeltaGenerator) -> Run:
    """Predict the draft, which `settings` names by its `scratch_path`, and keep its timeline for `show`."""
    last = _last_prediction(draft)
    if last and last.text != draft.text:
        time.sleep(_TYPING_PAUSE_S)
        status.empty()  # If another key has been pressed, Streamlit interrupts the script here.
    path = scratch_path(draft)
    for earlier in path.parents[1].iterdir():
        if earlier != path.parent:
            shutil.rmtree(earlier, ignore_errors=True)
    network_texts.write(path, draft.text)
    request = Settings.parse(**(settings.model_dump() | {"schedules": (BRANCH_PARALLEL,), "save_weights": None}))
    try:
        (run,) = predicting.preview([request], status)
    except PredictionError as error:
        message = str(error).replace(str(path.resolve()), draft.name).replace(str(path), draft.name)
        raise PredictionError(message, error.line) from error
    st.session_state["sandbox prediction"] = _LastPrediction(draft.editor_key, draft.text, sandbox_html(run))
    return run


def show(draft: Draft, status: DeltaGenerator, *, is_current: bool) -> None:
    """Show the draft's last good prediction. It stays while the text is broken, as it is in the middle of an edit."""
    if last := _last_prediction(draft):
        if not is_current:
            status.caption("The last prediction, of an earlier text:")
        display.show(last.html, key="sandbox")


def _last_prediction(draft: Draft) -> _LastPrediction | None:
    last: _LastPrediction | None = st.session_state.get("sandbox prediction")
    return last if last and last.editor_key == draft.editor_key else None
