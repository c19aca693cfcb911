"""Limiting how many micro-batches are under way at once, since each one holds its activations.

    two in flight    F0 ─ B0 ─── F2 ─ B2 ───
                       F1 ─ B1 ─── F3 ─ B3 ───

The limit is made of further edges in the graph, so every placement, and the race check, keeps to it.
"""

from collections import defaultdict

from .graph import Graph, tasks_of


def limit_in_flight(graph: Graph, most: int) -> Graph:
    """Micro-batch i starts once i − `most` has ended. Its first operation is the gate that the others wait for."""
    limited = graph.copy()
    members: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks_of(graph)):
        if task.fragment is not None:
            members[task.fragment].add(index)
    for number, own in members.items():
        gate, *others = sorted(one for one in own if own.isdisjoint(graph.pred[one]))
        # A fused kernel may hold work of two micro-batches, and an edge must not point back along the tape.
        earlier = {one for one in members.get(number - most, ()) if one < gate}
        if last := [one for one in earlier if earlier.isdisjoint(graph.succ[one])]:
            limited.add_edges_from([*((one, gate) for one in last), *((gate, one) for one in others)])
    return limited
