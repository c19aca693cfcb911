"""Rebuild a saved result's operation graph, and find its critical path and the layers on that path."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx

from ..planning.graph import Graph, Task, critical_path
from ..runs.run import OperationNode


@dataclass(frozen=True)
class CriticalPath:
    operations: tuple[int, ...]
    span_us: float  # Its length: no schedule of this tape can be shorter.
    work_us: float  # The sum of all operations' costs.
    layers_us: dict[str, float]  # Each layer's time on the path, largest first.

    @property
    def parallelism(self) -> float:
        """The average number of operations that could run at once."""
        return self.work_us / self.span_us if self.span_us else 1.0


def graph_of(operations: Sequence[OperationNode]) -> Graph:
    """Return the dependency graph of saved operations. Its tasks have costs, but no memory accesses."""
    graph: Graph = nx.DiGraph(kept=frozenset())
    for index, node in enumerate(operations):
        graph.add_node(index, task=Task(node.name, node.cost_us, site=node.site, fragment=node.fragment))
    graph.add_edges_from((dependency, index) for index, node in enumerate(operations) for dependency in node.after)
    return graph


def critical_path_of(operations: Sequence[OperationNode]) -> CriticalPath:
    costs_us = [node.cost_us for node in operations]
    path = critical_path(graph_of(operations), costs_us)
    layers_us: dict[str, float] = defaultdict(float)
    for index in path:
        layers_us[operations[index].layer] += costs_us[index]
    largest_first = dict(sorted(layers_us.items(), key=lambda item: -item[1]))
    return CriticalPath(tuple(path), sum(layers_us.values()), sum(costs_us), largest_first)
