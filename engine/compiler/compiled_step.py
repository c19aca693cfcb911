"""A step under one schedule, ready to start. It is all that checking, timing and tracing see."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..capture.step import Step
from ..checks.agreement import check_against_step, fragment_error
from ..device import ranks
from ..errors import UnreplayableError
from ..kernels.rule import PyTorchBug
from ..planning.graph import Graph, tasks_of
from ..planning.placement import one_lane
from ..planning.plan import Plan, one_at_a_time
from ..runs.run import Algorithms, Check, OperationNode, PlannedLaunch, Search
from ..runtime.executor import Executor, LaunchHook
from ..runtime.launcher import start_executor
from ..runtime.sm_partitions import partition_sizes
from ..tape.effects import draws_random, normalises_over_batch
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops

_SHAPES_KEPT = 4
# Beyond this share of the whole gradient, cutting the batch did more than change the rounding.
_FRAGMENT_ROUNDING = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.05}


@dataclass(frozen=True)
class CompiledStep:
    step: Step
    tape: Tape
    graph: Graph
    plan: Plan
    fragments: int
    changes_rounding: bool = False
    algorithms: Algorithms | None = None
    idle_modifiers: tuple[str, ...] = ()  # Those in its schedule's name that change nothing for this step.
    search: Search | None = None
    fusion_note: str | None = None  # Why it is not fused, though that was asked for.
    corrections: tuple[PyTorchBug, ...] = ()  # The faults of PyTorch's that eager has, and this has not.

    def start(self, before_launch: LaunchHook | None = None) -> Executor:
        return start_executor(self.tape, self.graph, self.plan, before_launch)

    def on_one_lane(self) -> "CompiledStep":
        return replace(self, plan=one_lane(self.graph))

    def without_overlap(self) -> "CompiledStep":
        """The very same kernels, one at a time. Partitioned lanes must stay, as their size may choose the kernels."""
        return replace(self, plan=one_at_a_time(self.plan)) if self.plan.sm_share else self.on_one_lane()

    @cached_property
    def maths_note(self) -> str | None:
        """Why it computes something else than one process does on the whole batch, if it does."""
        reasons = [fault.maths_note for fault in self.corrections]
        if self.fragments == ranks.count() == 1:
            return "; ".join(reasons) or None
        operations = (self.tape.unfused or self.tape).operations
        piece = "fragment" if self.fragments > 1 else "rank's share"
        if any(map(normalises_over_batch, operations)):
            reasons.append(f"BatchNorm normalises each {piece} by its own statistics")
        if any(map(draws_random, operations)):
            reasons.append(f"each {piece} draws other random numbers, such as dropout masks, than a whole batch")
        if not reasons and self.fragments > 1:
            with self.step.preserved():
                error = fragment_error(self.step, self.fragments)
            if error > _FRAGMENT_ROUNDING[self.step.precision]:
                reasons.append(f"cutting the batch moves the gradient by {error:.0%}, so the step mixes its samples")
        return "; ".join(reasons) or None

    def check(self, executor: Executor) -> Check:
        """Does `executor`, which was started from this, do what the real step does?"""
        with self.step.preserved(), executor.on_its_cores(), ExitStack() as stack:
            alone = stack.enter_context(self.without_overlap().start()) if self.changes_rounding else None
            for fault in self.corrections:
                stack.enter_context(fault.corrected())
            check = check_against_step(self.step, executor, self.fragments, alone, self.tape)
            if ranks.agreed(not check.passed) and (graph_breaks := self.step.look_closely(self.fragments)):
                raise UnreplayableError(graph_breaks)  # The fault is the recording's, and no schedule's.
            return check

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
