"""Predicts a step from operations' measured costs, on a GPU that they have to share.

Each operation wants a share of the GPU, its demand, judged from its kernels' number and launch geometry. Operations
that run together slow each other down in proportion to those demands. Even two that each fill the GPU gain a little,
as one uses what the other's last blocks and stalls leave. Nothing measured under overlap goes in.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..planning.placement import around_critical_path, by_stage
from ..planning.plan import Launch, Plan, Slot
from ..runs.run import OperationNode, Run, ScheduleResult
from .layers import is_within
from .occupancy import fill
from .paths import graph_of
from .speedup import challengers

SPEEDS = (0.25, 0.5, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 10.0, 100.0)  # That a layer can be given.
_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class SharingModel:
    interference: float  # The slowdown that a unit of others' demand causes. At 1, a full GPU gains nothing.
    wait_us: float  # From an operation's end until another lane knows of it.
    kernel_us: float  # Starting a kernel, however small, takes the whole GPU for so long.

    def slowdowns(self, demands: _Floats) -> _Floats:
        """`demands` has a row a lane, and a column for each stretch of time."""
        return 1 + self.interference * (demands.sum(0) - demands.max(0))


# `lanework bench --suite simulator` fits these to the recorded runs named in calibration.py.
FITTED = SharingModel(interference=0.8, wait_us=2.0, kernel_us=0.6)


@dataclass(frozen=True)
class SimulatedStep:
    """What the simulator needs of a step."""

    operations: tuple[OperationNode, ...]
    fills: tuple[float, ...]  # The share of the GPU that each operation's kernels fill.
    kernels_per_us: tuple[float, ...]
    plan: Plan
    staged: bool = False  # Placed a lane a stage, rather than around the critical path.
    lead_us: float = 0.0  # Copying the batch.


@dataclass(frozen=True)
class Prediction:
    step: SimulatedStep
    moments_us: _Floats  # Each launch's start and end, in the plan's order.

    @property
    def step_ms(self) -> float:
        return float(self.moments_us.max()) / 1e3

    @property
    def slots(self) -> list[Slot]:
        pairs = zip(self.step.plan.launches, self.moments_us.tolist(), strict=True)
        return [Slot(launch.operation, launch.lane, *moments) for launch, moments in pairs]


def why_not_simulated(run: Run, result: ScheduleResult) -> str | None:
    """The reason, as a clause. None if it can be simulated."""
    if run.device.type != "cuda":
        return "this run is on CPU threads, and the simulator models a GPU"
    if run.ranks:
        return "all-reduces wait for other ranks, which the simulator does not model"
    if result.partition_sms:
        return "partitioned lanes have SMs of their own, and the simulator shares the whole GPU among them"
    if not result.timeline:
        return f"the simulator needs traced kernels, and {result.timeline_note or 'there are none'}"
    if not (result.operations and len(result.plan) == len(result.operations)):
        return "the run holds no plan"
    return None


def can_simulate(run: Run, result: ScheduleResult) -> bool:
    return why_not_simulated(run, result) is None


def offered(run: Run) -> list[ScheduleResult]:
    return [result for result in challengers(run) if can_simulate(run, result)]


def can_replan(result: ScheduleResult) -> bool:
    """Its placement is one that `with_lanes` repeats."""
    return all(part.simulated for part in result.spec_run.parts)


def step_of(run: Run, result: ScheduleResult) -> SimulatedStep:
    wanted_us: dict[int, float] = defaultdict(float)
    for kernel in result.timeline or ():
        if kernel.operation is not None and kernel.alone_us is not None:
            wanted_us[kernel.operation] += kernel.alone_us * (fill(kernel, run.device) or 0.0)
    kernels = Counter(kernel.operation for kernel in result.timeline or ())
    launches = tuple(Launch(launch.operation, launch.lane, launch.waits) for launch in result.plan)
    costs_us = [node.cost_us or 1.0 for node in result.operations]
    return SimulatedStep(
        operations=result.operations,
        fills=tuple(min(wanted_us[index] / cost_us, 1.0) for index, cost_us in enumerate(costs_us)),
        kernels_per_us=tuple(kernels[index] / cost_us for index, cost_us in enumerate(costs_us)),
        plan=Plan(launches, max(launch.lane for launch in launches) + 1),
        staged=any(part.staged for part in result.spec_run.base.parts[-1:]),
        lead_us=sum(kernel.duration_us for kernel in result.timeline or () if kernel.phase == "input"),
    )


def with_lanes(step: SimulatedStep, lanes: int) -> SimulatedStep:
    """The same operations, planned anew."""
    if lanes == step.plan.lanes:
        return step
    place = by_stage if step.staged else around_critical_path
    return replace(step, plan=place(graph_of(step.operations), lanes))


def with_speed(step: SimulatedStep, module: str, times_faster: float, model: SharingModel = FITTED) -> Prediction:
    """The same plan, with one module's operations faster or slower.

    Moving kernels in time changes which of them meet, and by luck a slower layer can then shorten the step a
    little. Such luck is far below the simulator's error. So the step is never predicted shorter than at a higher
    speed on the way from 1×, nor longer than at a lower one, and its timeline is stretched to match.
    """
    inside = np.array([is_within(node.layer, module) for node in step.operations])
    costs_us = np.array([node.cost_us for node in step.operations])
    low, high = sorted((1.0, times_faster))
    moments_us = {
        speed: _moments_us(step, np.where(inside, costs_us / speed, costs_us), model)
        for speed in {times_faster, *(speed for speed in SPEEDS if low <= speed <= high)}
    }
    end_us = (max if times_faster < 1 else min)(moments.max() for moments in moments_us.values())
    operations = tuple(
        node.model_copy(update={"cost_us": node.cost_us / times_faster}) if changed else node
        for node, changed in zip(step.operations, inside, strict=True)
    )
    own_us = moments_us[times_faster]
    return Prediction(replace(step, operations=operations), own_us / (own_us.max() or 1.0) * end_us)


def full_gpu_us(step: SimulatedStep) -> float:
    """How long the step would take if the GPU were full from start to end."""
    return sum(node.cost_us * share for node, share in zip(step.operations, step.fills, strict=True))


def simulate(step: SimulatedStep, model: SharingModel = FITTED) -> Prediction:
    return Prediction(step, _moments_us(step, np.array([node.cost_us for node in step.operations]), model))


def _moments_us(step: SimulatedStep, costs_us: _Floats, model: SharingModel) -> _Floats:
    """Lay the plan out on an endless GPU, then stretch each moment by what runs in it: all slow down alike."""
    launches, lengths_us = step.plan.launches, costs_us.tolist()
    free_us, ends_us, unshared_us = [0.0] * step.plan.lanes, [0.0] * len(lengths_us), []
    for launch in launches:
        start_us = max([free_us[launch.lane], *(ends_us[other] + model.wait_us for other in launch.waits)])
        free_us[launch.lane] = ends_us[launch.operation] = start_us + lengths_us[launch.operation]
        unshared_us.append((start_us, free_us[launch.lane]))
    edges_us = np.unique(unshared_us)
    spans = np.searchsorted(edges_us, unshared_us)
    wanted = np.minimum(np.array(step.fills) + model.kernel_us * np.array(step.kernels_per_us), 1.0)
    demands = np.zeros((step.plan.lanes, len(edges_us)))
    for launch, (first, last) in zip(launches, spans.tolist(), strict=True):
        demands[launch.lane, first:last] = wanted[launch.operation]
    stretched_us = np.diff(edges_us) * model.slowdowns(demands)[:-1]
    return step.lead_us + np.concatenate([[0.0], stretched_us.cumsum()])[spans]
