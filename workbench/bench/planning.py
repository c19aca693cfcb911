"""`lanework bench --suite planning`: from a tape's accesses to a plan that is proved free of races."""

import time
from itertools import pairwise

from lanework.engine.planning.graph import Access, Task, build_graph
from lanework.engine.planning.placement import around_critical_path
from lanework.engine.planning.races import check_races

from .. import store
from ..present import terminal, wording

_SIZES = (2_500, 5_000, 10_000, 20_000)


def print_planning_times() -> None:
    """The operations are HRNet's recorded ones, repeated where there are too few."""
    result = store.recorded_run("hrnet-w18-b16").result("branch-parallel")
    assert result
    nodes, rows = result.operations, []
    for size in _SIZES:
        tasks = []
        for index in range(size):
            node, first = nodes[index % len(nodes)], index - index % len(nodes)
            reads = (Access(first + before, 0, 1024, False) for before in node.after)
            tasks.append(Task(node.name, node.cost_us, (Access(index, 0, 1024, True), *reads), (index,)))
        marks = [time.perf_counter()]
        graph = build_graph(tasks)
        marks.append(time.perf_counter())
        plan = around_critical_path(graph)
        marks.append(time.perf_counter())
        check_races(graph, plan)
        marks.append(time.perf_counter())
        seconds = [*(end - start for start, end in pairwise(marks)), marks[-1] - marks[0]]
        rows.append([f"{size:,}", str(plan.lanes), *map(wording.number, seconds)])
    terminal.print_table(["operations", "lanes", "graph s", "placement s", "race check s", "in all s"], rows)
