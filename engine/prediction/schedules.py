"""Predicts a schedule: its real rewrites, planner and race check, with predicted costs and a simulated GPU."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ..analysis.overlap import overlap_of
from ..analysis.roofline import peak_shares
from ..analysis.simulator import Prediction, simulate
from ..compiler.compiled_segment import CompiledSegment
from ..planning.graph import Graph
from ..planning.plan import Launch, Plan
from ..planning.races import check_races
from ..rewrites.rewrite import Rewrite
from ..runs.run import BATCH, Kernel, OperationNode, ScheduleResult
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..tape.effects import effects_of_splitting, operation_graph
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops
from .cost_model import OperationCost, predict_costs, simulated_step
from .memory import predict_peak_mib
from .recording import GPU, UncomputedStep
from .reference_gpu import peaks_for


@dataclass(frozen=True)
class _CostedTape:
    """A rewritten tape with its predicted costs, before any placement."""

    tape: Tape
    costs: Sequence[OperationCost]
    graph: Graph
    nodes: tuple[OperationNode, ...]


def recipe_on_gpu(schedule: str, settings: Settings) -> Recipe:
    return recipe_for(ScheduleSpec.parse(schedule), replace(Options.of(settings, GPU), keep_gradients=False))


class SchedulePredictor:
    """Predicts schedules of one step. Those that differ only in their placement share a tape and its costs."""

    def __init__(self, step: UncomputedStep) -> None:
        self._step = step
        self._costed_tape = cache(self._rewrite_and_cost)

    def unfamiliar_us(self) -> dict[str, float]:
        """Return serial's time in operations that the cost model cannot predict well, by their name."""
        serial = self._costed_tape(1, ())
        times_us: dict[str, float] = defaultdict(float)
        for node, cost in zip(serial.nodes, serial.costs, strict=True):
            if not cost.familiar:
                times_us[node.name] += node.cost_us
            elif cost.is_erratic:
                times_us["16-bit convolutions whose channel counts are not multiples of 8"] += node.cost_us
        return times_us

    def predict(self, schedule: str, settings: Settings) -> ScheduleResult:
        """Return the schedule's result, which has no speedup yet."""
        recipe = recipe_on_gpu(schedule, settings)
        costed = self._costed_tape(recipe.fragments, recipe.rewrites)
        graph, nodes, input_bytes = costed.graph, costed.nodes, self._step.input_bytes
        if recipe.limit:
            graph = recipe.limit(graph)
            nodes = tuple(_with_dependencies(node, graph.pred[index]) for index, node in enumerate(nodes))
        plan = recipe.place(graph, switches=recipe.switches)
        check_races(graph, plan)

        staged = ScheduleSpec.parse(schedule).base.parts[-1].staged
        value_guards = self._step.value_guards[recipe.fragments]
        simulated = simulated_step(nodes, plan, staged=staged, input_bytes=input_bytes, value_guards=value_guards)
        prediction = simulate(simulated)
        timeline = _timeline(prediction, nodes)
        on_one_lane = replace(simulated, plan=_in_recorded_order(graph))
        workspace_bytes = [cost.workspace_bytes for cost in costed.costs]
        segment = self._step.segments[recipe.fragments]
        effects = effects_of_splitting(segment.tape, "fragment") if recipe.fragments > 1 else []
        return ScheduleResult(
            schedule=schedule,
            step_ms=prediction.step_ms,
            one_lane_step_ms=None if schedule == BASELINE else simulate(on_one_lane).step_ms,
            peak_memory_mib=predict_peak_mib(costed.tape, plan, workspace_bytes, input_bytes),
            check=None,
            lanes=plan.lanes,
            urgent_lanes=plan.urgent_lanes,
            fragments=recipe.fragments,
            same_maths=not effects,
            maths_note="; ".join(effects) or None,
            operations=nodes,
            plan=CompiledSegment(segment, costed.tape, graph, plan, recipe).launches(),
            timeline=timeline,
            overlap_share=overlap_of(timeline).share,
        )

    def _rewrite_and_cost(self, fragments: int, rewrites: tuple[Rewrite, ...]) -> _CostedTape:
        segment = self._step.segments[fragments]
        tape = segment.tape
        for rewrite in rewrites:
            tape = rewrite(tape)
        costs = predict_costs(tape)
        peaks = peaks_for(segment.precision)
        bounds = [
            peak_shares(operation.kind, flops(operation), bytes_moved(operation), cost.time_us, peaks).bound
            for operation, cost in zip(tape.operations, costs, strict=True)
        ]
        graph = operation_graph(tape, [cost.time_us for cost in costs], bounds)
        unplaced = CompiledSegment(segment, tape, graph, _in_recorded_order(graph), Recipe())
        nodes = tuple(cost.describe(node) for node, cost in zip(unplaced.nodes(), costs, strict=True))
        return _CostedTape(tape, costs, graph, nodes)


def _in_recorded_order(graph: Graph) -> Plan:
    """Return a plan on one lane that frees nothing, which is enough to time it."""
    return Plan(tuple(Launch(operation, lane=0) for operation in range(len(graph))), lanes=1)


def _with_dependencies(node: OperationNode, after: Collection[int]) -> OperationNode:
    return node if len(after) == len(node.after) else node.model_copy(update={"after": tuple(sorted(after))})


def _timeline(prediction: Prediction, nodes: Sequence[OperationNode]) -> tuple[Kernel, ...]:
    """Return the batch's copy, and then one entry for each operation, however many kernels it would launch."""
    lead_us = round(prediction.step.lead_us, 3)
    kernels = [Kernel(name="copy_", start_us=0.0, duration_us=lead_us, layer=BATCH, phase="input", lane=0)]
    for slot in sorted(prediction.slots, key=lambda slot: slot.start_us):
        node = nodes[slot.operation]
        start_us = round(slot.start_us, 3)
        kernels.append(
            Kernel(
                name=node.name,
                start_us=start_us,
                duration_us=round(round(slot.end_us, 3) - start_us, 3),
                layer=node.layer,
                phase=node.phase,
                lane=slot.lane,
                operation=slot.operation,
                fragment=node.fragment,
                alone_us=node.cost_us,
            )
        )
    return tuple(kernels)
