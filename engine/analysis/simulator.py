"""Predict a step's time from the costs of its operations, on a GPU that they have to share.

Each operation has a *demand*: the share of the GPU that it needs, estimated from its kernels' launch configurations,
their number, and its memory traffic. Concurrent operations slow each other down in proportion to their demands. Even
two that each fill the GPU gain a little from overlapping, as each uses the SMs that the other's stalls and last blocks
leave idle. Every cost is that of an operation running alone, whether it was measured or predicted.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..planning.placement import around_critical_path, by_stage
from ..planning.plan import Launch, Plan, Slot
from ..runs.run import Device, Kernel, OperationNode, Run, ScheduleResult
from .layers import is_within
from .occupancy import footprint
from .paths import graph_of
from .speedup import challengers

SPEEDS = (0.25, 0.5, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 10.0, 100.0)  # The speed factors that a user can try.
_HALF_FILL_US = 15.0  # An operation this long typically needs half of the GPU. Fitted to the recorded runs.
_Floats = NDArray[np.float64]


class GpuUse(NamedTuple):
    """How much of the GPU an operation uses when it runs alone. The shares are averages over its time."""

    fill: float  # The share of the GPU that its blocks fill.
    active_sms: float  # The share of the SMs that hold at least one of its blocks.
    bandwidth: float  # The share of the memory's peak rate.
    kernels_per_us: float

    @classmethod
    def of(cls, node: OperationNode, bytes_per_us: float | None) -> "GpuUse":
        """Return the use of an operation whose node has its fill, active SMs and kernels."""
        cost_us = node.cost_us or 1.0
        bandwidth = min((node.bytes_moved or 0) / cost_us / bytes_per_us, 1.0) if bytes_per_us else 0.0
        return cls(node.fill or 0.0, node.active_sms or 0.0, bandwidth, (node.kernels or 0.0) / cost_us)


@dataclass(frozen=True)
class SharingModel:
    """The simulator's fitted constants."""

    interference: float  # The slowdown per unit of other operations' demand. At 1, a full GPU gains nothing.
    wait_us: float  # From an operation's end until a waiting stream can continue.
    kernel_us: float  # Starting a kernel, however small, occupies the whole GPU for this long.
    ramp_us: float = 0.0  # For this much of each kernel's time, its blocks have not started or have mostly ended.
    active_sm_weight: float = 0.0  # The demand of the unfilled part of an SM that holds a block.
    bandwidth_weight: float = (
        0.0  # At 1, an operation at the memory's peak rate needs the whole GPU, whatever it fills.
    )

    def demands(self, uses: Sequence[GpuUse]) -> _Floats:
        """Return the share of the GPU that each operation needs."""
        fills, active_sms, bandwidths, kernels_per_us = np.array(uses).T
        of_sms = fills + self.active_sm_weight * np.maximum(active_sms - fills, 0)
        with_memory = of_sms + np.minimum(self.bandwidth_weight * bandwidths, 1) * (1 - of_sms)
        working_shares = np.maximum(1 - self.ramp_us * kernels_per_us, 0)
        return np.minimum(with_memory * working_shares + self.kernel_us * kernels_per_us, 1.0)

    def slowdowns(self, demands: _Floats) -> _Floats:
        """Return the slowdown in each time segment. `demands` has one row per lane and one column per segment."""
        return 1 + self.interference * (demands.sum(0) - demands.max(0))


# `lanework bench --suite costs` fits these to the steps that it times, and to the recorded runs of its networks.
FITTED = SharingModel(
    interference=0.85, wait_us=1.14, kernel_us=0.21, ramp_us=0.79, active_sm_weight=0.3, bandwidth_weight=1.99
)


@dataclass(frozen=True)
class SimulatedStep:
    """The simulator's input."""

    operations: tuple[OperationNode, ...]
    uses: tuple[GpuUse, ...]  # One for each operation.
    plan: Plan
    staged: bool = False  # Whether it is placed as a pipeline, rather than around the critical path.
    lead_us: float = 0.0  # The time to copy the batch and test value guards, before the first operation.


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
    """Return a clause that says why the result cannot be simulated, or None if it can."""
    if run.device.type != "cuda":
        return "this run is on CPU threads, and the simulator models a GPU"
    if run.ranks:
        return "all-reduces wait for other ranks, which the simulator does not model"
    if result.partition_sms:
        return "partitioned streams have SMs of their own, and the simulator shares the whole GPU among them"
    if not result.timeline:
        return f"the simulator needs traced kernels, and {result.timeline_note or 'there are none'}"
    if not (result.operations and len(result.plan) == len(result.operations)):
        return "the run holds no plan"
    return None


def can_simulate(run: Run, result: ScheduleResult) -> bool:
    return why_not_simulated(run, result) is None


def simulatable_results(run: Run) -> list[ScheduleResult]:
    """Return the run's parallel schedules that can be simulated."""
    return [result for result in challengers(run) if can_simulate(run, result)]


def can_replan(result: ScheduleResult) -> bool:
    """Return whether `with_lanes` can reproduce the result's placement."""
    return all(part.simulated for part in result.effective_spec.parts)


def step_of(run: Run, result: ScheduleResult) -> SimulatedStep:
    """Build the simulator's input from a measured or a predicted result."""
    kernels: dict[int | None, list[Kernel]] = defaultdict(list)
    for kernel in result.timeline or ():
        kernels[kernel.operation].append(kernel)
    nodes = [
        _with_traced_use(node, kernels[index], run.device) if node.fill is None else node
        for index, node in enumerate(result.operations)
    ]
    launches = tuple(Launch(launch.operation, launch.lane, launch.waits) for launch in result.plan)
    return SimulatedStep(
        operations=result.operations,
        uses=tuple(GpuUse.of(node, run.peaks.bytes_per_us if run.peaks else None) for node in nodes),
        plan=Plan(launches, max(launch.lane for launch in launches) + 1),
        staged=any(part.staged for part in result.effective_spec.base.parts[-1:]),
        lead_us=sum(kernel.duration_us for kernel in result.timeline or () if kernel.phase == "input"),
    )


def _with_traced_use(node: OperationNode, kernels: Sequence[Kernel], device: Device) -> OperationNode:
    """Return a measured operation with the fields that a predicted one has."""
    filled_us = active_us = 0.0
    for kernel in kernels:
        if kernel.alone_us and (usage := footprint(kernel, device)):
            filled_us += kernel.alone_us * min(usage.waves, 1.0)
            active_us += kernel.alone_us * usage.active_share
    cost_us = node.cost_us or 1.0
    use = {"fill": min(filled_us / cost_us, 1.0), "active_sms": min(active_us / cost_us, 1.0), "kernels": len(kernels)}
    return node.model_copy(update=use)


def with_lanes(step: SimulatedStep, lanes: int) -> SimulatedStep:
    """Return the same operations, planned again for another number of lanes."""
    if lanes == step.plan.lanes:
        return step
    place = by_stage if step.staged else around_critical_path
    return replace(step, plan=place(graph_of(step.operations), lanes))


def with_speed(step: SimulatedStep, module: str, times_faster: float, model: SharingModel = FITTED) -> Prediction:
    """Predict the same plan with one module's operations made faster or slower.

    Shifting kernels in time changes which of them overlap, so by chance a slower layer can shorten the step a little.
    That effect is far below the simulator's error, and would confuse. So the prediction is made monotonic over the
    speeds between 1× and `times_faster`, and its timeline is scaled to match.
    """
    in_module = np.array([is_within(node.layer, module) for node in step.operations])
    costs_us = np.array([node.cost_us for node in step.operations])
    low, high = sorted((1.0, times_faster))
    moments_us = {
        speed: _moments_us(step, np.where(in_module, costs_us / speed, costs_us), model)
        for speed in {times_faster, *(speed for speed in SPEEDS if low <= speed <= high)}
    }
    ends_us = [moments.max() for moments in moments_us.values()]
    end_us = max(ends_us) if times_faster < 1 else min(ends_us)
    operations = tuple(
        node.model_copy(update={"cost_us": node.cost_us / times_faster}) if changed else node
        for node, changed in zip(step.operations, in_module, strict=True)
    )
    unscaled_us = moments_us[times_faster]
    return Prediction(replace(step, operations=operations), unscaled_us / (unscaled_us.max() or 1.0) * end_us)


def full_gpu_us(step: SimulatedStep) -> float:
    """Return how long the step would take if the GPU were full from start to end."""
    return sum(node.cost_us * use.fill for node, use in zip(step.operations, step.uses, strict=True))


def simulate(step: SimulatedStep, model: SharingModel = FITTED) -> Prediction:
    """Predict when each of the step's operations runs."""
    return Prediction(step, _moments_us(step, np.array([node.cost_us for node in step.operations]), model))


def rough_step_ms(operations: Sequence[OperationNode], plan: Plan) -> float:
    """Predict the step time of a plan whose kernels have not been traced, by taking longer operations to fill more."""
    fills = [node.cost_us / (node.cost_us + _HALF_FILL_US) for node in operations]
    uses = tuple(GpuUse(fill, active_sms=fill, bandwidth=0.0, kernels_per_us=0.0) for fill in fills)
    return simulate(SimulatedStep(tuple(operations), uses, plan)).step_ms


def _moments_us(step: SimulatedStep, costs_us: _Floats, model: SharingModel) -> _Floats:
    """Return each launch's start and end.

    The plan is first laid out on an infinitely large GPU. Each time segment is then stretched according to the demands
    of the operations that run in it, which all slow down equally.
    """
    launches = step.plan.launches
    durations_us = costs_us.tolist()
    lane_free_us = [0.0] * step.plan.lanes
    ends_us = [0.0] * len(durations_us)
    ideal_moments_us = []
    for launch in launches:
        start_us = max([lane_free_us[launch.lane], *(ends_us[other] + model.wait_us for other in launch.waits)])
        end_us = start_us + durations_us[launch.operation]
        lane_free_us[launch.lane] = ends_us[launch.operation] = end_us
        ideal_moments_us.append((start_us, end_us))

    boundaries_us = np.unique(ideal_moments_us)
    segment_ranges = np.searchsorted(boundaries_us, ideal_moments_us)
    operation_demands = model.demands(step.uses)
    demands = np.zeros((step.plan.lanes, len(boundaries_us)))
    for launch, (first, last) in zip(launches, segment_ranges.tolist(), strict=True):
        demands[launch.lane, first:last] = operation_demands[launch.operation]
    stretched_us = np.diff(boundaries_us) * model.slowdowns(demands)[:-1]
    return step.lead_us + np.concatenate([[0.0], stretched_us.cumsum()])[segment_ranges]
