"""The operation graph: which operations must wait for which, derived from the bytes that each reads and writes."""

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
    """A strided set of bytes: within every `period` bytes, those from `start` to `stop`."""

    period: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Access:
    """A read or a write of the bytes from `start` to `stop` of a buffer."""

    buffer: int
    start: int
    stop: int
    writes: bool
    stripe: Stripe | None = None  # If set, only these bytes of the range are accessed.

    def conflicts_with(self, other: "Access") -> bool:
        """Return whether two accesses to one buffer may share a byte, and at least one of them writes."""
        if not ((self.writes or other.writes) and self.start < other.stop and other.start < self.stop):
            return False
        if self.stripe and other.stripe and self.stripe.period == other.stripe.period:
            return self.stripe.start < other.stripe.stop and other.stripe.start < self.stripe.stop
        return True

    def covers(self, other: "Access") -> bool:
        """Return whether this access includes every byte of `other`."""
        return self.start <= other.start and other.stop <= self.stop and self.stripe in (None, other.stripe)


@dataclass(frozen=True, slots=True)
class Task:
    """Everything that the planner knows about an operation."""

    label: str
    cost_us: float
    accesses: tuple[Access, ...] = ()
    allocates: tuple[int, ...] = ()  # The buffers that it creates.
    draws_random: bool = False
    site: int | None = None  # The position of its layer's call in the forward pass.
    fragment: int | None = None  # The micro-batch, or piece of the batch, that it works on.
    part: int | None = None  # Its index among the parts that a rewrite split one operation into.
    bound: Bound | None = None
    communicates: bool = False


def build_graph(tasks: Sequence[Task], kept: Iterable[int] = ()) -> Graph:
    """Return the graph of read-after-write, write-after-read and write-after-write dependencies between tasks.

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
            if access.writes:  # Later tasks depend on this write, and through it on what it overwrote.
                earlier[:] = [(other, past) for other, past in earlier if not access.covers(past)]
            earlier.append((index, access))
    graph.add_edges_from(edges)
    return graph


def tasks_of(graph: Graph) -> list[Task]:
    return [attributes["task"] for _, attributes in graph.nodes(data=True)]


def random_order(graph: Graph) -> list[tuple[int, int]]:
    """Return each pair of consecutive random operations. In another order they would draw different numbers."""
    return list(pairwise(index for index, task in enumerate(tasks_of(graph)) if task.draws_random))


def buffer_users(graph: Graph) -> dict[int, set[int]]:
    """Return the operations that access each buffer."""
    users: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks_of(graph)):
        for access in task.accesses:
            users[access.buffer].add(index)
    return users


def ancestor_bits(predecessors: Iterable[Iterable[int]]) -> list[int]:
    """Return a bit mask for each operation, with bit i set if it depends on operation i, directly or not."""
    ancestors: list[int] = []
    for direct in predecessors:
        mask = 0
        for dependency in direct:
            mask |= ancestors[dependency] | 1 << dependency
        ancestors.append(mask)
    return ancestors


def remaining_us(graph: Graph, costs_us: Sequence[float]) -> list[float]:
    """Return, for each operation, the longest path from its start to the end of the step."""
    remaining = [0.0] * len(graph)
    for index in reversed(range(len(graph))):
        remaining[index] = costs_us[index] + max(map(remaining.__getitem__, graph.successors(index)), default=0)
    return remaining


def critical_path(graph: Graph, costs_us: Sequence[float]) -> list[int]:
    """Return the chain of dependent operations that takes longest. No schedule can be shorter than it."""
    remaining = remaining_us(graph, costs_us)
    path: list[int] = []
    candidates: list[int] = list(graph)
    while candidates:
        path.append(max(candidates, key=remaining.__getitem__))
        candidates = list(graph.succ[path[-1]])
    return path
