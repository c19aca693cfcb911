"""Get predictions for a page that follows its controls. Nothing is saved, and nothing waits for the device.

The caller must have checked that the visitor may name the networks. A tab's job outlives a rerun that asks for the same
prediction, and is cancelled by one that does not.
"""

from collections.abc import Sequence

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.spec.predictable import predictable_part
from lanework.engine.spec.settings import Settings

from ..server import prediction_cache
from ..server.prediction_cache import PredictionKey
from ..server.predictions import PredictionJob, predictor
from ..server.session import visitor

_POLL_S = 0.1


class PredictionError(InputError):
    """A prediction failed. `line` is the line of the network's Python file that led to that, if one did."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def predictions_of(requests: Sequence[Settings], status: DeltaGenerator) -> list[Run]:
    """Wait for a prediction for each of `requests`, or raise PredictionError. `status` shows a message meanwhile."""
    while (runs := finished(requests)) is None:
        status.caption("Predicting…")  # Each update lets Streamlit interrupt the script if the visitor has moved on.
        wait_for(requests, _POLL_S)
    status.empty()
    return runs


def finished(requests: Sequence[Settings]) -> list[Run] | None:
    """Return a prediction for each of `requests`, or None if one is not ready. Raise PredictionError if one failed."""
    keys = [PredictionKey.of(settings) for settings in requests]
    jobs = _jobs()
    for stale in jobs.keys() - set(keys):
        jobs.pop(stale).cancel()
    runs = []
    for key in keys:
        run = prediction_cache.find(key)
        if run is None:
            if key not in jobs or jobs[key].running:
                return None
            run = run_of(jobs[key])
            prediction_cache.add(key, run)
        runs.append(run)
    return runs


def wait_for(requests: Sequence[Settings], timeout_s: float) -> bool:
    """Start the predictions that are missing, and wait a little for them. Return whether all have ended."""
    jobs, needed = _jobs(), []
    for settings in requests:
        key = PredictionKey.of(settings)
        if prediction_cache.find(key) is None:
            if key not in jobs:
                jobs[key] = submit(settings)
            needed.append(jobs[key])
    return all(job.wait(timeout_s).state != "running" for job in needed)


def submit(settings: Settings) -> PredictionJob:
    """Start predicting as much of `settings` as can be predicted, within the visitor's limits."""
    return predictor().submit(predictable_part(settings), limited=not visitor().is_owner)


def run_of(job: PredictionJob) -> Run:
    """Return the Run of a job that has ended, or raise PredictionError."""
    if job.run is None:
        raise PredictionError(job.status.message, job.status.line)
    return job.run


def _jobs() -> dict[PredictionKey, PredictionJob]:
    return st.session_state.setdefault("prediction jobs", {})
