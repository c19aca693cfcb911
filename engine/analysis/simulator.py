"""Predicts a step from operations' measured costs, on a GPU that they have to share.

Each operation wants a share of the GPU, its demand, judged from its kernels' launch geometry. Operations
that run together slow each other down in proportion to those demands, and can never get more than the
whole GPU. Nothing measured under overlap goes in.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..planning.graph import Graph
from ..planning.placement import around_critical_path, by_stage
from ..planning.plan import Launch, Plan, Slot
from ..runs.run import OperationNode, Run, ScheduleResult
from .layers import is_within
from .occupancy import fill
from .paths import graph_of


@dataclass(frozen=True)
class SharingModel:
    interference: float  # The slowdown that a unit of others' demand causes, even on a GPU with room.
    wait_us: float  # What waiting on another lane adds.

    def slowdown(self, demands: Sequence[float]) -> float:
        total = sum(demands)
        return max(total, 1 + self.interference * (total - max(demands)))


# `lanework bench --suite simulator` fits these to the recorded runs named in calibration.py.
FITTED = SharingModel(interference=0.8, wait_us=6.0)


@dataclass(frozen=True)
class Step:
    """What the simulator needs of a step."""

    operations: tuple[OperationNode, ...]
    demands: tuple[float, ...]
    plan: Plan
    staged: bool  # Placed a lane a stage, rather than around the critical path.
    lead_us: float  # Copying the batch.


@dataclass(frozen=True)
class Prediction:
    step_ms: float
    one_lane_ms: float
    slots: tuple[Slot, ...]


class _Running(NamedTuple):
    operation: int
    start_us: float
    ends_at_us: float  # On the clock of progress, which runs slower than time.
    demand: float


def can_simulate(run: Run, result: ScheduleResult) -> bool:
    modelled = all(part.simulated for part in result.spec_run.parts) and not run.ranks
    return modelled and run.device.type == "cuda" and bool(result.timeline and result.plan and result.one_lane_step_ms)


def step_of(run: Run, result: ScheduleResult) -> Step:
    wanted_us: dict[int, float] = defaultdict(float)
    for kernel in result.timeline or ():
        if kernel.operation is not None and kernel.alone_us is not None:
            wanted_us[kernel.operation] += kernel.alone_us * (fill(kernel, run.device) or 0.0)
    launches = tuple(Launch(launch.operation, launch.lane, launch.waits) for launch in result.plan)
    return Step(
        operations=result.operations,
        demands=tuple(min(wanted_us[i] / (node.cost_us or 1), 1.0) for i, node in enumerate(result.operations)),
        plan=Plan(launches, max(launch.lane for launch in launches) + 1),
        staged=any(part.staged for part in result.spec_run.base.parts[-1:]),
        lead_us=sum(kernel.duration_us for kernel in result.timeline or () if kernel.phase == "input"),
    )


def what_if(step: Step, lanes: int | None = None, module: str | None = None, times_faster: float = 1.0) -> Step:
    """Plan the step anew, with another lane count or with one module's operations made faster."""
    if lanes in (None, step.plan.lanes) and (module is None or times_faster == 1):
        return step
    operations = tuple(
        node.model_copy(update={"cost_us": node.cost_us / times_faster})
        if module and times_faster != 1 and is_within(node.layer, module)
        else node
        for node in step.operations
    )
    graph: Graph = graph_of(operations)
    place = by_stage if step.staged else around_critical_path
    return replace(step, operations=operations, plan=place(graph, lanes or step.plan.lanes))


def full_gpu_us(step: Step) -> float:
    """How long the step would take if the GPU were full from start to end."""
    return sum(node.cost_us * demand for node, demand in zip(step.operations, step.demands, strict=True))


def simulate(step: Step, model: SharingModel = FITTED) -> Prediction:
    queues: list[list[Launch]] = [[] for _ in range(step.plan.lanes)]
    for launch in reversed(step.plan.launches):
        queues[launch.lane].append(launch)
    ended: dict[int, Slot] = {}
    running: dict[int, _Running] = {}
    now_us, progress_us = step.lead_us, 0.0  # All running operations progress at one rate.
    while True:
        for lane, queue in enumerate(queues):
            if queue and lane not in running and all(other in ended for other in queue[-1].waits):
                launch = queue.pop()
                cost_us = step.operations[launch.operation].cost_us
                length_us = cost_us + (model.wait_us if launch.waits else 0.0)
                demand = step.demands[launch.operation] * cost_us / (length_us or 1)
                running[lane] = _Running(launch.operation, now_us, progress_us + length_us, demand)
        if not running:
            break
        slowdown = model.slowdown([one.demand for one in running.values()])
        lane = min(running, key=lambda lane: running[lane].ends_at_us)
        done = running.pop(lane)
        now_us, progress_us = now_us + (done.ends_at_us - progress_us) * slowdown, done.ends_at_us
        ended[done.operation] = Slot(done.operation, lane, done.start_us, now_us)
    one_lane_us = step.lead_us + sum(node.cost_us for node in step.operations)
    return Prediction(now_us / 1e3, one_lane_us / 1e3, tuple(sorted(ended.values(), key=lambda s: s.start_us)))
