"""Predicts one schedule: its real rewrites, planner and race check, with predicted costs and a simulated GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..analysis.overlap import overlap_of
from ..analysis.roofline import peak_shares
from ..analysis.simulator import Prediction, simulate
from ..capture.segment_step import Segment
from ..compiler.compiled_segment import CompiledSegment
from ..planning.placement import one_lane
from ..planning.races import check_races
from ..runs.run import BATCH, Kernel, OperationNode, ScheduleResult
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..tape.effects import effects_of_splitting, operation_graph
from ..tape.work import bytes_moved, flops
from .cost_model import OperationCost, predict_costs, simulated_step
from .memory import predict_peak_mib
from .recording import GPU, UncomputedStep
from .reference_gpu import peaks_for


@dataclass(frozen=True)
class PredictedSchedule:
    result: ScheduleResult  # It has no speedup yet.
    costs: Sequence[OperationCost]  # One for each of the result's operations.


def recipe_on_gpu(schedule: str, settings: Settings) -> Recipe:
    return recipe_for(ScheduleSpec.parse(schedule), replace(Options.of(settings, GPU), keep_gradients=False))


def predict_schedule(step: UncomputedStep, schedule: str, settings: Settings) -> PredictedSchedule:
    recipe = recipe_on_gpu(schedule, settings)
    compiled, costs = _compile(step.segments[recipe.fragments], recipe)
    plan = compiled.plan
    nodes = tuple(
        node.model_copy(update={"fill": round(cost.fill, 3), "kernels": round(cost.kernels, 2)})
        for node, cost in zip(compiled.nodes(), costs, strict=True)
    )
    staged = ScheduleSpec.parse(schedule).base.parts[-1].staged
    simulated = simulated_step(nodes, costs, plan, staged=staged, input_bytes=step.input_bytes)
    prediction = simulate(simulated)
    one_lane_step_ms = None
    if schedule != BASELINE:
        one_lane_step_ms = simulate(replace(simulated, plan=one_lane(compiled.graph))).step_ms
    timeline = _timeline(prediction, nodes)
    workspace_bytes = [cost.workspace_bytes for cost in costs]
    result = ScheduleResult(
        schedule=schedule,
        step_ms=prediction.step_ms,
        one_lane_step_ms=one_lane_step_ms,
        peak_memory_mib=predict_peak_mib(compiled.tape, plan, workspace_bytes, step.input_bytes),
        check=None,
        lanes=plan.lanes,
        urgent_lanes=plan.urgent_lanes,
        fragments=recipe.fragments,
        same_maths=compiled.result_note is None,
        maths_note=compiled.result_note,
        operations=nodes,
        plan=compiled.launches(),
        timeline=timeline,
        overlap_share=overlap_of(timeline).share,
    )
    return PredictedSchedule(result, costs)


def _compile(segment: Segment, recipe: Recipe) -> tuple[CompiledSegment, list[OperationCost]]:
    tape = segment.tape
    for rewrite in recipe.rewrites:
        tape = rewrite(tape)
    costs = predict_costs(tape)
    peaks = peaks_for(segment.precision)
    bounds = [
        peak_shares(operation.kind, flops(operation), bytes_moved(operation), cost.time_us, peaks).bound
        for operation, cost in zip(tape.operations, costs, strict=True)
    ]
    graph = operation_graph(tape, [cost.time_us for cost in costs], bounds)
    if recipe.limit:
        graph = recipe.limit(graph)
    plan = recipe.place(graph, switches=recipe.switches)
    check_races(graph, plan)
    result_note = "; ".join(effects_of_splitting(segment.tape, "fragment")) if recipe.fragments > 1 else ""
    return CompiledSegment(segment, tape, graph, plan, recipe, result_note=result_note or None), costs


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
