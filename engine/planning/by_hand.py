"""Convert a hand-written plan to a Plan. Its waits are taken as given, so the race checker may reject the result."""

from dataclasses import replace
from itertools import pairwise

import networkx as nx

from ..errors import DeadlockError
from ..spec.hand_plan import HandPlan, Wait
from .graph import Graph
from .placement import ALL_ON, Switches
from .plan import Launch, Plan


def as_written(graph: Graph, written: HandPlan, *, switches: Switches = ALL_ON) -> Plan:
    """Return the Plan that `written` describes. It frees no buffer before the step ends.

    Raises DeadlockError if its lanes would wait for each other forever.
    """
    written.require_operations(len(graph))
    lane_of = {operation: lane for lane, operations in enumerate(written.lanes) for operation in operations}
    order = nx.lexicographical_topological_sort(_precedence_graph(written))
    launches = tuple(Launch(operation, lane_of[operation], written.awaited_by(operation)) for operation in order)
    return Plan(launches, lanes=max(lane_of.values()) + 1)


def with_needed_waits(graph: Graph, written: HandPlan) -> HandPlan:
    """Return the same lanes with the fewest waits that keep every dependency. Raises DeadlockError if none can."""
    written.require_operations(len(graph))
    with_all_waits = replace(written, waits=frozenset(Wait(after, before) for before, after in graph.edges))
    essential_edges = set(nx.transitive_reduction(_precedence_graph(with_all_waits)).edges)
    implied_by_lane_order = {pair for lane in written.lanes for pair in pairwise(lane)}
    needed = essential_edges - implied_by_lane_order
    return replace(written, waits=frozenset(Wait(after, before) for before, after in needed))


def written_form(plan: Plan) -> HandPlan:
    """Return the HandPlan with the same lanes and waits as `plan`."""
    lanes = [tuple(launch.operation for launch in plan.launches if launch.lane == lane) for lane in range(plan.lanes)]
    waits = frozenset(Wait(launch.operation, other) for launch in plan.launches for other in launch.waits)
    return HandPlan(tuple(lanes), waits)


def _precedence_graph(written: HandPlan) -> Graph:
    """Return a graph with an edge from each operation to those that cannot start until it ends."""
    precedence: Graph = nx.DiGraph()
    precedence.add_nodes_from(operation for lane in written.lanes for operation in lane)
    precedence.add_edges_from((wait.awaited, wait.operation) for wait in sorted(written.waits))
    for lane in written.lanes:
        precedence.add_edges_from(pairwise(lane))
    if not nx.is_directed_acyclic_graph(precedence):
        raise _deadlock_error(written, precedence)
    return precedence


def _deadlock_error(written: HandPlan, precedence: Graph) -> DeadlockError:
    """Return an error that describes one cycle. Consecutive operations on one lane share a single clause."""
    source, target, *_ = nx.find_cycle(precedence)[0]
    # Each of these is blocked by the next, and the last by the first.
    blocked = list(reversed(nx.shortest_path(precedence, target, source)))
    lane_of = {operation: lane for lane, operations in enumerate(written.lanes) for operation in operations}
    position_of = {operation: position for lane in written.lanes for position, operation in enumerate(lane)}

    def is_behind(operation: int, other: int) -> bool:
        return lane_of[operation] == lane_of[other] and position_of[other] < position_of[operation]

    cycle = []
    for index, operation in enumerate(blocked):
        waiter, awaited = blocked[index - 1], blocked[(index + 1) % len(blocked)]
        if not (is_behind(waiter, operation) and is_behind(operation, awaited)):
            cycle.append(operation)
    clauses = []
    for operation, awaited in pairwise([*cycle, cycle[0]]):
        if is_behind(operation, awaited):
            clauses.append(f"{operation} is behind {awaited} on lane {lane_of[operation]}")
        else:
            clauses.append(f"{operation} waits for {awaited}")
    return DeadlockError(f"Deadlock: operation {', and '.join(clauses)}. None of them can ever start.", tuple(cycle))
