"""A Plan, and how the waits and frees follow from a choice of lanes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from .graph import Graph, buffer_users, tasks_of

# A lane adds a wait only to get memory back when that returns this share of all that the step
# allocates, and the users should have ended this share of the step ago. So the wait seldom stalls it.
_RECLAIM_BYTES_SHARE = 0.01
_RECLAIM_AGE_SHARE = 0.03


@dataclass(frozen=True, slots=True)
class Launch:
    """On `lane`: wait for some operations, give back some buffers, then run `operation`."""

    operation: int
    lane: int
    waits: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]  # In the order that they are issued.
    lanes: int
    urgent_lanes: tuple[int, ...] = ()
    processes: bool = False  # On a CPU, its lanes share so little that each can be a process.
    sm_share: float | None = None  # On a GPU, lane 0 has this share of the SMs, and the others have the rest.


@dataclass(frozen=True, slots=True)
class Slot:
    """Where, and by prediction when, an operation runs."""

    operation: int
    lane: int
    start_us: float
    end_us: float


class Clocks:
    """A vector clock a lane: for each lane, how many of its operations are known to have ended."""

    def __init__(self, lanes: int) -> None:
        self._now = [[0] * lanes for _ in range(lanes)]
        self.after: dict[int, tuple[int, ...]] = {}
        self.lane_of: dict[int, int] = {}

    def covers(self, lane: int, operation: int) -> bool:
        """Has `operation` certainly ended before the next launch on `lane`?"""
        home = self.lane_of.get(operation)
        return home is not None and self._now[lane][home] >= self.after[operation][home]

    def covers_all(self, lane: int, operations: Iterable[int]) -> bool:
        """They must all have been issued."""
        now, after, lane_of = self._now[lane], self.after, self.lane_of
        return all(now[lane_of[other]] >= after[other][lane_of[other]] for other in operations)

    def wait(self, lane: int, operation: int) -> None:
        self._now[lane] = list(map(max, self._now[lane], self.after[operation]))

    def run(self, lane: int, operation: int) -> None:
        self._now[lane][lane] += 1
        self.after[operation] = tuple(self._now[lane])
        self.lane_of[operation] = lane


def timed_slots(graph: Graph, lanes_by_operation: Iterable[tuple[int, int]]) -> list[Slot]:
    """When each operation would run, issued in this order on these lanes."""
    tasks, slots = tasks_of(graph), dict[int, Slot]()
    free_us: dict[int, float] = defaultdict(float)
    for operation, lane in lanes_by_operation:
        start_us = max([free_us[lane], *(slots[before].end_us for before in graph.pred[operation])])
        free_us[lane] = start_us + tasks[operation].cost_us
        slots[operation] = Slot(operation, lane, start_us, free_us[lane])
    return list(slots.values())


def one_at_a_time(plan: Plan) -> Plan:
    """The same lanes, with each launch waiting for the one before, so that nothing overlaps."""
    launches = [
        replace(launch, waits=(before.operation,) if before.lane != launch.lane else ())
        for before, launch in pairwise(plan.launches)
    ]
    return replace(plan, launches=(*plan.launches[:1], *launches))


def synchronise(
    graph: Graph, slots: Sequence[Slot], urgent_lanes: tuple[int, ...] = (), barriers: bool = False
) -> Plan:
    """Add the fewest waits that keep every dependency, and free each buffer as soon as is safe.

    PyTorch's allocator hands a freed block only to the stream that allocated it. So a buffer is
    freed on that lane, once the lane's clock covers every user.

    With `barriers`, wherever one lane needs another, every lane waits for all that was issued so far.
    """
    number = {lane: n for n, lane in enumerate(sorted({0, *(slot.lane for slot in slots)}))}  # None stays empty.
    slots, lanes = [Slot(s.operation, number[s.lane], s.start_us, s.end_us) for s in slots], len(number)
    tasks, users, clocks = tasks_of(graph), buffer_users(graph), Clocks(lanes)
    issued = {slot.operation: position for position, slot in enumerate(slots)}
    size = {
        access.buffer: access.stop
        for task in tasks
        for access in task.accesses
        if access.buffer in task.allocates and access.buffer not in graph.graph["kept"]
    }
    last_used: dict[int, list[int]] = defaultdict(list)
    last_user = {buffer: max(users[buffer], key=issued.__getitem__) for buffer in size}
    for buffer, user in last_user.items():
        last_used[issued[user]].append(buffer)
    idle_from_us = {buffer: max(slots[issued[user]].end_us for user in users[buffer]) for buffer in size}
    worth_bytes = _RECLAIM_BYTES_SHARE * sum(size.values())
    age_us = _RECLAIM_AGE_SHARE * max((slot.end_us for slot in slots), default=0)

    def wait_for(lane: int, operations: Iterable[int]) -> list[int]:
        waits = []
        for other in sorted(operations, key=issued.__getitem__, reverse=True):
            if not clocks.covers(lane, other):
                clocks.wait(lane, other)
                waits.append(other)
        return waits

    launches = []
    home: dict[int, int] = {}
    spent: list[set[int]] = [set() for _ in range(lanes)]
    unseen: list[set[int]] = [set() for _ in range(lanes)]  # Those spent since the lane's last launch.
    newest: dict[int, int] = {}  # Each lane's last operation so far.
    barrier: list[int] = []
    for position, slot in enumerate(slots):
        lane, operation = slot.lane, slot.operation
        waits = wait_for(lane, barrier) if barrier else []
        if barriers and not clocks.covers_all(lane, graph.pred[operation]):
            barrier = list(newest.values())
            waits += wait_for(lane, barrier)
        waits += wait_for(lane, graph.predecessors(operation))
        newest[lane] = operation
        long_ago_us = slot.start_us - age_us
        stale = [buffer for buffer in spent[lane] if idle_from_us[buffer] <= long_ago_us]
        if not barriers and tasks[operation].allocates and sum(map(size.__getitem__, stale)) > worth_bytes:
            waits += wait_for(lane, {user for buffer in stale for user in users[buffer]})
        # Only a wait can cover what the lane's clock did not cover before.
        candidates = spent[lane] if waits else unseen[lane]
        frees = {b for b in candidates if clocks.covers(lane, last_user[b]) and clocks.covers_all(lane, users[b])}
        unseen[lane].clear()
        spent[lane] -= frees
        launches.append(Launch(operation, lane, tuple(waits), tuple(sorted(frees))))
        clocks.run(lane, operation)
        home.update(dict.fromkeys(tasks[operation].allocates, lane))
        for buffer in last_used[position]:
            spent[home[buffer]].add(buffer)
            unseen[home[buffer]].add(buffer)
    return Plan(tuple(launches), lanes, urgent_lanes)
