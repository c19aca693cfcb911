"""List scheduling: whenever a lane becomes free, give it the ready operation with the longest remaining path."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .graph import Graph, random_order, remaining_us, tasks_of
from .plan import Slot

# The latency of waiting for an operation on another lane, after that operation has ended.
CROSS_LANE_US = 2.0


@dataclass
class _ReadyQueue:
    """The operations that may use the same lanes, and whose dependencies have all been placed. Both lists are heaps."""

    lanes: tuple[int, ...]
    pending: list[tuple[float, int]] = field(default_factory=list)  # (when its inputs are ready, operation)
    ready: list[tuple[int, float, int]] = field(default_factory=list)  # (tier, −remaining path, operation)

    def next_start_us(self, lane_free_us: Sequence[float]) -> float:
        """Return the earliest time at which one of these operations could start."""
        free_us = min(map(lane_free_us.__getitem__, self.lanes))
        return free_us if self.ready else max(free_us, self.pending[0][0])


def list_schedule(graph: Graph, allowed: Sequence[tuple[int, ...]], tiers: Sequence[int] | None = None) -> list[Slot]:
    """Place each operation on one of its `allowed` lanes, and return the slots in a valid launch order.

    Among the ready operations, those in a lower tier go first, whatever their remaining path.
    """
    costs_us = [task.cost_us for task in tasks_of(graph)]
    remaining_path_us = remaining_us(graph, costs_us)
    predecessors = [tuple(graph.predecessors(index)) for index in graph]
    successors = [list(graph.successors(index)) for index in graph]
    unplaced_dependencies = [len(dependencies) for dependencies in predecessors]
    for first, second in random_order(graph):
        successors[first].append(second)
        unplaced_dependencies[second] += 1

    queues = {lanes: _ReadyQueue(lanes) for lanes in sorted(set(allowed))}
    lane_count = max((max(lanes) for lanes in queues), default=0) + 1
    lane_free_us = [0.0] * lane_count
    last_on_lane: list[int | None] = [None] * lane_count
    slots: dict[int, Slot] = {}

    def enqueue(operation: int) -> None:
        ready_us = max([slots[dependency].end_us for dependency in predecessors[operation]], default=0.0)
        heapq.heappush(queues[allowed[operation]].pending, (ready_us, operation))

    def choose_lane(operation: int) -> tuple[int, float]:
        """Return the lane on which `operation` can start soonest, and its start there."""
        dependencies = predecessors[operation]
        input_lane, ready_there_us, ready_elsewhere_us = _ready_times([slots[index] for index in dependencies])
        # Kernels slow down when they share the GPU, so a lane that only just becomes free is a risk, unless its last
        # operation is a dependency anyway. Hence the order: (start, is that a risk, when it is free, lane).
        best = (math.inf, True, math.inf, 0)
        for lane in allowed[operation]:
            free_us = lane_free_us[lane]
            if free_us <= best[0]:
                ready_us = ready_there_us if lane == input_lane else ready_elsewhere_us
                best = min(best, (max(ready_us, free_us), last_on_lane[lane] not in dependencies, free_us, lane))
        start_us, _, _, lane = best
        return lane, start_us

    for operation, count in enumerate(unplaced_dependencies):
        if count == 0:
            enqueue(operation)
    while len(slots) < len(graph):
        now_us, lanes = min(
            (queue.next_start_us(lane_free_us), queue.lanes)
            for queue in queues.values()
            if queue.ready or queue.pending
        )
        queue = queues[lanes]
        while queue.pending and queue.pending[0][0] <= now_us:
            _, operation = heapq.heappop(queue.pending)
            heapq.heappush(queue.ready, (tiers[operation] if tiers else 0, -remaining_path_us[operation], operation))
        _, _, operation = heapq.heappop(queue.ready)
        lane, start_us = choose_lane(operation)
        lane_free_us[lane] = start_us + costs_us[operation]
        last_on_lane[lane] = operation
        slots[operation] = Slot(operation, lane, start_us, lane_free_us[lane])
        for successor in successors[operation]:
            unplaced_dependencies[successor] -= 1
            if unplaced_dependencies[successor] == 0:
                enqueue(successor)
    return list(slots.values())


def _ready_times(dependencies: Sequence[Slot]) -> tuple[int | None, float, float]:
    """Return the lane of the dependency that ends last, when the inputs are ready there, and when on any other lane.

    Only on that lane can an operation start without paying the cross-lane latency for its last dependency.
    """
    if not dependencies:
        return None, 0.0, 0.0
    lane_ends_us: dict[int, float] = {}
    for slot in dependencies:
        lane_ends_us[slot.lane] = max(lane_ends_us.get(slot.lane, 0.0), slot.end_us)
    *earlier, (last_end_us, last_lane) = sorted((end_us, lane) for lane, end_us in lane_ends_us.items())
    ready_there_us = max(last_end_us, earlier[-1][0] + CROSS_LANE_US) if earlier else last_end_us
    return last_lane, ready_there_us, last_end_us + CROSS_LANE_US
