"""A Plan says on which lane each operation runs, what it waits for, and when each buffer is freed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from .graph import Graph, tasks_of


@dataclass(frozen=True, slots=True)
class Launch:
    """On `lane`: wait for the operations in `waits`, free the buffers in `frees`, then run `operation`."""

    operation: int
    lane: int
    waits: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """A step's launches. A lane is a CUDA stream on a GPU, and a thread or a process on a CPU."""

    launches: tuple[Launch, ...]  # In the order in which they are issued.
    lanes: int
    urgent_lanes: tuple[int, ...] = ()  # On a GPU, these get high-priority streams.
    processes: bool = False  # On a CPU, the lanes share so little that each can be a process.
    sm_share: float | None = None  # On a GPU, lane 0 has this share of the SMs, and the other lanes have the rest.


@dataclass(frozen=True, slots=True)
class Slot:
    """The lane on which an operation runs, and its predicted start and end."""

    operation: int
    lane: int
    start_us: float
    end_us: float


class VectorClocks:
    """Tracks what each lane knows to have ended, as a plan's launches are issued.

    A lane's clock holds, for every lane, how many of that lane's operations have certainly ended.
    """

    def __init__(self, lanes: int) -> None:
        self._clocks = [[0] * lanes for _ in range(lanes)]
        self.after: dict[int, tuple[int, ...]] = {}  # For each issued operation, its lane's clock once it has ended.
        self.lane_of: dict[int, int] = {}

    def has_ended(self, lane: int, operation: int) -> bool:
        """Return whether `operation` has certainly ended before the next launch on `lane`."""
        its_lane = self.lane_of.get(operation)
        return its_lane is not None and self._clocks[lane][its_lane] >= self.after[operation][its_lane]

    def have_all_ended(self, lane: int, operations: Iterable[int]) -> bool:
        """Return whether `has_ended` holds for all `operations`, which must all have been issued."""
        clock, after, lane_of = self._clocks[lane], self.after, self.lane_of
        return all(clock[lane_of[other]] >= after[other][lane_of[other]] for other in operations)

    def wait(self, lane: int, operation: int) -> None:
        """Record that `lane` waits for `operation`, and so for everything that `operation` came after."""
        self._clocks[lane] = list(map(max, self._clocks[lane], self.after[operation]))

    def run(self, lane: int, operation: int) -> None:
        """Record that `operation` is issued on `lane`."""
        self._clocks[lane][lane] += 1
        self.after[operation] = tuple(self._clocks[lane])
        self.lane_of[operation] = lane


def timed_slots(graph: Graph, lanes_by_operation: Iterable[tuple[int, int]]) -> list[Slot]:
    """Predict when each operation would run, given (operation, lane) pairs in launch order."""
    tasks = tasks_of(graph)
    slots: dict[int, Slot] = {}
    lane_free_us: dict[int, float] = defaultdict(float)
    for operation, lane in lanes_by_operation:
        start_us = max([lane_free_us[lane], *(slots[dependency].end_us for dependency in graph.pred[operation])])
        lane_free_us[lane] = start_us + tasks[operation].cost_us
        slots[operation] = Slot(operation, lane, start_us, lane_free_us[lane])
    return list(slots.values())


def one_at_a_time(plan: Plan) -> Plan:
    """Return a plan with the same lanes in which each launch waits for the previous one, so that nothing overlaps."""
    launches = [
        replace(launch, waits=(previous.operation,) if previous.lane != launch.lane else ())
        for previous, launch in pairwise(plan.launches)
    ]
    return replace(plan, launches=(*plan.launches[:1], *launches))
