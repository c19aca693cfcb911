"""The race checker. It trusts neither the graph's edges nor the planner: only accesses and the Plan."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from ..errors import RaceError
from .graph import Access, Graph, buffer_users, random_order, tasks_of
from .plan import Clocks, Plan


@dataclass(frozen=True)
class Race:
    """Two operations use the same bytes, and nothing makes the second wait for the first, as it did on the tape."""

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
    issued = {launch.operation: position for position, launch in enumerate(plan.launches)}
    if sorted(launch.operation for launch in plan.launches) != list(range(len(tasks))):
        raise RaceError(f"The plan must launch each of {len(tasks)} operations once, and does not.")
    for first, second in random_order(graph):
        if issued[first] > issued[second]:
            raise RaceError(f"{tasks[second].label} would draw random numbers before {tasks[first].label}.")
    for race in races_in(graph, plan):
        raise RaceError(
            f"{tasks[race.second].label} on lane {race.second_lane} does not wait for "
            f"{tasks[race.first].label} on lane {race.first_lane}, though they conflict on buffer {race.buffer}."
        )


def _replay_clocks(graph: Graph, plan: Plan) -> Clocks:
    """Follow the plan's waits, checking each free against the clock at that moment."""
    tasks, users, clocks = tasks_of(graph), buffer_users(graph), Clocks(plan.lanes)
    owner: dict[int, int] = {}
    for launch in plan.launches:
        task = tasks[launch.operation]
        for other in launch.waits:
            if other not in clocks.after:
                raise RaceError(f"{task.label} waits for {tasks[other].label}, which is issued later.")
            clocks.wait(launch.lane, other)
        for buffer in launch.frees:
            if buffer in graph.graph["kept"] or owner.pop(buffer, None) != launch.lane:
                raise RaceError(f"Lane {launch.lane} frees buffer {buffer}, which is not its to free.")
            for user in users[buffer]:
                if not clocks.covers(launch.lane, user):
                    raise RaceError(f"{task.label} may reuse buffer {buffer} while {tasks[user].label} still needs it.")
        clocks.run(launch.lane, launch.operation)
        owner.update(dict.fromkeys(task.allocates, launch.lane))
    return clocks


def races_in(graph: Graph, plan: Plan) -> Iterator[Race]:
    clocks = _replay_clocks(graph, plan)
    uses: dict[int, list[tuple[int, Access]]] = defaultdict(list)
    for index, task in enumerate(tasks_of(graph)):
        for access in task.accesses:
            uses[access.buffer].append((index, access))
    for buffer, accesses in uses.items():
        for (first, one), (second, other) in combinations(accesses, 2):
            lane = clocks.lane_of[first]
            if one.conflicts_with(other) and clocks.after[second][lane] < clocks.after[first][lane]:
                yield Race(first, second, lane, clocks.lane_of[second], buffer, one.writes, other.writes)
