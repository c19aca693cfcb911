"""Fitting the simulator to some recorded runs, and testing it on the others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

from ..runs.run import Run
from .simulator import SharingModel, SimulatedStep, offered, simulate, step_of, with_lanes

# Whole networks are set apart, so that no test is of a network that the fit has seen.
FITTED_NETWORKS = (
    *("torchvision:inception_v3", "torchvision:resnet18", "torchvision:resnet50"),
    *("branchy:depth=4,branches=4", "cifar-quick", "graph-conv", "mini-inception"),
)
_INTERFERENCES = (0.6, 0.8, 1.0)
_WAITS_US = (1.0, 2.0, 3.0, 4.0, 5.0)
_KERNELS_US = (0.0, 0.2, 0.4, 0.6, 0.8)


@dataclass(frozen=True)
class Case:
    """A measured step time that the simulator should match."""

    network: str
    batch: int
    schedule: str
    fragments: int
    lanes: int
    replanned: bool  # A sweep measured this lane count, and the prediction starts from a plan for another.
    measured_ms: float

    @property
    def fitted(self) -> bool:
        return self.network in FITTED_NETWORKS and not self.replanned


@dataclass(frozen=True)
class Comparison:
    case: Case
    predicted_ms: float

    @property
    def error(self) -> float:
        return self.predicted_ms / self.case.measured_ms - 1


@dataclass(frozen=True)
class Errors:
    count: int
    median: float
    worst: Comparison


def cases_of(run: Run) -> Iterator[tuple[Case, SimulatedStep]]:
    """Every schedule that What if offers, and every other lane count that a sweep of it measured."""
    for result in offered(run):
        step = step_of(run, result)
        facts = (run.network, run.settings.batch, result.schedule, result.fragments)
        yield Case(*facts, result.lanes, False, result.step_ms), step
        sweeps = [sweep for sweep in run.sweeps if sweep.over == "lanes" and sweep.schedule == result.schedule]
        for point in (point for sweep in sweeps for point in sweep.points if point.value != result.lanes):
            yield Case(*facts, point.value, True, point.step_ms), with_lanes(step, point.value)


def compare(runs: Iterable[Run]) -> list[Comparison]:
    return [Comparison(case, simulate(step).step_ms) for run in runs for case, step in cases_of(run)]


def errors_of(comparisons: Sequence[Comparison]) -> Errors:
    sizes = [abs(comparison.error) for comparison in comparisons]
    return Errors(len(sizes), median(sizes), comparisons[sizes.index(max(sizes))])


def fit(runs: Iterable[Run]) -> SharingModel:
    """The least fourth power of the relative error, over a grid. It is the worst error that would mislead."""
    seen = [pair for run in runs if run.network in FITTED_NETWORKS for pair in cases_of(run) if pair[0].fitted]

    def misfit(model: SharingModel) -> float:
        return sum(Comparison(case, simulate(step, model).step_ms).error ** 4 for case, step in seen)

    return min((SharingModel(*values) for values in product(_INTERFERENCES, _WAITS_US, _KERNELS_US)), key=misfit)
