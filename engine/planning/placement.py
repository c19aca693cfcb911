"""The ways to place an operation graph on lanes. Each is a pure function from a graph to a Plan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from .graph import Graph, Task, critical_path, tasks_of
from .list_scheduling import list_schedule
from .plan import Plan, Slot, synchronise, timed_slots

# The critical path keeps its lane to itself unless sharing is predicted to gain more than this.
_SHARING_MUST_GAIN = 1.05
_MOST_CHOSEN_LANES = 12

Lanes = tuple[int, ...]


@dataclass(frozen=True)
class Switches:
    """What an ablation can turn off."""

    priority: bool = True  # Off: no urgent lane, and ready operations go in recorded order.
    events: bool = True  # Off: lanes meet at barriers.


ALL_ON = Switches()


class Placement(Protocol):
    def __call__(self, graph: Graph, *, switches: Switches) -> Plan: ...


def one_lane(graph: Graph, *, switches: Switches = ALL_ON) -> Plan:
    """Everything in recorded order."""
    return synchronise(graph, [Slot(operation, 0, 0.0, 0.0) for operation in range(len(graph))])


def by_part(graph: Graph, *, switches: Switches = ALL_ON) -> Plan:
    """Recorded order on lane 0, but each further part of a cut operation on a lane of its own."""
    tasks = tasks_of(graph)
    allowed = _apart_communication(tasks, [(task.part or 0,) for task in tasks])
    slots = timed_slots(graph, ((index, lanes[0]) for index, lanes in enumerate(allowed)))
    return synchronise(graph, slots, barriers=not switches.events)


def around_critical_path(graph: Graph, lanes: int | None = None, *, switches: Switches = ALL_ON) -> Plan:
    """The critical path on an urgent lane 0, and the rest wherever it can start soonest."""
    if lanes == 1:
        return one_lane(graph)
    tasks = tasks_of(graph)
    costs_us = [task.cost_us for task in tasks]
    critical = set(critical_path(graph, costs_us))
    span_us = sum(costs_us[index] for index in critical)
    if lanes is None:
        # Lanes beyond twice the average parallelism gain nothing, and each one costs memory.
        lanes = min(round(2 * sum(costs_us) / span_us) + 2, _MOST_CHOSEN_LANES)
    every = tuple(range(lanes))
    if not switches.priority:
        return _listed(graph, [every] * len(tasks), switches)

    def listed(others: Lanes) -> list[Slot]:
        return list_schedule(graph, _apart_communication(tasks, [(0,) if at in critical else others for at in graph]))

    slots = listed(every[1:])
    if _end_us(slots) > _SHARING_MUST_GAIN * max(span_us, sum(costs_us) / lanes):  # Else no plan could gain enough.
        shared = listed(every)
        slots = shared if _end_us(shared) * _SHARING_MUST_GAIN < _end_us(slots) else slots
    return synchronise(graph, slots, urgent_lanes=(0,), barriers=not switches.events)


def by_bound(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """Compute-bound operations on lane 0 and memory-bound ones on lane 1, so that only unlike ones meet.

    The rest, which strain neither resource, take the other lanes.
    """
    every = tuple(range(lanes))
    own = {"compute": every[:1], "memory": every[1:2] or every}
    return _listed(graph, [own.get(task.bound or "", every[2:] or every) for task in tasks_of(graph)], switches)


def by_shard(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """The lanes take the batch's shards in turn. Each then merges and updates its part of the parameters."""
    homes = (task.part if task.fragment is None else task.fragment for task in tasks_of(graph))
    return replace(_listed(graph, [((home or 0) % lanes,) for home in homes], switches), processes=True)


def by_stage(graph: Graph, lanes: int, *, switches: Switches = ALL_ON) -> Plan:
    """Consecutive layers in stages of equal measured cost, and a lane a stage.

    The further parts of cut operations share lanes beyond the stages.
    """
    tasks = tasks_of(graph)
    stage_of = stages_of(tasks, lanes)
    lane_of: list[int] = []
    for index, task in enumerate(tasks):
        if task.site is not None:
            lane_of.append(stage_of[task.site])
        else:  # An update belongs to no one layer; it follows the last gradient that it needs.
            layered = [before for before in graph.pred[index] if tasks[before].site is not None]
            lane_of.append(lane_of[max(layered)] if layered else 0)
    stages = max(lane_of, default=0) + 1
    spare = tuple(range(stages, stages + max(stages, *(task.part or 0 for task in tasks))))
    allowed = [spare if task.part else (lane,) for task, lane in zip(tasks, lane_of, strict=True)]
    return _listed(graph, allowed, switches, _oldest_fragment_first(graph))


def stages_of(tasks: Sequence[Task], stages: int) -> dict[int, int]:
    """Each layer call's stage."""
    site_costs_us: dict[int, float] = defaultdict(float)
    for task in tasks:
        if task.site is not None:
            site_costs_us[task.site] += task.cost_us
    sites = sorted(site_costs_us)
    return dict(zip(sites, balance([site_costs_us[site] for site in sites], stages), strict=True))


def _listed(graph: Graph, allowed: Sequence[Lanes], switches: Switches, tiers: Sequence[int] | None = None) -> Plan:
    allowed = _apart_communication(tasks_of(graph), allowed)
    slots = list_schedule(graph, allowed, tiers if switches.priority else range(len(graph)))
    return synchronise(graph, slots, barriers=not switches.events)


def _apart_communication(tasks: Sequence[Task], allowed: Sequence[Lanes]) -> list[Lanes]:
    """All-reduces get a further lane, on which waiting for another rank holds up nothing else."""
    further = (max(map(max, allowed)) + 1,)
    return [further if task.communicates else lanes for task, lanes in zip(tasks, allowed, strict=True)]


def _oldest_fragment_first(graph: Graph) -> list[int]:
    """A stage hands one fragment on before it starts the next; what no other layer waits for comes last.

    By longest path alone it would advance all fragments in step, and hand them all on at once.
    """
    tasks = tasks_of(graph)
    last_tier = max(task.fragment or 0 for task in tasks) + 1
    awaited = [False] * len(tasks)
    for index in reversed(range(len(tasks))):
        awaited[index] = any(
            awaited[after] or tasks[after].site not in (None, tasks[index].site) for after in graph.succ[index]
        )
    return [(task.fragment or 0) if awaited[index] else last_tier for index, task in enumerate(tasks)]


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Give each item a stage, keeping their order, so that the costliest stage costs least."""

    def fill(limit: float) -> list[int]:
        assigned, stage, load = [], 0, 0.0
        for cost in costs:
            if load > 0 and load + cost > limit:
                stage, load = stage + 1, 0.0
            load += cost
            assigned.append(stage)
        return assigned

    low, high = 0.0, sum(costs) + 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if max(fill(middle), default=0) < stages else (middle, high)
    return fill(high)


def _end_us(slots: Sequence[Slot]) -> float:
    return max((slot.end_us for slot in slots), default=0.0)
