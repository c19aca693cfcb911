"""The predicted timeline of Open a network, which follows the editor."""

import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import streamlit as st

from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import BRANCH_PARALLEL
from lanework.engine.spec.settings import Settings

from ..present.outline_view import sandbox_html
from ..server import network_texts
from ..server.drafts import Draft
from . import display, predicting
from .predicting import PredictionError

_POLL_S = 0.17
_TYPING_PAUSE_S = 0.1  # A prediction starts at the first poll after this, unless another key has been pressed.


@dataclass(frozen=True)
class _LastPrediction:
    editor_key: str
    html: str


def scratch_path(draft: Draft) -> Path:
    """Return where this tab's text goes while it is predicted. The folder is deleted with the session."""
    if "sandbox folder" not in st.session_state:
        st.session_state["sandbox folder"] = tempfile.TemporaryDirectory(prefix="lanework-sandbox-")
    return network_texts.path_for(draft.name, draft.text, Path(st.session_state["sandbox folder"].name))


def predict(draft: Draft, settings: Settings) -> Run | None:
    """Return the draft's prediction, and keep its timeline for `show`. `settings` names it by its `scratch_path`.

    If it is not ready, return None, and `show` reruns the page once it is. Waiting here would leave on the page
    whatever the last rerun drew, such as an error that has been fixed.
    """
    request = Settings.parse(**(settings.model_dump() | {"schedules": (BRANCH_PARALLEL,), "save_weights": None}))
    path = scratch_path(draft)
    _replace_scratch_file(path, draft.text)
    try:
        runs = predicting.finished([request])
    except PredictionError as error:
        message = str(error).replace(str(path.resolve()), draft.name).replace(str(path), draft.name)
        raise PredictionError(message, error.line) from error
    if runs is None:
        st.session_state["sandbox request"] = request
        return None
    st.session_state["sandbox prediction"] = _LastPrediction(draft.editor_key, sandbox_html(runs[0]))
    return runs[0]


def show(draft: Draft, problem: str = "") -> None:
    """Show the draft's last good prediction, which stays while the text is broken, as it is in the middle of an edit.

    `problem` is a line that says why there is no newer one.
    """
    request: Settings | None = st.session_state.pop("sandbox request", None)
    last = _last_prediction(draft)
    if problem and last:
        problem += " This one is of an earlier text:"
    with st.container(key="sandbox-status"):
        # The fragment always exists, because Streamlit logs a warning for a late poll of one that is gone.
        poll = st.fragment(_status, run_every=_POLL_S if request else None)
        poll(request, problem, not_before_s=time.monotonic() + _TYPING_PAUSE_S)
    if last:
        display.show(last.html, key="sandbox")


def _status(request: Settings | None, problem: str, not_before_s: float) -> None:
    st.caption("Predicting…" if request else display.plain(problem))
    if request and time.monotonic() > not_before_s and predicting.wait_for([request], _POLL_S / 2):
        st.rerun()


def _replace_scratch_file(path: Path, text: str) -> None:
    for earlier in path.parents[1].iterdir():
        if earlier != path.parent:
            shutil.rmtree(earlier, ignore_errors=True)
    network_texts.write(path, text)


def _last_prediction(draft: Draft) -> _LastPrediction | None:
    last: _LastPrediction | None = st.session_state.get("sandbox prediction")
    return last if last and last.editor_key == draft.editor_key else None
