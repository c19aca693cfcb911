"""Loads the Workload for any network name, including a sample's. This imports torch, so the server must not use it."""

from functools import partial

import torch

from lanework.engine.errors import InputError
from lanework.engine.experiment.listener import Progress
from lanework.engine.experiment.sweeps import Knobs
from lanework.engine.prediction.predicted_run import predict_run
from lanework.engine.runs.run import Run
from lanework.engine.spec.settings import NETWORK_FORMS, Settings
from lanework.engine.spec.sweeps import values_of
from lanework.engine.workloads.sources import load_network
from lanework.engine.workloads.workload import Workload
from lanework.sample_nets import SAMPLES, build_sample, is_sample, knobs_of, with_knob

from ..store import editor_text


def load_workload(settings: Settings) -> Workload:
    """Return the Workload that `settings.network` names, with initial weights drawn from `settings.seed`."""
    torch.manual_seed(settings.seed)
    name = settings.network
    if is_sample(name):
        sample = build_sample(name)
        return sample if isinstance(sample, Workload) else Workload(sample)
    if not any(character in name for character in ":./\\"):
        raise InputError(f"Unknown network {name!r}. Use a sample ({', '.join(SAMPLES)}), {NETWORK_FORMS}.")
    return load_network(settings)


def knobs_for(settings: Settings) -> Knobs:
    """Return, for each parameter of a sample (such as its depth), a function that builds the sample at a value."""

    def build(knob: str, value: int) -> Workload:
        return load_workload(settings.model_copy(update={"network": with_knob(settings.network, knob, value)}))

    for knob in set(settings.over).intersection(knobs_of(settings.network)):
        for value in values_of(settings, knob):
            with_knob(settings.network, knob, value)  # This refuses a value out of range before the run starts.
    return {knob: partial(build, knob) for knob in knobs_of(settings.network)}


def with_network_text(run: Run) -> Run:
    """Return `run` with its network's text, if that came from the workbench's editor."""
    return run.model_copy(update={"network_text": editor_text(run.settings.network)})


def predict_network(settings: Settings, on_progress: Progress = lambda done, doing: None) -> Run:
    """Return the predicted Run of the network that `settings.network` names."""
    return with_network_text(predict_run(load_workload, settings, knobs_for(settings), on_progress))
