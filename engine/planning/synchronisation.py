"""Turn a choice of lanes into a Plan, by adding the waits between lanes and deciding when to free each buffer.

Each lane has a vector clock, which says how many operations of every lane have certainly ended:

    lane 0   stem [1,0] ── left [2,0] ──── add [3,1] ── head [4,1]
                 │ (1)                      ▲ (2)        (3)
    lane 1       └───────▶ right [1,1] ─────┘

1. `right` needs `stem`, which lane 1's clock does not cover. So it waits, and takes over `stem`'s clock.
2. `add` needs `left`, which is on its own lane, and `right`, for which it waits.
3. PyTorch's allocator reuses a block only on the stream that allocated it. So `left`'s result is freed on lane 0, at
   the first launch whose clock covers all its users.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .graph import Graph, buffer_users, tasks_of
from .plan import Launch, Plan, Slot, VectorClocks

# A lane may add a wait only in order to free memory. It does so if that frees this share of all the step's allocations,
_RECLAIM_BYTES_SHARE = 0.01
# and the buffers' users should have ended this share of the step ago, so that the wait seldom stalls the lane.
_RECLAIM_AGE_SHARE = 0.03


def synchronise(
    graph: Graph, slots: Sequence[Slot], urgent_lanes: tuple[int, ...] = (), barriers: bool = False
) -> Plan:
    """Return a Plan with the fewest waits that keep every dependency, which frees each buffer as soon as is safe.

    With `barriers`, whenever one lane needs another, every lane waits for everything that was issued so far.
    """
    # Renumber the lanes so that only lane 0 can be empty.
    renumbered = {lane: number for number, lane in enumerate(sorted({0, *(slot.lane for slot in slots)}))}
    slots = [Slot(slot.operation, renumbered[slot.lane], slot.start_us, slot.end_us) for slot in slots]
    tasks = tasks_of(graph)
    position_of = {slot.operation: position for position, slot in enumerate(slots)}
    clocks = VectorClocks(len(renumbered))
    buffers = _BufferLifetimes(graph, slots, position_of, clocks)

    def wait_for(lane: int, operations: Iterable[int]) -> list[int]:
        """Make `lane` wait for `operations`, and return those that need a wait. Later ones may imply earlier ones."""
        waits = []
        for other in sorted(operations, key=position_of.__getitem__, reverse=True):
            if not clocks.has_ended(lane, other):
                clocks.wait(lane, other)
                waits.append(other)
        return waits

    launches = []
    last_on_lane: dict[int, int] = {}
    barrier: list[int] = []
    for slot in slots:
        lane, operation = slot.lane, slot.operation
        allocates = tasks[operation].allocates
        waits = wait_for(lane, barrier) if barrier else []
        if barriers and not clocks.have_all_ended(lane, graph.pred[operation]):
            barrier = list(last_on_lane.values())
            waits += wait_for(lane, barrier)
        waits += wait_for(lane, graph.predecessors(operation))
        if allocates and not barriers:
            waits += wait_for(lane, buffers.users_worth_waiting_for(slot))
        launches.append(Launch(operation, lane, tuple(waits), buffers.take_freeable(lane, waited=bool(waits))))
        clocks.run(lane, operation)
        last_on_lane[lane] = operation
        buffers.record_launch(slot, allocates)
    return Plan(tuple(launches), len(renumbered), urgent_lanes)


class _BufferLifetimes:
    """Tracks which of a step's temporary buffers each lane may free.

    PyTorch's allocator reuses a freed block only on the stream that allocated it. So a buffer is freed on that lane,
    once the lane's clock shows that every user has ended. A buffer is *dead* once its last user has been issued.
    """

    def __init__(self, graph: Graph, slots: Sequence[Slot], position_of: dict[int, int], clocks: VectorClocks) -> None:
        self._clocks = clocks
        self._users = buffer_users(graph)
        self._size_bytes = {
            access.buffer: access.stop
            for task in tasks_of(graph)
            for access in task.accesses
            if access.buffer in task.allocates and access.buffer not in graph.graph["kept"]
        }
        self._last_user: dict[int, int] = {}
        self._dead_after: dict[int, list[int]] = defaultdict(list)  # By last user.
        self._unused_from_us: dict[int, float] = {}
        for buffer in self._size_bytes:
            users = self._users[buffer]
            self._last_user[buffer] = max(users, key=position_of.__getitem__)
            self._dead_after[self._last_user[buffer]].append(buffer)
            self._unused_from_us[buffer] = max(slots[position_of[user]].end_us for user in users)
        self._min_reclaim_bytes = _RECLAIM_BYTES_SHARE * sum(self._size_bytes.values())
        self._min_age_us = _RECLAIM_AGE_SHARE * max((slot.end_us for slot in slots), default=0)

        self._allocating_lane: dict[int, int] = {}
        self._dead: dict[int, set[int]] = defaultdict(set)  # By allocating lane; not freed yet.
        self._newly_dead: dict[int, set[int]] = defaultdict(set)  # Those that died since that lane's last launch.

    def users_worth_waiting_for(self, slot: Slot) -> set[int]:
        """Return the users of the lane's long-dead buffers, if waiting for them would free enough memory."""
        cutoff_us = slot.start_us - self._min_age_us
        stale = [buffer for buffer in self._dead[slot.lane] if self._unused_from_us[buffer] <= cutoff_us]
        if sum(map(self._size_bytes.__getitem__, stale)) <= self._min_reclaim_bytes:
            return set()
        return {user for buffer in stale for user in self._users[buffer]}

    def take_freeable(self, lane: int, *, waited: bool) -> tuple[int, ...]:
        """Return the buffers that `lane` can free now, and stop tracking them."""
        # Without a new wait the lane knows no more than before, so older buffers are still not safe to free.
        candidates = self._dead[lane] if waited else self._newly_dead[lane]
        freeable = {
            buffer
            for buffer in candidates
            if self._clocks.has_ended(lane, self._last_user[buffer])  # A quick test that most buffers fail.
            and self._clocks.have_all_ended(lane, self._users[buffer])
        }
        self._newly_dead[lane].clear()
        self._dead[lane] -= freeable
        return tuple(sorted(freeable))

    def record_launch(self, slot: Slot, allocates: Iterable[int]) -> None:
        self._allocating_lane.update(dict.fromkeys(allocates, slot.lane))
        for buffer in self._dead_after[slot.operation]:
            lane = self._allocating_lane[buffer]
            self._dead[lane].add(buffer)
            self._newly_dead[lane].add(buffer)
