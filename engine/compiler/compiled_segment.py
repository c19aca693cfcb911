"""One segment of a Program under one schedule: its rewritten tape, operation graph and plan."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ..capture.segment_step import Segment
from ..checks.agreement import check_other_kernels, check_same_kernels
from ..kernels.rule import PyTorchBug
from ..planning.graph import Graph, tasks_of
from ..planning.placement import one_lane
from ..planning.plan import Plan, one_at_a_time
from ..runs.run import Algorithms, Check, OperationNode, PlannedLaunch, Search
from ..runtime.executor import Executor, LaunchHook
from ..runtime.launcher import start_executor
from ..schedules.recipe import Recipe
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops

_SHAPES_KEPT = 4


@dataclass(frozen=True)
class CompiledSegment:
    segment: Segment  # The recording that it must agree with.
    tape: Tape
    graph: Graph
    plan: Plan
    recipe: Recipe
    fragments: int = 1
    changes_rounding: bool = False
    result_note: str | None = None  # Why it computes something else than one process does on the whole batch.
    fixed_bugs: tuple[PyTorchBug, ...] = ()  # Those that the recording has, and its own kernels do not.
    algorithms: Algorithms | None = None
    search: Search | None = None
    fusion_note: str | None = None  # Why it is not fused, though fusion was asked for.
    idle_modifiers: tuple[str, ...] = ()  # The modifiers in its schedule's name that change nothing for this step.

    @property
    def is_fused(self) -> bool:
        return self.tape.unfused is not None

    def start(self, before_launch: LaunchHook | None = None, pool: Any = None) -> Executor:
        return start_executor(self.tape, self.graph, self.plan, before_launch, pool)

    def on_one_lane(self) -> "CompiledSegment":
        """The recipe and the search's choice change too, since further shapes are compiled from those."""
        search = self.search and self.search.model_copy(update={"lanes": 1})
        return replace(self, plan=one_lane(self.graph), recipe=replace(self.recipe, place=one_lane), search=search)

    def without_overlap(self) -> "CompiledSegment":
        """Return the same kernels, one at a time. SM partitions stay, since their size may decide the kernels."""
        return replace(self, plan=one_at_a_time(self.plan)) if self.plan.sm_share else self.on_one_lane()

    def check(self, executor: Executor) -> Check:
        """Compare `executor`, which was started from this, with the recording. The state ends as it was."""
        with self.segment.snapshot(), executor.limited_to_lane_cores(), ExitStack() as stack:
            for bug in self.fixed_bugs:
                stack.enter_context(bug.corrected())
            if not self.changes_rounding:
                return check_same_kernels(self.segment, executor, self.tape)
            executor.make_room()
            without_overlap = stack.enter_context(self.without_overlap().start())
            return check_other_kernels(self.segment, executor, without_overlap, self.tape)

    def nodes(self) -> tuple[OperationNode, ...]:
        """Return the operation graph as a Run stores it."""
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

    def launches(self) -> tuple[PlannedLaunch, ...]:
        """Return the plan as a Run stores it."""
        return tuple(
            PlannedLaunch(operation=launch.operation, lane=launch.lane, waits=launch.waits)
            for launch in self.plan.launches
        )
