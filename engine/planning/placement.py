"""The strategies for placing an operation graph on lanes. Each is a pure function from a graph to a Plan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from .graph import Graph, Task, critical_path, tasks_of
from .list_scheduling import list_schedule
from .plan import Plan, Slot, timed_slots
from .synchronisation import synchronise

# The critical path has its lane to itself, unless sharing that lane is predicted to give at least this speedup.
_MIN_SHARING_SPEEDUP = 1.05
_MAX_DEFAULT_LANES = 12
_BISECTION_STEPS = 40

Lanes = tuple[int, ...]


@dataclass(frozen=True)
class Switches:
    """The parts of a placement that an ablation can turn off."""

    priority: bool = True  # If off, no lane has high priority, and ready operations go in recorded order.
    events: bool = True  # If off, lanes synchronise at barriers instead of waiting for single operations.


ALL_ON = Switches()


class Placement(Protocol):
    def __call__(self, graph: Graph, *, switches: Switches) -> Plan: ...


def one_lane(graph: Graph, *, switches: Switches = ALL_ON) -> Plan:
    """Run everything on lane 0, in recorded order."""
    return synchronise(graph, [Slot(operation, lane=0, start_us=0.0, end_us=0.0) for operation in range(len(graph))])


def by_part(graph: Graph, *, switches: Switches = ALL_ON) -> Plan:
    """Keep the recorded order, with part n of each split operation on lane n and everything else on lane 0."""
    tasks = tasks_of(graph)
    allowed = _with_communication_lane(tasks, [(task.part or 0,) for task in tasks])
    slots = timed_slots(graph, ((index, lanes[0]) for index, lanes in enumerate(allowed)))
    return synchronise(graph, slots, barriers=not switches.events)


def around_critical_path(graph: Graph, lanes: int | None = None, *, switches: Switches = ALL_ON) -> Plan:
    """Put the critical path on a high-priority lane 0, and every other operation wherever it can start soonest."""
    if lanes == 1:
        return one_lane(graph)
    tasks = tasks_of(graph)
    costs_us = [task.cost_us for task in tasks]
    critical = set(critical_path(graph, costs_us))
    critical_path_us = sum(costs_us[index] for index in critical)
    if lanes is None:
        # Lanes beyond twice the average parallelism gain nothing, and each one costs memory.
        lanes = min(round(2 * sum(costs_us) / critical_path_us) + 2, _MAX_DEFAULT_LANES)
    all_lanes = tuple(range(lanes))
    if not switches.priority:
        return _list_scheduled(graph, [all_lanes] * len(tasks), switches)

    def schedule(off_path_lanes: Lanes) -> list[Slot]:
        allowed = [(0,) if index in critical else off_path_lanes for index in graph]
        return list_schedule(graph, _with_communication_lane(tasks, allowed))

    slots = schedule(all_lanes[1:])
    lower_bound_us = max(critical_path_us, sum(costs_us) / lanes)
    if _end_us(slots) > _MIN_SHARING_SPEEDUP * lower_bound_us:  # Otherwise no plan could gain enough.
        sharing_lane_0 = schedule(all_lanes)
        if _end_us(sharing_lane_0) * _MIN_SHARING_SPEEDUP < _end_us(slots):
            slots = sharing_lane_0
    return synchronise(graph, slots, urgent_lanes=(0,), barriers=not switches.events)


def by_bound(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """Put compute-bound operations on lane 0 and memory-bound ones on lane 1, so that no two of a kind overlap.

    Latency-bound operations, which use little of either resource, take the remaining lanes.
    """
    all_lanes = tuple(range(lanes))
    dedicated = {"compute": all_lanes[:1], "memory": all_lanes[1:2] or all_lanes}
    remaining = all_lanes[2:] or all_lanes
    return _list_scheduled(graph, [dedicated.get(task.bound or "", remaining) for task in tasks_of(graph)], switches)


def by_shard(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """Deal the batch's shards to the lanes in turn. Each lane then merges and updates its part of the parameters."""
    allowed = []
    for task in tasks_of(graph):
        shard = task.part if task.fragment is None else task.fragment
        allowed.append(((shard or 0) % lanes,))
    return replace(_list_scheduled(graph, allowed, switches), processes=True)


def by_stage(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """Group consecutive layers into pipeline stages of equal measured cost, with one lane per stage.

    The second and later parts of split operations share extra lanes after those of the stages.
    """
    tasks = tasks_of(graph)
    stage_of = stages_of(tasks, lanes)
    lane_of: list[int] = []
    for index, task in enumerate(tasks):
        if task.site is not None:
            lane_of.append(stage_of[task.site])
        else:  # An update belongs to no single layer, so it follows the last gradient that it needs.
            in_layers = [dependency for dependency in graph.pred[index] if tasks[dependency].site is not None]
            lane_of.append(lane_of[max(in_layers)] if in_layers else 0)
    stage_count = max(lane_of, default=0) + 1
    extra_lane_count = max(stage_count, *(task.part or 0 for task in tasks))
    extra_lanes = tuple(range(stage_count, stage_count + extra_lane_count))
    allowed = [extra_lanes if task.part else (lane,) for task, lane in zip(tasks, lane_of, strict=True)]
    return _list_scheduled(graph, allowed, switches, _oldest_fragment_first(graph))


def stages_of(tasks: Sequence[Task], stages: int) -> dict[int, int]:
    """Return the pipeline stage of each layer call, by its site."""
    site_costs_us: dict[int, float] = defaultdict(float)
    for task in tasks:
        if task.site is not None:
            site_costs_us[task.site] += task.cost_us
    sites = sorted(site_costs_us)
    return dict(zip(sites, balance([site_costs_us[site] for site in sites], stages), strict=True))


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Return each item's stage, keeping the items in order and minimising the cost of the costliest stage."""

    def assign_greedily(limit: float) -> list[int]:
        assigned = []
        stage = 0
        load = 0.0
        for cost in costs:
            if load > 0 and load + cost > limit:
                stage += 1
                load = 0.0
            load += cost
            assigned.append(stage)
        return assigned

    # Bisect for the smallest limit on a stage's cost at which the items fit.
    too_small, large_enough = 0.0, sum(costs) + 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (too_small + large_enough) / 2
        if max(assign_greedily(middle), default=0) < stages:
            large_enough = middle
        else:
            too_small = middle
    return assign_greedily(large_enough)


def _list_scheduled(
    graph: Graph, allowed: Sequence[Lanes], switches: Switches, tiers: Sequence[int] | None = None
) -> Plan:
    if not switches.priority:
        tiers = range(len(graph))  # Recorded order.
    slots = list_schedule(graph, _with_communication_lane(tasks_of(graph), allowed), tiers)
    return synchronise(graph, slots, barriers=not switches.events)


def _with_communication_lane(tasks: Sequence[Task], allowed: Sequence[Lanes]) -> list[Lanes]:
    """Move the all-reduces to an extra lane, where waiting for another rank holds up nothing else."""
    extra_lane = max(map(max, allowed)) + 1
    return [(extra_lane,) if task.communicates else lanes for task, lanes in zip(tasks, allowed, strict=True)]


def _oldest_fragment_first(graph: Graph) -> list[int]:
    """Return tiers under which a stage finishes one fragment before it starts the next.

    Ordered by longest path alone, a stage would advance all fragments in lockstep and pass them all on at once.
    Operations that no other layer waits for, such as weight gradients, come last.
    """
    tasks = tasks_of(graph)
    last_tier = max(task.fragment or 0 for task in tasks) + 1
    feeds_another_layer = [False] * len(tasks)
    for index in reversed(range(len(tasks))):
        feeds_another_layer[index] = any(
            feeds_another_layer[successor] or tasks[successor].site not in (None, tasks[index].site)
            for successor in graph.succ[index]
        )
    return [(task.fragment or 0) if feeds_another_layer[index] else last_tier for index, task in enumerate(tasks)]


def _end_us(slots: Sequence[Slot]) -> float:
    return max((slot.end_us for slot in slots), default=0.0)
