"""The race checker. It relies on the tasks' accesses and the Plan, not on the graph's edges or the planner."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from ..errors import RaceError
from .graph import Access, Graph, buffer_users, random_order, tasks_of
from .plan import Plan, VectorClocks


@dataclass(frozen=True)
class Race:
    """Two operations access the same bytes, but nothing makes the second wait for the first as it did on the tape."""

    first: int
    second: int
    first_lane: int
    second_lane: int
    buffer: int
    first_writes: bool
    second_writes: bool


def check_races(graph: Graph, plan: Plan) -> None:
    """Raise RaceError unless every conflict and every reuse of memory is ordered as on the tape."""
    tasks = tasks_of(graph)
    position_of = {launch.operation: position for position, launch in enumerate(plan.launches)}
    if sorted(launch.operation for launch in plan.launches) != list(range(len(tasks))):
        raise RaceError(f"The plan must launch each of {len(tasks)} operations once, and does not.")
    for first, second in random_order(graph):
        if position_of[first] > position_of[second]:
            raise RaceError(f"{tasks[second].label} would draw random numbers before {tasks[first].label}.")
    for race in races_in(graph, plan):
        raise RaceError(
            f"{tasks[race.second].label} on lane {race.second_lane} does not wait for "
            f"{tasks[race.first].label} on lane {race.first_lane}, though they conflict on buffer {race.buffer}."
        )


def _replay_clocks(graph: Graph, plan: Plan) -> VectorClocks:
    """Return the clocks after following the plan's waits. Raise RaceError if a wait or a free is invalid."""
    tasks = tasks_of(graph)
    users = buffer_users(graph)
    clocks = VectorClocks(plan.lanes)
    allocating_lane: dict[int, int] = {}
    for launch in plan.launches:
        task = tasks[launch.operation]
        for other in launch.waits:
            if other not in clocks.after:
                raise RaceError(f"{task.label} waits for {tasks[other].label}, which is issued later.")
            clocks.wait(launch.lane, other)
        for buffer in launch.frees:
            if buffer in graph.graph["kept"] or allocating_lane.pop(buffer, None) != launch.lane:
                raise RaceError(f"Lane {launch.lane} frees buffer {buffer}, which it does not own.")
            for user in users[buffer]:
                if not clocks.has_ended(launch.lane, user):
                    raise RaceError(f"{task.label} may reuse buffer {buffer} while {tasks[user].label} still needs it.")
        clocks.run(launch.lane, launch.operation)
        allocating_lane.update(dict.fromkeys(task.allocates, launch.lane))
    return clocks


def races_in(graph: Graph, plan: Plan) -> Iterator[Race]:
    """Yield every pair of conflicting accesses that the plan leaves unordered."""
    clocks = _replay_clocks(graph, plan)
    uses: dict[int, list[tuple[int, Access]]] = defaultdict(list)
    for index, task in enumerate(tasks_of(graph)):
        for access in task.accesses:
            uses[access.buffer].append((index, access))
    for buffer, accesses in uses.items():
        for (first, first_access), (second, second_access) in combinations(accesses, 2):
            lane = clocks.lane_of[first]
            if first_access.conflicts_with(second_access) and clocks.after[second][lane] < clocks.after[first][lane]:
                yield Race(
                    first=first,
                    second=second,
                    first_lane=lane,
                    second_lane=clocks.lane_of[second],
                    buffer=buffer,
                    first_writes=first_access.writes,
                    second_writes=second_access.writes,
                )
