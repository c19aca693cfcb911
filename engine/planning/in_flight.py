"""Limit how many micro-batches are in flight at once, since each one holds its activations.

    two in flight    F0 ─ B0 ─── F2 ─ B2 ───
                       F1 ─ B1 ─── F3 ─ B3 ───

The limit is expressed as extra edges in the graph, so every placement respects it.
"""

from collections import defaultdict

from .graph import Graph, tasks_of


def limit_in_flight(graph: Graph, limit: int) -> Graph:
    """Return a copy of `graph` in which micro-batch i starts only after micro-batch i − `limit` has ended.

    A micro-batch's first operation acts as a gate: it waits for the earlier micro-batch, and the rest wait for it.
    """
    limited = graph.copy()
    micro_batches: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks_of(graph)):
        if task.fragment is not None:
            micro_batches[task.fragment].add(index)
    for number, operations in micro_batches.items():
        gate, *other_roots = sorted(index for index in operations if operations.isdisjoint(graph.pred[index]))
        # A fused kernel may hold work of two micro-batches, and an edge must not point backwards along the tape.
        earlier = {index for index in micro_batches.get(number - limit, ()) if index < gate}
        earlier_leaves = [index for index in earlier if earlier.isdisjoint(graph.succ[index])]
        if earlier_leaves:
            limited.add_edges_from((leaf, gate) for leaf in earlier_leaves)
            limited.add_edges_from((gate, root) for root in other_roots)
    return limited
