"""Following a schedule's recipe: record, rewrite, measure the costs, place."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .measure.costs import measure_costs_us
from .planning.graph import Graph, tasks_of
from .planning.placement import one_lane
from .planning.plan import Plan
from .results import OperationNode, PlannedLaunch
from .runtime.cuda_graph import CudaGraphExecutor
from .runtime.executor import LaunchHook
from .runtime.launcher import start_executor
from .runtime.threads import ThreadExecutor
from .schedules.recipe import Options, recipe_for
from .settings import Settings
from .tape.effects import operation_graph
from .tape.faithful import record
from .tape.tape import Tape
from .workloads.trainer import Trainer
from .workloads.user_code import blaming_user

_SHAPES_KEPT = 4


@dataclass(frozen=True)
class Prepared:
    tape: Tape
    graph: Graph
    plan: Plan
    fragments: int

    def start(self, before_launch: LaunchHook | None = None) -> CudaGraphExecutor | ThreadExecutor:
        return start_executor(self.tape, self.graph, self.plan, before_launch)

    def on_one_lane(self) -> "Prepared":
        return replace(self, plan=one_lane(self.graph))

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
            )
            for index, (operation, task) in enumerate(zip(self.tape.operations, tasks_of(self.graph), strict=True))
        )

    def launches(self) -> tuple[PlannedLaunch, ...]:
        return tuple(PlannedLaunch(operation=x.operation, lane=x.lane, waits=x.waits) for x in self.plan.launches)


def prepare(trainer: Trainer, schedule: str, settings: Settings) -> Prepared:
    """Leaves the weights, buffers, optimizer state and random state as they were at the start."""
    lanes = settings.lanes
    if lanes is None and trainer.device.type == "cpu":
        lanes = min(max(torch.get_num_threads(), 2), 4)
    recipe = recipe_for(schedule, Options(lanes, settings.fragments))
    try:
        tape = record_step(trainer, recipe.fragments)
        for rewrite in recipe.rewrites:
            tape = rewrite(tape)
        graph = operation_graph(tape, measure_costs_us(tape))
    finally:
        trainer.restore(trainer.start)
    return Prepared(tape, graph, recipe.place(graph), recipe.fragments)


def record_step(trainer: Trainer, fragments: int = 1) -> Tape:
    batches = trainer.feed.batches()
    doing = f"The network fails on a batch cut into {fragments} fragments" if fragments > 1 else "The step fails"
    try:
        with blaming_user(doing):
            if fragments > 1:
                trainer.step(fragments)  # A layer may build something for a new shape on first sight.
            step = partial(_step_with_outputs, trainer, fragments)
            return record(step, trainer.model, trainer.inputs, lambda: trainer.load(next(batches)))
    finally:
        trainer.optimizer.zero_grad()


def _step_with_outputs(trainer: Trainer, fragments: int) -> list[Tensor | None]:
    return [trainer.step(fragments), *trainer.gradients()]
