"""Starts the right Executor for a Plan, after checking the plan for data races."""

from contextlib import suppress
from typing import Any

from ..errors import UnavailableError
from ..planning.graph import Graph, tasks_of
from ..planning.plan import Plan
from ..planning.races import check_races
from ..tape.tape import Tape
from .cuda_graph import CudaGraphExecutor
from .executor import Executor, LaunchHook
from .processes import ProcessExecutor
from .threads import ThreadExecutor


def start_executor(
    tape: Tape, graph: Graph, plan: Plan, before_launch: LaunchHook | None = None, pool: Any = None
) -> Executor:
    """Return an executor for the plan, or raise RaceError.

    CUDA graphs with the same `pool` share their working memory, so they must never run at the same time.
    """
    check_races(graph, plan)
    if tape.device.type == "cuda":
        return CudaGraphExecutor(tape, plan, before_launch, pool)
    # A forked process cannot use its parent's connections to other ranks, or share a non-default generator.
    if plan.processes and not tape.generators and not any(task.communicates for task in tasks_of(graph)):
        with suppress(UnavailableError):  # Threads give the same results, and the Run says which were used.
            return ProcessExecutor(tape, graph, plan, before_launch)
    return ThreadExecutor(tape, plan, before_launch)
