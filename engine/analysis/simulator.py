"""Predicts a step from operations' measured costs, on a GPU that they have to share.

Each operation wants a share of the GPU, its demand. While the running operations' demands add up to
less than the capacity, each runs as fast as it did alone; beyond that, all slow down in proportion.
Nothing measured under overlap goes in.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..planning.graph import Graph
from ..planning.placement import around_critical_path, by_stage
from ..planning.plan import Launch, Plan, Slot
from ..results import OperationNode, Run, ScheduleResult
from .layers import is_within
from .occupancy import fill
from .paths import graph_of


@dataclass(frozen=True)
class SharingModel:
    latency_us: float  # The part of each kernel that is only waiting, and competes for nothing.
    fill_exponent: float  # Below 1, because a kernel that fills few slots still takes bandwidth.
    capacity: float  # Above 1, because unlike kernels use unlike parts of the GPU.


# `lanework bench --suite simulator` fits these to the recorded runs named in calibration.py.
FITTED = SharingModel(latency_us=4.0, fill_exponent=0.5, capacity=1.1)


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


def can_simulate(run: Run, result: ScheduleResult) -> bool:
    return run.device.type == "cuda" and bool(result.timeline and result.plan and result.one_lane_step_ms)


def step_of(run: Run, result: ScheduleResult, model: SharingModel = FITTED) -> Step:
    wanted_us: dict[int, float] = defaultdict(float)
    for kernel in result.timeline or ():
        if kernel.operation is not None and kernel.alone_us is not None:
            share = fill(kernel, run.device)
            working_us = max(kernel.alone_us - model.latency_us, 0.0)
            wanted_us[kernel.operation] += working_us * (1.0 if share is None else share**model.fill_exponent)
    launches = tuple(Launch(launch.operation, launch.lane, launch.waits) for launch in result.plan)
    return Step(
        operations=result.operations,
        demands=tuple(
            min(wanted_us[i] / (node.cost_us or 1), 1.0) for i, node in enumerate(result.operations)
        ),
        plan=Plan(launches, max(launch.lane for launch in launches) + 1),
        staged=result.schedule.endswith("pipelined"),
        lead_us=sum(kernel.duration_us for kernel in result.timeline or () if kernel.phase == "input"),
    )


def what_if(
    step: Step, lanes: int | None = None, module: str | None = None, times_faster: float = 1.0
) -> Step:
    """Plan the step anew, with another lane count or with one module's operations made faster."""
    if lanes in (None, step.plan.lanes) and (module is None or times_faster == 1):
        return step
    operations = tuple(
        node.model_copy(update={"cost_us": node.cost_us / times_faster})
        if module and is_within(node.layer, module)
        else node
        for node in step.operations
    )
    graph: Graph = graph_of(operations)
    place = by_stage if step.staged else around_critical_path
    return replace(step, operations=operations, plan=place(graph, lanes or step.plan.lanes))


def full_gpu_us(step: Step, model: SharingModel = FITTED) -> float:
    """How long the step would take if the GPU were full from start to end."""
    return (
        sum(node.cost_us * demand for node, demand in zip(step.operations, step.demands, strict=True))
        / model.capacity
    )


def simulate(step: Step, model: SharingModel = FITTED) -> Prediction:
    queues: list[list[Launch]] = [[] for _ in range(step.plan.lanes)]
    for launch in reversed(step.plan.launches):
        queues[launch.lane].append(launch)
    ended: dict[int, Slot] = {}
    running: dict[int, tuple[int, float, float]] = {}  # By lane: operation, start, the progress that ends it.
    now_us, progress = step.lead_us, 0.0  # All running operations progress at one rate.
    while True:
        for lane, queue in enumerate(queues):
            if queue and lane not in running and _all_ended(queue[-1].waits, ended):
                operation = queue.pop().operation
                running[lane] = operation, now_us, progress + step.operations[operation].cost_us
        if not running:
            break
        slowdown = max(
            sum(step.demands[operation] for operation, _, _ in running.values()) / model.capacity, 1.0
        )
        lane = min(running, key=lambda lane: running[lane][2])
        operation, start_us, target = running.pop(lane)
        now_us, progress = now_us + (target - progress) * slowdown, target
        ended[operation] = Slot(operation, lane, start_us, now_us)
    one_lane_us = step.lead_us + sum(node.cost_us for node in step.operations)
    return Prediction(
        now_us / 1e3, one_lane_us / 1e3, tuple(sorted(ended.values(), key=lambda s: s.start_us))
    )


def _all_ended(operations: Sequence[int], ended: dict[int, Slot]) -> bool:
    return all(operation in ended for operation in operations)
