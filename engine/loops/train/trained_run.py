"""The Run of a script that `train` ran."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import torch

from ...analysis.overlap import overlap_of
from ...capture.capturer import BEING_CAPTURED
from ...compiler.passes.call_kind import BEING_WATCHED
from ...device.hardware import describe_device, peak_memory_mib, versions
from ...errors import GraphBreak
from ...experiment.measurement import reference_check
from ...runs.run import Check, ReplayedPart, Run, ScheduleResult, Shape, TrainingFacts, WorkloadFacts
from ...spec.schedules import EAGER
from ...spec.settings import MAX_BATCH, MAX_STEPS, Settings
from ..modules.module_call import PAUSED, ModuleReport
from ..optimizer_replay import OptimizerStats
from ..script.pace import Pace
from ..script.quoting import lines_to_change
from .script_compile import CompileSite
from .step_times import StepTimes
from .step_trace import StepTracer

_COMPILED = (
    "the script compiles this itself, and a replay would round differently, so it ran as written. "
    "With --fuse, a fused replay stands in for torch.compile"
)
_ROUTINE_REASONS = (PAUSED, BEING_WATCHED, BEING_CAPTURED)
_SETTING_UP = "it was being timed, recorded or checked"
_NOTABLE_OUTLIER_SHARE = 0.1
_MAX_CAUSES_PER_LINE = 2


@dataclass(frozen=True, kw_only=True)
class TrainedScript:
    arguments: tuple[str, ...]
    passes: int
    replayed_passes: int
    parameter_count: int
    input_shapes: tuple[Shape, ...]  # Of the first forward pass.
    ranks: int | None
    modules: Sequence[ModuleReport]
    optimizers: Sequence[OptimizerStats]
    compile_sites: Sequence[CompileSite]
    times: StepTimes | None  # None if no update was seen.
    tracer: StepTracer
    setup_s: float
    stop_reason: str | None
    has_skipped_models: bool


def training_run(script: TrainedScript, settings: Settings) -> Run:
    times = script.times
    device = times.device if times else torch.device("cpu")
    before, after = (times.before(), times.after()) if times else (None, None)
    steps = times.update_count // times.updates_per_step if times else 0
    graph_breaks = list(_graph_breaks(script.modules))
    if not settings.fuse:
        graph_breaks += [
            GraphBreak(_COMPILED, lines=site.lines) for site in script.compile_sites if site.compiled_calls
        ]
    training = TrainingFacts(
        arguments=script.arguments,
        steps=steps,
        passes=script.passes,
        replayed_passes=script.replayed_passes,
        setup_s=script.setup_s,
        modules=tuple(_module_part(report) for report in script.modules if report.passes),
        optimizers=tuple(_optimizer_part(stats) for stats in script.optimizers if stats.is_supported),
        lines_to_change=lines_to_change(graph_breaks, "The module"),
        findings=tuple(dict.fromkeys(_findings(script, after))),
    )
    results = []
    if before:
        note = "its steps were timed, but not traced"
        results.append(_result(EAGER, before, reference_check("the script's own step"), timeline_note=note))
    if after:
        results.append(_replayed_result(script, settings, after, device))
    precisions = [report.precision for report in script.modules if report.precision]
    batch = script.input_shapes[0][0] if script.input_shapes else 1
    update = {
        "batch": min(max(batch, 1), MAX_BATCH),
        "steps": min(max(steps, 1), MAX_STEPS),
        "precision": next(iter(precisions), settings.precision),
    }
    return Run(
        network=settings.network,
        created=datetime.now(UTC).replace(microsecond=0),
        device=describe_device(device),
        settings=settings.model_copy(update=update),
        versions=versions(device),
        workload=WorkloadFacts(
            parameters=script.parameter_count,
            input_shapes=(),
            data="the script's own",
            synthetic=False,
            held_out_samples=0,
        ),
        results=tuple(results),
        ranks=script.ranks,
        wrapped=True,
        training=training,
    )


def _graph_breaks(reports: Sequence[ModuleReport]) -> Iterator[GraphBreak]:
    """Yield each module's graph breaks. One that has no line is left out if a module around it has the same cause."""
    for report in reports:
        around = (other for other in reports if report.name.startswith(f"{other.name}."))
        known = {item.cause for other in around for item in other.graph_breaks}
        causes_at: Counter[object] = Counter()
        for graph_break in report.graph_breaks:
            if graph_break.lines:
                causes_at[graph_break.lines] += 1
                if causes_at[graph_break.lines] <= _MAX_CAUSES_PER_LINE:  # One loop may change every weight.
                    yield graph_break
            elif graph_break.cause not in known:
                yield replace(graph_break, subject=report.name)


def _result(schedule: str, pace: Pace, check: Check, **fields: Any) -> ScheduleResult:
    return ScheduleResult(
        schedule=schedule,
        step_ms=pace.step_ms,
        rounds_ms=pace.steps_ms,
        data_wait_ms=pace.data_wait_ms,
        check=check,
        **fields,
    )


def _replayed_result(script: TrainedScript, settings: Settings, pace: Pace, device: torch.device) -> ScheduleResult:
    timeline = script.tracer.timeline()
    is_fused = any(report.is_fused for report in script.modules)
    message = "Each replay was checked against its module's own forward and backward pass before its first use."
    return _result(
        settings.schedules[-1],
        pace,
        Check(passed=True, bit_identical=not is_fused, message=message),
        fused=is_fused,
        peak_memory_mib=peak_memory_mib(device),
        timeline=timeline,
        timeline_note=None if timeline else script.tracer.note,
        lanes=1 + max((kernel.lane or 0 for kernel in timeline or ()), default=0),
        overlap_share=overlap_of(timeline).share if timeline else None,
    )


def _module_part(report: ModuleReport) -> ReplayedPart:
    return ReplayedPart(
        name=report.name,
        calls=report.passes,
        replays=report.replays,
        schedule=report.schedule,
        eager_reasons=_by_count(report.eager_reasons),
    )


def _optimizer_part(stats: OptimizerStats) -> ReplayedPart:
    return ReplayedPart(
        name=stats.name, calls=stats.steps, replays=stats.replays, eager_reasons=_by_count(stats.miss_reasons)
    )


def _by_count(reasons: Counter[str]) -> dict[str, int]:
    """Return the reasons, the commonest first. Those that every module has at its start are merged, and come last."""
    routine = sum(reasons[reason] for reason in _ROUTINE_REASONS)
    others = {reason: calls for reason, calls in reasons.most_common() if reason not in _ROUTINE_REASONS}
    return others | ({_SETTING_UP: routine} if routine else {})


def _findings(script: TrainedScript, after: Pace | None) -> Iterator[str]:
    if script.stop_reason:
        yield f"Lanework stopped replaying and counting, because {script.stop_reason}."
    if script.has_skipped_models:
        yield (
            "The script made new weights or optimizers very often, or before the replays had repaid their set-up. "
            "So for a while, any new model ran eagerly and was not counted. Reuse one model, with load_state_dict."
        )
    for site in script.compile_sites:
        if site.was_replaced:
            place = f" at line {site.lines[0].number} of {site.lines[0].path}" if site.lines else ""
            yield f"--fuse stood in for the torch.compile{place}."
    for stats in script.optimizers:
        if not stats.is_supported:
            yield f"{stats.name} ran eagerly, since only PyTorch's own SGD, Adam and AdamW are replayed."
    for report in script.modules:
        yield from report.remarks
    if after and after.outliers_share > _NOTABLE_OUTLIER_SHARE:
        yield (
            f"Of the {after.outliers + len(after.steps_ms)} later steps that were timed, the step time leaves out "
            f"{after.outliers} as unusual, such as those with an evaluation, a rollout or a rare shape. "
            f"They took {after.outliers_share:.0%} of the time."
        )
