"""Fit the simulator to some recorded runs, and test it on the others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from ..runs.run import Run
from .simulator import SharingModel, SimulatedStep, simulatable_results, simulate, step_of, with_lanes

# The split is by network, so that the simulator is tested only on networks that the fit has not seen.
FITTED_NETWORKS = (
    "torchvision:inception_v3",
    "torchvision:resnet18",
    "torchvision:resnet50",
    "branchy:depth=4,branches=4",
    "cifar-quick",
    "graph-conv",
    "mini-inception",
)
# The grid that is searched, with one axis for each field of SharingModel.
_INTERFERENCES = (0.6, 0.8, 1.0)
_WAITS_US = (1.0, 2.0, 3.0, 4.0, 5.0)
_KERNELS_US = (0.0, 0.2, 0.4, 0.6, 0.8)


@dataclass(frozen=True)
class CalibrationCase:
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
        """Whether the fit uses this case."""
        return self.network in FITTED_NETWORKS and not self.replanned


@dataclass(frozen=True)
class SimulatedCase:
    """The simulator's prediction for a measured case."""

    case: CalibrationCase
    predicted_ms: float

    @property
    def error(self) -> float:
        """The signed relative error."""
        return self.predicted_ms / self.case.measured_ms - 1


@dataclass(frozen=True)
class ErrorSummary:
    count: int
    median: float
    worst: SimulatedCase


def cases_of(run: Run) -> Iterator[tuple[CalibrationCase, SimulatedStep]]:
    """Yield a case for each schedule that can be simulated, and for each other lane count that a sweep measured."""
    for result in simulatable_results(run):
        step = step_of(run, result)
        case = CalibrationCase(
            network=run.network,
            batch=run.settings.batch,
            schedule=result.schedule,
            fragments=result.fragments,
            lanes=result.lanes,
            replanned=False,
            measured_ms=result.step_ms,
        )
        yield case, step
        for sweep in run.sweeps:
            if sweep.over != "lanes" or sweep.schedule != result.schedule:
                continue
            for point in sweep.points:
                if point.value != result.lanes:
                    swept = replace(case, lanes=point.value, replanned=True, measured_ms=point.step_ms)
                    yield swept, with_lanes(step, point.value)


def compare(runs: Iterable[Run]) -> list[SimulatedCase]:
    """Simulate every case in `runs`."""
    return [SimulatedCase(case, simulate(step).step_ms) for run in runs for case, step in cases_of(run)]


def errors_of(comparisons: Sequence[SimulatedCase]) -> ErrorSummary:
    errors = [abs(comparison.error) for comparison in comparisons]
    return ErrorSummary(count=len(errors), median=median(errors), worst=comparisons[errors.index(max(errors))])


def fit(runs: Iterable[Run]) -> SharingModel:
    """Return the model on the grid with the least sum of relative errors to the fourth power.

    The high power is used because it is the worst error that would mislead.
    """
    fitted_runs = [run for run in runs if run.network in FITTED_NETWORKS]
    cases = [(case, step) for run in fitted_runs for case, step in cases_of(run) if case.fitted]

    def loss(model: SharingModel) -> float:
        return sum(SimulatedCase(case, simulate(step, model).step_ms).error ** 4 for case, step in cases)

    return min((SharingModel(*values) for values in product(_INTERFERENCES, _WAITS_US, _KERNELS_US)), key=loss)
