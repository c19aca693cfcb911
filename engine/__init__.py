"""Lanework's engine. The names in `__all__` are public; the submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, LaneworkError, RunError
from .runs.run import Run
from .runs.run_file import load_run, save_run
from .spec.settings import Settings

if TYPE_CHECKING:
    from .experiment.experiment import run_experiment
    from .loops.accelerated import AcceleratedStep, accelerate
    from .loops.modules.api import accelerate_module, replays_of
    from .workloads.sources import load_network
    from .workloads.workload import Workload

__all__ = [
    "AcceleratedStep",
    "InputError",
    "LaneworkError",
    "Run",
    "RunError",
    "Settings",
    "Workload",
    "accelerate",
    "accelerate_module",
    "load_network",
    "load_run",
    "replays_of",
    "run_experiment",
    "save_run",
]

# These import torch, which a process that only reads Runs must not pay for.
_ON_DEMAND = {
    "Workload": ".workloads.workload",
    "load_network": ".workloads.sources",
    "run_experiment": ".experiment.experiment",
    "accelerate": ".loops.accelerated",
    "AcceleratedStep": ".loops.accelerated",
    "accelerate_module": ".loops.modules.api",
    "replays_of": ".loops.modules.api",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_DEMAND[name], __name__), name)
