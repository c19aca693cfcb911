"""Compare the simulator with the step times of measured runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from ..runs.run import Run
from .simulator import SimulatedStep, simulatable_results, simulate, step_of, with_lanes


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
