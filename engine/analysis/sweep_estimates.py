"""The step times that the simulator and the formulas give for a sweep, and how well they match the measured ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from ..runs.run import PredictionFacts, Run, Sweep, SweepPoint
from ..spec.settings import MAX_LANES
from . import simulator

TimesByValue = Mapping[int, float]  # Step times in ms, by the swept value.


@dataclass(frozen=True)
class EstimatedSweep:
    """A sweep with two estimates of its times. Either is empty if it does not apply."""

    sweep: Sweep
    simulated_ms: TimesByValue
    formula_ms: TimesByValue
    predicted: PredictionFacts | None = None  # Set if the sweep's own times are predicted.


@dataclass(frozen=True)
class EstimateQuality:
    choice: SweepPoint  # The point that the estimate finds fastest.
    regret: float  # How much slower that point really is than the fastest: 0.1 for 10%.
    median_error: float


def with_estimates(run: Run, sweep: Sweep) -> EstimatedSweep:
    """Return a sweep with its estimates. The simulator needs measured operations, so it can only vary the lanes."""
    if run.predicted:
        return EstimatedSweep(sweep, simulated_ms={}, formula_ms={}, predicted=run.predicted)
    simulated_ms = {}
    result = run.result(sweep.schedule)
    if sweep.over == "lanes" and result and simulator.can_simulate(run, result) and simulator.can_replan(result):
        step = simulator.step_of(run, result)
        for point in sweep.points:
            lanes = min(point.value, MAX_LANES)
            simulated_ms[point.value] = simulator.simulate(simulator.with_lanes(step, lanes)).step_ms
    formula_ms = {point.value: point.predicted_ms for point in sweep.points if point.predicted_ms}
    return EstimatedSweep(sweep, simulated_ms, formula_ms)


def fastest_point(sweep: Sweep) -> SweepPoint:
    """Return the point with the shortest step, or in a sweep of the batch size the shortest time per sample."""
    return min(sweep.points, key=lambda point: _cost(sweep, point, point.step_ms))


def quality_of(sweep: Sweep, estimates_ms: TimesByValue) -> EstimateQuality:
    """Compare estimates for some of a sweep's values with the measured times."""
    points = [point for point in sweep.points if point.value in estimates_ms]
    choice = min(points, key=lambda point: _cost(sweep, point, estimates_ms[point.value]))
    fastest = fastest_point(sweep)
    return EstimateQuality(
        choice=choice,
        regret=_cost(sweep, choice, choice.step_ms) / _cost(sweep, fastest, fastest.step_ms) - 1,
        median_error=median(abs(estimates_ms[point.value] / point.step_ms - 1) for point in points),
    )


def _cost(sweep: Sweep, point: SweepPoint, step_ms: float) -> float:
    return step_ms / point.value if sweep.over == "batch" else step_ms
