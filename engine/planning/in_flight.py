"""Limiting how many micro-batches are under way at once, since each one holds its activations.

    two in flight    F0 B0 ── F2 B2 ──
                        F1 ── B1 F3 ── B3

The limit is made of further edges in the graph, so every placement, and the race check, keeps to it.
"""

from collections import defaultdict

from .graph import Graph, tasks_of


def limit_in_flight(graph: Graph, most: int, *, staggered: bool = True) -> Graph:
    """Micro-batch i starts once i − `most` has ended.

    If `staggered`, it also waits for the forward pass of i − `most` + 1, so that not all go forward at once.
    """
    tasks, limited = tasks_of(graph), graph.copy()
    members: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks):
        if task.fragment is not None:
            members[task.fragment].add(index)

    def last_of(operations: set[int]) -> list[int]:
        return [one for one in operations if operations.isdisjoint(graph.succ[one])]

    for number, own in sorted(members.items()):
        gate, *others = sorted(one for one in own if own.isdisjoint(graph.pred[one]))
        before = last_of(members.get(number - most, set()))
        if staggered and most > 1:
            before += last_of({one for one in members.get(number - most + 1, ()) if not tasks[one].backward})
        # A fused kernel may hold work of two micro-batches, and an edge must not point back along the tape.
        if before := [one for one in before if one < gate]:
            limited.add_edges_from([*((one, gate) for one in before), *((gate, one) for one in others)])
    return limited
