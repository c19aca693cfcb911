"""A measured CPU timeline: when each operation started and ended on its thread."""

import time
from collections.abc import Callable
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

_FEWEST_STEPS, _MOST_STEPS, _BUDGET_S = 3, 15, 0.4  # Short steps vary most, and the first few are slow.


def planned_timeline(
    step: Work, executor: ThreadExecutor | ProcessExecutor, tape: Tape, graph: Graph, plan: Plan
) -> tuple[Kernel, ...]:
    tasks = tasks_of(graph)

    def trace() -> list[Kernel]:
        step()
        spans_ns = executor.spans_ns
        zero_ns = min(start for start, _ in spans_ns)
        return [
            _kernel(
                tape.operations[launch.operation].name,
                tape.operations[launch.operation].origin,
                spans_ns[launch.operation],
                zero_ns,
                lane=launch.lane,
                operation=launch.operation,
                alone_us=tasks[launch.operation].cost_us,
            )
            for launch in plan.launches
        ]

    return _typical(trace)


def eager_timeline(step: Work, model: nn.Module, tape: Tape | None) -> tuple[Kernel, ...]:
    """Eager's operators, numbered as on serial's tape wherever the two line up."""

    def trace() -> list[Kernel]:
        tracker = OriginTracker(model)
        with tracker.following(), _Stopwatch(tracker) as watch:
            step()
        ours = [(name, origin.layer) for name, origin, _ in watch.calls]
        theirs = [(operation.name, operation.origin.layer) for operation in tape.operations] if tape else []
        blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        numbers = {block.a + n: block.b + n for block in blocks for n in range(block.size)}
        zero_ns = watch.calls[0][2][0]
        return [
            _kernel(name, origin, span_ns, zero_ns, lane=0, operation=numbers.get(at))
            for at, (name, origin, span_ns) in enumerate(watch.calls)
        ]

    return _typical(trace)


class _Stopwatch(TorchDispatchMode):
    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.calls: list[tuple[str, Origin, tuple[int, int]]] = []

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start_ns = time.perf_counter_ns()
        result = func(*args, **(kwargs or {}))
        end_ns = time.perf_counter_ns()
        if not func.is_view and func.namespace != "profiler":
            self.calls.append((operator_name(func), self._tracker.current(), (start_ns, end_ns)))
        return result


def _kernel(name: str, origin: Origin, span_ns: tuple[int, int], zero_ns: int, **more: Any) -> Kernel:
    return Kernel(
        name=name,
        start_us=(span_ns[0] - zero_ns) / 1e3,
        duration_us=(span_ns[1] - span_ns[0]) / 1e3,
        layer=origin.layer,
        phase=origin.phase,
        fragment=origin.fragment,
        **more,
    )


def _typical(trace: Callable[[], list[Kernel]]) -> tuple[Kernel, ...]:
    started, traces = time.perf_counter(), [trace() for _ in range(_FEWEST_STEPS)]
    while len(traces) < _MOST_STEPS and ranks.agreed(time.perf_counter() - started) < _BUDGET_S:
        traces.append(trace())
    traces.sort(key=lambda kernels: max(kernel.end_us for kernel in kernels))
    return tuple(sorted(traces[len(traces) // 2], key=lambda kernel: kernel.start_us))
