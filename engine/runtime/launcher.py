"""The one door from a Plan to an Executor. No plan passes it unchecked."""

from ..planning.graph import Graph
from ..planning.plan import Plan
from ..planning.races import check_races
from ..tape.tape import Tape
from .cuda_graph import CudaGraphExecutor
from .executor import LaunchHook
from .threads import ThreadExecutor


def start_executor(
    tape: Tape, graph: Graph, plan: Plan, before_launch: LaunchHook | None = None
) -> CudaGraphExecutor | ThreadExecutor:
    check_races(graph, plan)
    kind = CudaGraphExecutor if tape.device.type == "cuda" else ThreadExecutor
    return kind(tape, plan, before_launch)
