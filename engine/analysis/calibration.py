"""Fitting the simulator to some recorded runs, and testing it on the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

from ..runs.run import Run
from .simulator import FITTED, SharingModel, can_simulate, simulate, step_of
from .speedup import challengers

# Whole networks are set apart, so that no test is of a network that the fit has seen.
FITTED_NETWORKS = ("torchvision:inception_v3", "torchvision:resnet50", "cifar-quick", "mini-inception")
_INTERFERENCES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_WAITS_US = (0.0, 2.0, 4.0, 6.0, 8.0, 10.0)


@dataclass(frozen=True)
class Comparison:
    network: str
    batch: int
    schedule: str
    fragments: int
    measured_ms: float
    predicted_ms: float

    @property
    def error(self) -> float:
        return self.predicted_ms / self.measured_ms - 1

    @property
    def fitted(self) -> bool:
        return self.network in FITTED_NETWORKS


def compare(runs: Iterable[Run], model: SharingModel = FITTED) -> list[Comparison]:
    return [
        Comparison(
            network=run.network,
            batch=run.settings.batch,
            schedule=result.schedule,
            fragments=result.fragments,
            measured_ms=result.step_ms,
            predicted_ms=simulate(step_of(run, result), model).step_ms,
        )
        for run in runs
        for result in challengers(run)
        if can_simulate(run, result)
    ]


def unseen_median_error(comparisons: Sequence[Comparison]) -> float:
    return median(abs(comparison.error) for comparison in comparisons if not comparison.fitted)


def fit(runs: Iterable[Run]) -> SharingModel:
    """The least squared relative error, over a grid."""
    seen = [run for run in runs if run.network in FITTED_NETWORKS]
    models = [SharingModel(*values) for values in product(_INTERFERENCES, _WAITS_US)]
    return min(models, key=lambda model: sum(comparison.error**2 for comparison in compare(seen, model)))
