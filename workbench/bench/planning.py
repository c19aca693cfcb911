"""`lanework bench --suite planning`: the time to build an operation graph, place it, and check the plan for races."""

import time
from collections.abc import Sequence
from itertools import pairwise

from lanework.engine.planning.graph import Access, Task, build_graph
from lanework.engine.planning.placement import around_critical_path
from lanework.engine.planning.races import check_races
from lanework.engine.runs.run import OperationNode

from .. import store
from ..present import terminal, wording

_OPERATION_COUNTS = (2_500, 5_000, 10_000, 20_000)
_BUFFER_BYTES = 1024


def print_planning_times() -> None:
    """Time each stage of planning, on HRNet's recorded operations."""
    result = store.recorded_run("hrnet-w18-b16").result("branch-parallel")
    assert result
    rows = []
    for count in _OPERATION_COUNTS:
        tasks = _repeat_as_tasks(result.operations, count)
        timestamps = [time.perf_counter()]
        graph = build_graph(tasks)
        timestamps.append(time.perf_counter())
        plan = around_critical_path(graph)
        timestamps.append(time.perf_counter())
        check_races(graph, plan)
        timestamps.append(time.perf_counter())
        stages_s = [end - start for start, end in pairwise(timestamps)]
        rows.append([f"{count:,}", str(plan.lanes), *map(wording.number, (*stages_s, sum(stages_s)))])
    terminal.print_table(["operations", "streams", "graph s", "placement s", "race check s", "total s"], rows)


def _repeat_as_tasks(nodes: Sequence[OperationNode], count: int) -> list[Task]:
    """Return `count` tasks that repeat `nodes`. Each writes its own buffer, and reads those of its predecessors."""
    tasks = []
    for index in range(count):
        node = nodes[index % len(nodes)]
        repeat_start = index - index % len(nodes)
        write = Access(index, 0, _BUFFER_BYTES, writes=True)
        reads = [Access(repeat_start + predecessor, 0, _BUFFER_BYTES, writes=False) for predecessor in node.after]
        tasks.append(Task(node.name, node.cost_us, (write, *reads), (index,)))
    return tasks
