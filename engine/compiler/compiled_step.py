"""Following a schedule's recipe: record, rewrite, measure the costs, place."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..analysis.roofline import strain_of
from ..measure.costs import measure_costs_us
from ..measure.peaks import measure_peaks
from ..planning.graph import Graph, tasks_of
from ..planning.placement import one_lane
from ..planning.plan import Plan, in_turn
from ..runs.run import Algorithms, OperationNode, PlannedLaunch, Search
from ..runtime.executor import LaunchHook
from ..runtime.launcher import PlanExecutor, start_executor
from ..runtime.sm_partitions import partition_sizes
from ..schedules.recipe import Recipe
from ..spec.settings import Precision
from ..tape.effects import operation_graph
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops

_SHAPES_KEPT = 4


@dataclass(frozen=True)
class Prepared:
    tape: Tape
    graph: Graph
    plan: Plan
    fragments: int
    new_kernels: bool = False
    algorithms: Algorithms | None = None
    search: Search | None = None
    fusion_note: str | None = None  # Why it is not fused, though that was asked for.

    def start(self, before_launch: LaunchHook | None = None) -> PlanExecutor:
        return start_executor(self.tape, self.graph, self.plan, before_launch)

    def on_one_lane(self) -> "Prepared":
        return replace(self, plan=one_lane(self.graph))

    def without_overlap(self) -> "Prepared":
        """The very same kernels, one at a time. Partitioned lanes must stay, as their size may choose the kernels."""
        return replace(self, plan=in_turn(self.plan)) if self.plan.sm_share else self.on_one_lane()

    def nodes(self) -> tuple[OperationNode, ...]:
        return tuple(
            OperationNode(
                name=operation.name,
                layer=operation.origin.layer,
                phase=operation.origin.phase,
                fragment=operation.origin.fragment,
                site=operation.origin.site,
                cost_us=round(task.cost_us, 2),
                after=tuple(sorted(self.graph.pred[index])),
                input_shapes=tuple(view.sizes for view in operation.views())[:_SHAPES_KEPT],
                output_shapes=tuple(view.sizes for view in operation.results if view)[:_SHAPES_KEPT],
                part=operation.part,
                flops=flops(operation),
                bytes_moved=bytes_moved(operation),
                bound=task.bound,
            )
            for index, (operation, task) in enumerate(zip(self.tape.operations, tasks_of(self.graph), strict=True))
        )

    def facts(self) -> dict[str, Any]:
        """The fields of a ScheduleResult that need no running."""
        plan, device = self.plan, self.tape.device
        return {
            "lanes": plan.lanes,
            "fragments": self.fragments,
            "operations": self.nodes(),
            "plan": tuple(PlannedLaunch(operation=x.operation, lane=x.lane, waits=x.waits) for x in plan.launches),
            "urgent_lanes": plan.urgent_lanes if device.type == "cuda" and not plan.sm_share else (),
            "partition_sms": partition_sizes(device, plan.sm_share) if plan.sm_share else None,
            "algorithms": self.algorithms,
            "fused": self.tape.unfused is not None,
            "fusion_note": self.fusion_note,
            "search": self.search,
        }


class Preparer:
    """Follows recipes for one step, and does only once the recording and measuring that they share.

    The tape really runs: the caller restores the weights afterwards.
    """

    def __init__(self, record: Callable[[int, bool], Tape], precision: Precision) -> None:
        """`record` is given the fragments, and whether to fuse."""
        self._record, self._precision = cache(record), precision
        self._measured: dict[str, tuple[Tape, Graph]] = {}

    def tape(self, fragments: int, *, fused: bool) -> Tape:
        return self._record(fragments, fused)

    def follow(self, recipe: Recipe) -> Prepared:
        key = repr((recipe.fragments, recipe.fused, recipe.rewrites))
        if key not in self._measured:
            tape = self.tape(recipe.fragments, fused=recipe.fused)
            for rewrite in recipe.rewrites:
                tape = rewrite(tape)
            same = (known for known in self._measured.values() if known[0].operations == tape.operations)
            self._measured[key] = next(same, None) or (tape, _measured_graph(tape, self._precision))
        tape, graph = self._measured[key]
        plan = replace(recipe.place(graph, switches=recipe.switches), sm_share=recipe.sm_share)
        algorithms = None
        if recipe.tune:
            tape, algorithms = recipe.tune(tape, graph, plan)
            graph = _measured_graph(tape, self._precision)
        return Prepared(tape, graph, plan, recipe.fragments, recipe.new_kernels or recipe.fused, algorithms)


def _measured_graph(tape: Tape, precision: Precision) -> Graph:
    costs_us, peaks = measure_costs_us(tape), measure_peaks(tape.device, precision)
    bounds = [
        strain_of(operation.kind, flops(operation), bytes_moved(operation), cost_us, peaks).bound
        for operation, cost_us in zip(tape.operations, costs_us, strict=True)
    ]
    return operation_graph(tape, costs_us, bounds)
