"""A measured CPU timeline: when each operation started and ended on its thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from torch import nn

from ..capture.origins import OriginTracker
from ..device import ranks
from ..device.torch_private import Operator, TorchDispatchMode, operator_name
from ..planning.graph import Graph, tasks_of
from ..planning.plan import Plan
from ..runs.run import Kernel
from ..runtime.processes import ProcessExecutor
from ..runtime.threads import ThreadExecutor
from ..tape.tape import Origin, Tape
from .timing import Work

# Several steps are traced, since short ones vary and the first few are slow.
_MIN_STEPS = 3
_MAX_STEPS = 15
_BUDGET_S = 0.4


@dataclass(frozen=True)
class _TimedOperator:
    name: str
    origin: Origin
    start_ns: int
    end_ns: int

    def as_kernel(self, zero_ns: int, *, lane: int, operation: int | None, alone_us: float | None = None) -> Kernel:
        return Kernel(
            name=self.name,
            start_us=(self.start_ns - zero_ns) / 1e3,
            duration_us=(self.end_ns - self.start_ns) / 1e3,
            layer=self.origin.layer,
            phase=self.origin.phase,
            fragment=self.origin.fragment,
            lane=lane,
            operation=operation,
            alone_us=alone_us,
        )


def planned_timeline(
    step: Work, executor: ThreadExecutor | ProcessExecutor, tape: Tape, graph: Graph, plan: Plan
) -> tuple[Kernel, ...]:
    """Return a typical timeline of `step`, which runs `executor`."""
    tasks = tasks_of(graph)

    def trace() -> list[Kernel]:
        step()
        spans_ns = executor.spans_ns
        zero_ns = min(start_ns for start_ns, _ in spans_ns)
        kernels = []
        for launch in plan.launches:
            index = launch.operation
            call = _TimedOperator(tape.operations[index].name, tape.operations[index].origin, *spans_ns[index])
            kernels.append(call.as_kernel(zero_ns, lane=launch.lane, operation=index, alone_us=tasks[index].cost_us))
        return kernels

    return _median_trace(trace)


def eager_timeline(step: Work, model: nn.Module, tape: Tape | None) -> tuple[Kernel, ...]:
    """Return a typical timeline of eager's operators, numbered as on serial's tape wherever the two line up."""
    recorded = [(operation.name, operation.origin.layer) for operation in tape.operations] if tape else []

    def trace() -> list[Kernel]:
        tracker = OriginTracker(model)
        with tracker.following(), _OperatorTimer(tracker) as timer:
            step()
        called = [(call.name, call.origin.layer) for call in timer.calls]
        blocks = SequenceMatcher(None, called, recorded, autojunk=False).get_matching_blocks()
        positions = {block.a + offset: block.b + offset for block in blocks for offset in range(block.size)}
        zero_ns = timer.calls[0].start_ns
        return [call.as_kernel(zero_ns, lane=0, operation=positions.get(n)) for n, call in enumerate(timer.calls)]

    return _median_trace(trace)


class _OperatorTimer(TorchDispatchMode):
    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.calls: list[_TimedOperator] = []

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start_ns = time.perf_counter_ns()
        result = func(*args, **(kwargs or {}))
        end_ns = time.perf_counter_ns()
        if not func.is_view and func.namespace != "profiler":
            self.calls.append(_TimedOperator(operator_name(func), self._tracker.current(), start_ns, end_ns))
        return result


def _median_trace(trace: Callable[[], list[Kernel]]) -> tuple[Kernel, ...]:
    """Trace several steps, and return the kernels of the one of median length, in the order in which they started."""
    started = time.perf_counter()
    traces = [trace() for _ in range(_MIN_STEPS)]
    while len(traces) < _MAX_STEPS and ranks.max_over_ranks(time.perf_counter() - started) < _BUDGET_S:
        traces.append(trace())
    traces.sort(key=lambda kernels: max(kernel.end_us for kernel in kernels))
    return tuple(sorted(traces[len(traces) // 2], key=lambda kernel: kernel.start_us))
