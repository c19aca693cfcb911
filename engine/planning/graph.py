"""The operation graph: which operations must wait for which, from the bytes that each one touches."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import networkx as nx

from ..runs.run import Bound

# Nodes are positions on the tape, so their order is topological. Each holds its Task under "task".
Graph: TypeAlias = "nx.DiGraph[int]"


class Stripe(NamedTuple):
    """Of every `period` bytes, those from `start` to `stop`."""

    period: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Access:
    buffer: int
    start: int
    stop: int
    writes: bool
    stripe: Stripe | None = None  # If set, it touches only these bytes of its range.

    def conflicts_with(self, other: "Access") -> bool:
        if not ((self.writes or other.writes) and self.start < other.stop and other.start < self.stop):
            return False
        ours, theirs = self.stripe, other.stripe
        return not (ours and theirs and ours.period == theirs.period) or (
            ours.start < theirs.stop and theirs.start < ours.stop
        )

    def covers(self, other: "Access") -> bool:
        return self.start <= other.start and other.stop <= self.stop and self.stripe in (None, other.stripe)


@dataclass(frozen=True, slots=True)
class Task:
    """All that planning knows of an operation."""

    label: str
    cost_us: float
    accesses: tuple[Access, ...] = ()
    allocates: tuple[int, ...] = ()
    draws_random: bool = False
    site: int | None = None  # Where in the forward pass its layer was called.
    fragment: int | None = None
    part: int | None = None  # Its number among the pieces that a rewrite cut one operation into.
    bound: Bound | None = None
    communicates: bool = False


def build_graph(tasks: Sequence[Task], kept: Iterable[int] = ()) -> Graph:
    """Join tasks by read-after-write, write-after-read and write-after-write.

    `kept` names the buffers that outlive the step, which a plan must not free.
    """
    graph: Graph = nx.DiGraph(kept=frozenset(kept))
    history: dict[int, list[tuple[int, Access]]] = defaultdict(list)
    edges: list[tuple[int, int]] = []
    for index, task in enumerate(tasks):
        graph.add_node(index, task=task)
        for access in task.accesses:
            earlier = history[access.buffer]
            edges += [(other, index) for other, past in earlier if other != index and past.conflicts_with(access)]
            if access.writes:
                earlier[:] = [(other, past) for other, past in earlier if not access.covers(past)]
            earlier.append((index, access))
    graph.add_edges_from(edges)
    return graph


def tasks_of(graph: Graph) -> list[Task]:
    return [attributes["task"] for _, attributes in graph.nodes(data=True)]


def random_order(graph: Graph) -> list[tuple[int, int]]:
    """Neighbouring random operations. Issued in another order, they would draw other numbers."""
    return list(pairwise(index for index, task in enumerate(tasks_of(graph)) if task.draws_random))


def buffer_users(graph: Graph) -> dict[int, set[int]]:
    users: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks_of(graph)):
        for access in task.accesses:
            users[access.buffer].add(index)
    return users


def ancestor_bits(predecessors: Iterable[Iterable[int]]) -> list[int]:
    """For each operation in turn, a number with a bit set for each one that it depends on, however indirectly."""
    ancestors: list[int] = []
    for direct in predecessors:
        ancestors.append(0)
        for before in direct:
            ancestors[-1] |= ancestors[before] | 1 << before
    return ancestors


def remaining_us(graph: Graph, costs_us: Sequence[float]) -> list[float]:
    """For each operation, the longest path from its start to the end of the step."""
    remaining = [0.0] * len(graph)
    for index in reversed(range(len(graph))):
        remaining[index] = costs_us[index] + max(map(remaining.__getitem__, graph.successors(index)), default=0)
    return remaining


def critical_path(graph: Graph, costs_us: Sequence[float]) -> list[int]:
    """The chain of dependent operations that takes longest. No schedule can beat its length."""
    remaining = remaining_us(graph, costs_us)
    path: list[int] = []
    choices: list[int] = list(graph)
    while choices:
        path.append(max(choices, key=remaining.__getitem__))
        choices = list(graph.succ[path[-1]])
    return path
