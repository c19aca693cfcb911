"""Fits the simulator's constants to the step times of parallel schedules."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from lanework.engine.analysis.calibration import cases_of
from lanework.engine.analysis.simulator import FITTED, SharingModel, SimulatedStep, simulate
from lanework.engine.planning.plan import Launch, Plan
from lanework.engine.prediction.cost_model import signature_costs, simulated_step
from lanework.engine.prediction.fitted_model import FittedCostModel
from lanework.engine.runs.run import OperationNode

from ... import store
from .networks import FITTED as FITTED_NETWORKS
from .records import CaseRecord

_DIFFERENCE_STEP = 0.04  # The simulated time is piecewise smooth, so a small step would give a noisy slope.
_MAX_ITERATIONS = 8
_OUTLIER_ERROR = 0.1
_RECORDED_WEIGHT = 1.5  # The recorded runs are few, but `run` itself measured them.


def fit_sharing(records: Iterable[CaseRecord], model: FittedCostModel) -> SharingModel:
    """Simulate each measured plan with its measured costs. The cost model says how much of the GPU they use."""
    cases = [case for record in records for case in _parallel_steps(record, model)]
    recorded = list(_recorded_steps())
    weights = np.repeat([1.0, _RECORDED_WEIGHT], [len(cases), len(recorded)])
    cases += recorded

    def log_errors(constants: NDArray[np.float64]) -> NDArray[np.float64]:
        sharing = SharingModel(*constants)
        return weights * np.log([simulate(step, sharing).step_ms / measured_ms for step, measured_ms in cases])

    solution = least_squares(
        log_errors,
        astuple(FITTED),
        bounds=(0, np.inf),
        diff_step=_DIFFERENCE_STEP,
        max_nfev=_MAX_ITERATIONS,
        loss="soft_l1",
        f_scale=_OUTLIER_ERROR,
    )
    return SharingModel(*solution.x.round(2).tolist())


def _recorded_steps() -> Iterator[tuple[SimulatedStep, float]]:
    """Yield the simulator's input and the measured step time of each case in the fitted networks' recorded runs."""
    names = {network.name for network in FITTED_NETWORKS}
    for entry in store.recorded_entries():
        if (run := entry.load()).network in names:
            yield from ((step, case.measured_ms) for case, step in cases_of(run))


def _parallel_steps(record: CaseRecord, model: FittedCostModel) -> Iterator[tuple[SimulatedStep, float]]:
    """Yield the simulator's input and the measured step time of each of a record's parallel schedules."""
    parallel = [timed for timed in record.schedules if max(timed.lanes) > 0]
    costs = signature_costs(record.signatures, model) if parallel else []
    for timed in parallel:
        nodes = []
        for index, cost_us in zip(timed.signatures, timed.costs_us, strict=True):
            signature = record.signatures[index]
            node = OperationNode(
                name=signature.kind, layer="", phase="forward", cost_us=cost_us, bytes_moved=signature.bytes_moved
            )
            nodes.append(costs[index].describe(node))
        plan = Plan(tuple(map(Launch, timed.order, timed.lanes, timed.waits)), lanes=max(timed.lanes) + 1)
        step = simulated_step(
            nodes, plan, staged=False, input_bytes=record.input_bytes, value_guards=timed.value_guards
        )
        yield step, timed.step_ms
