"""The ways to place an operation graph on lanes. Each is a pure function from a graph to a Plan."""

from collections import defaultdict
from collections.abc import Sequence

from .graph import Graph, critical_path, tasks_of
from .list_scheduling import list_schedule
from .plan import Plan, Slot, synchronise

# The critical path keeps its lane to itself unless sharing is predicted to gain more than this.
_SHARING_MUST_GAIN = 1.05
_MOST_CHOSEN_LANES = 12


def one_lane(graph: Graph) -> Plan:
    """Everything in recorded order."""
    return synchronise(graph, [Slot(operation, 0, 0.0, 0.0) for operation in range(len(graph))])


def around_critical_path(graph: Graph, lanes: int | None = None) -> Plan:
    """The critical path on an urgent lane 0, and the rest wherever it can start soonest."""
    if lanes == 1:
        return one_lane(graph)
    costs_us = [task.cost_us for task in tasks_of(graph)]
    critical = set(critical_path(graph, costs_us))
    if lanes is None:
        # Lanes beyond twice the average parallelism gain nothing, and each one costs memory.
        parallelism = sum(costs_us) / sum(costs_us[index] for index in critical)
        lanes = min(round(2 * parallelism) + 2, _MOST_CHOSEN_LANES)
    reserved, shared = (
        list_schedule(graph, [(0,) if index in critical else others for index in range(len(graph))])
        for others in (tuple(range(1, lanes)), tuple(range(lanes)))
    )
    slots = shared if _end_us(shared) * _SHARING_MUST_GAIN < _end_us(reserved) else reserved
    return synchronise(graph, slots, urgent_lanes=(0,))


def by_stage(graph: Graph, lanes: int) -> Plan:
    """Consecutive layers in stages of equal measured cost, and a lane a stage."""
    tasks = tasks_of(graph)
    site_costs_us: dict[int, float] = defaultdict(float)
    for task in tasks:
        if task.site is not None:
            site_costs_us[task.site] += task.cost_us
    sites = sorted(site_costs_us)
    stage_of = dict(zip(sites, balance([site_costs_us[site] for site in sites], lanes), strict=True))
    lane_of: list[int] = []
    for index, task in enumerate(tasks):
        if task.site is not None:
            lane_of.append(stage_of[task.site])
        else:  # An update belongs to no one layer; it follows the last gradient that it needs.
            layered = [before for before in graph.pred[index] if tasks[before].site is not None]
            lane_of.append(lane_of[max(layered)] if layered else 0)
    return synchronise(graph, list_schedule(graph, [(lane,) for lane in lane_of], _oldest_fragment_first(graph)))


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
