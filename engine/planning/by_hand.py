"""From a plan that a person wrote to a Plan. Its waits are taken as given, so the race checker may refuse it."""

from dataclasses import replace
from itertools import pairwise

import networkx as nx

from ..errors import DeadlockError
from ..spec.hand_plan import HandPlan, Wait
from .graph import Graph
from .placement import ALL_ON, Switches
from .plan import Launch, Plan


def as_written(graph: Graph, written: HandPlan, *, switches: Switches = ALL_ON) -> Plan:
    """Raises DeadlockError if its lanes would wait for each other for ever. It frees nothing before the step ends."""
    written.require_operations(len(graph))
    lane_of = {operation: lane for lane, operations in enumerate(written.lanes) for operation in operations}
    order = nx.lexicographical_topological_sort(_precedence(written))
    launches = tuple(Launch(operation, lane_of[operation], written.awaited_by(operation)) for operation in order)
    return Plan(launches, max(lane_of.values()) + 1)


def with_needed_waits(graph: Graph, written: HandPlan) -> HandPlan:
    """The same lanes, with the fewest waits that keep every dependency. Raises DeadlockError if none can."""
    written.require_operations(len(graph))
    every = replace(written, waits=frozenset(Wait(after, before) for before, after in graph.edges))
    needed = set(nx.transitive_reduction(_precedence(every)).edges) - _neighbours(written)
    return replace(written, waits=frozenset(Wait(after, before) for before, after in needed))


def written_form(plan: Plan) -> HandPlan:
    return HandPlan(
        tuple(tuple(x.operation for x in plan.launches if x.lane == lane) for lane in range(plan.lanes)),
        frozenset(Wait(launch.operation, other) for launch in plan.launches for other in launch.waits),
    )


def _neighbours(written: HandPlan) -> set[tuple[int, int]]:
    return {pair for lane in written.lanes for pair in pairwise(lane)}


def _precedence(written: HandPlan) -> Graph:
    """An edge from each operation to those that cannot start until it ends."""
    precedence: Graph = nx.DiGraph()
    precedence.add_nodes_from(operation for lane in written.lanes for operation in lane)
    precedence.add_edges_from((wait.awaited, wait.operation) for wait in sorted(written.waits))
    for lane in written.lanes:
        precedence.add_edges_from(pairwise(lane))
    if not nx.is_directed_acyclic_graph(precedence):
        raise _deadlock(written, precedence)
    return precedence


def _deadlock(written: HandPlan, precedence: Graph) -> DeadlockError:
    """Follows one cycle, and tells a stretch along one lane in one clause."""
    start, following, *_ = nx.find_cycle(precedence)[0]
    stuck = nx.shortest_path(precedence, following, start)[
        ::-1
    ]  # Each is held up by the next, and the last by the first.
    place = {operation: (lane, at) for lane, ops in enumerate(written.lanes) for at, operation in enumerate(ops)}

    def queued(operation: int, other: int) -> bool:
        return place[operation][0] == place[other][0] and place[other] < place[operation]

    around = zip([stuck[-1], *stuck], stuck, [*stuck[1:], stuck[0]], strict=False)
    cycle = [own for before, own, after in around if not (queued(before, own) and queued(own, after))]
    clauses = [
        f"{own} is behind {other} on lane {place[own][0]}" if queued(own, other) else f"{own} waits for {other}"
        for own, other in pairwise([*cycle, cycle[0]])
    ]
    return DeadlockError(f"Deadlock: operation {', and '.join(clauses)}. None of them can ever start.", tuple(cycle))
