"""From any NET, a sample's name included, to its Workload. Only worker processes import this."""

from functools import partial

import torch

from lanework.engine.errors import InputError
from lanework.engine.experiment.sweeps import Knobs
from lanework.engine.spec.settings import NETWORK_FORMS, Settings
from lanework.engine.spec.sweeps import values_of
from lanework.engine.workloads.sources import load_network
from lanework.engine.workloads.workload import Workload
from lanework.sample_nets import SAMPLES, build_sample, is_sample, knobs_of, with_knob


def load_workload(settings: Settings) -> Workload:
    torch.manual_seed(settings.seed)  # The first weights are drawn here.
    name = settings.network
    if is_sample(name):
        built = build_sample(name)
        return built if isinstance(built, Workload) else Workload(built)
    if not any(mark in name for mark in ":./\\"):
        raise InputError(f"Unknown network {name!r}. Use a sample ({', '.join(SAMPLES)}), {NETWORK_FORMS}.")
    return load_network(settings)


def knobs_for(settings: Settings) -> Knobs:
    def build(knob: str, value: int) -> Workload:
        return load_workload(settings.model_copy(update={"network": with_knob(settings.network, knob, value)}))

    for knob in set(settings.over).intersection(knobs_of(settings.network)):
        for value in values_of(settings, knob):
            with_knob(settings.network, knob, value)  # A value out of range is refused now, and not half-way.
    return {knob: partial(build, knob) for knob in knobs_of(settings.network)}
