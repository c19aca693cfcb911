"""Timelines in the form that web/timeline.js draws: columns of numbers, and a table of strings."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.kernel_names import demangled, kind_of, short_name
from lanework.engine.analysis.layers import LayerTotals, layer_totals
from lanework.engine.analysis.occupancy import fill
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.analysis.simulator import Prediction
from lanework.engine.analysis.speedup import matched_share, title_of, traced_over_untraced
from lanework.engine.planning.plan import Slot
from lanework.engine.runs.run import ALL_REDUCE, Device, Kernel, OperationNode, Run, ScheduleResult, Shape
from lanework.engine.spec.schedules import EAGER

from .. import wording

Payload = dict[str, Any]  # JSON for a script in web/.
_NOTABLE_DISTORTION = 0.1


@dataclass(frozen=True)
class Panel:
    """One timeline of several on a shared axis."""

    title: str
    detail: str
    kernels: Sequence[Kernel]
    lanes: Sequence[str]
    operations: Sequence[OperationNode] = ()
    waits: dict[int, tuple[int, ...]] | None = None
    device: Device | None = None
    predicted: bool = False
    sets_range: bool = True  # Eager may be so long that fitting it would squash the rest.
    piece: str = "fragment"  # What a part of the batch is called.


def measured_panel(run: Run, result: ScheduleResult, title: str | None = None) -> Panel:
    facts = [
        f"{wording.number(result.step_ms, 'ms')} a step",
        f"{len(result.timeline or ()):,} {wording.unit_of_work(run)}",
    ]
    if result.lanes > 1:
        facts.append(f"two or more at once {wording.percent(result.overlap_share)} of the time")
    if (matched := matched_share(result)) is not None and matched < 1:
        facts.append(f"{wording.percent(1 - matched, 1)} unmatched")
    if (ratio := traced_over_untraced(result)) and abs(ratio - 1) > _NOTABLE_DISTORTION:
        facts.append(f"this traced step is {abs(ratio - 1):.0%} {'longer' if ratio > 1 else 'shorter'}")
    return Panel(
        title=title or title_of(result),
        detail=" · ".join(facts),
        kernels=result.timeline or (),
        lanes=_lane_names(result),
        operations=result.operations,
        waits={launch.operation: launch.waits for launch in result.plan if launch.waits},
        device=run.device,
        sets_range=result.schedule != EAGER or run.device.type == "cpu" or len(run.results) == 1,
        piece=wording.piece(run),
    )


def _lane_names(result: ScheduleResult) -> list[str]:
    names = [f"lane {n}" + (" ★" if n in result.urgent_lanes else "") for n in range(result.lanes)]
    if result.partition_sms:
        names[0] = f"lane 0, {result.partition_sms[0]} SMs"
    if result.lanes > 1 and any(node.layer == ALL_REDUCE for node in result.operations):
        names[-1] = "all-reduce"
    return names


def pair_timeline(run: Run, result: ScheduleResult, pair: Pair, key: str) -> Payload:
    """The stretch of a timeline that holds two convolutions, which are lit, timed from the start of the first."""
    start_us, end_us = pair.first.kernel.start_us, max(pair.first.kernel.end_us, pair.second.kernel.end_us)
    kernels = [
        kernel.model_copy(update={"start_us": kernel.start_us - start_us})
        for kernel in result.timeline or ()
        if start_us <= kernel.start_us < end_us
    ]
    detail = (
        f"from {start_us / 1e3:.3f} ms into the step · the first is on lane {pair.first.kernel.lane}, "
        f"the second on lane {pair.second.kernel.lane} · kernels that began earlier are left out"
    )
    panel = replace(measured_panel(run, result), detail=detail, kernels=kernels)
    focus = {"operations": [pair.first.operation, pair.second.operation], "name": "the pair"}
    return timeline_payload([panel], key, colour="kind") | {"focus": focus}


def measured_panels(run: Run) -> list[Panel]:
    traced = [result for result in run.results if result.timeline]
    return [measured_panel(run, result) for result in sorted(traced, key=lambda r: r.schedule == EAGER)]


def _bars(operations: Sequence[OperationNode], slots: Iterable[Slot]) -> list[Kernel]:
    return [
        Kernel(
            name=(node := operations[slot.operation]).name,
            layer=node.layer,
            phase=node.phase,
            fragment=node.fragment,
            lane=slot.lane,
            operation=slot.operation,
            start_us=slot.start_us,
            duration_us=max(slot.end_us - slot.start_us, 0.0),
            alone_us=node.cost_us,
        )
        for slot in slots
    ]


def end_to_end_panel(result: ScheduleResult) -> Panel:
    """The very costs that the critical path is made of. serial's timeline would not do, as its tape is another."""
    edges_us = list(accumulate((node.cost_us for node in result.operations), initial=0.0))
    slots = (Slot(index, 0, *span_us) for index, span_us in enumerate(pairwise(edges_us)))
    detail = f"{wording.number(edges_us[-1] / 1e3, 'ms')} in all · measured alone, laid end to end"
    return Panel("each operation", detail, _bars(result.operations, slots), ["lane 0"], result.operations)


def predicted_panel(run: Run, title: str, prediction: Prediction) -> Panel:
    step = prediction.step
    return Panel(
        title=title,
        detail=f"about {wording.number(prediction.step_ms, 'ms')} a step · simulated, a bar an operation",
        kernels=_bars(step.operations, prediction.slots),
        lanes=[f"lane {n}" for n in range(step.plan.lanes)],
        operations=step.operations,
        waits={launch.operation: launch.waits for launch in step.plan.launches if launch.waits},
        predicted=True,
        piece=wording.piece(run),
    )


def timeline_payload(panels: Sequence[Panel], key: str, *, colour: str = "phase", critical: bool = False) -> Payload:
    """`key` names the view, so that its zoom outlives a redraw."""
    strings: dict[Hashable, int] = {None: 0}

    def text(value: str | None) -> int:
        return strings.setdefault(value, len(strings))

    def columns(panel: Panel) -> Payload:
        kernels = sorted(panel.kernels, key=lambda kernel: kernel.start_us)
        lanes = [*panel.lanes, *(["unmatched"] if any(kernel.lane is None for kernel in kernels) else [])]
        geometries = {(k.grid, k.block, k.registers, k.shared_bytes): k for k in kernels}
        geometry = {shape: text(describe_launch(k, panel.device)) for shape, k in geometries.items()}
        return {
            "title": panel.title,
            "detail": panel.detail,
            "predicted": panel.predicted,
            "setsRange": panel.sets_range,
            "piece": panel.piece,
            "lanes": lanes,
            "start": [round(kernel.start_us, 3) for kernel in kernels],
            "duration": [round(kernel.duration_us, 3) for kernel in kernels],
            "lane": [len(lanes) - 1 if k.lane is None else min(k.lane, len(lanes) - 1) for k in kernels],
            "name": [text(demangled(kernel.name)) for kernel in kernels],
            "short": [text(short_name(kernel.name)) for kernel in kernels],
            "kind": [text(kind_of(kernel.name)) for kernel in kernels],
            "layer": [text(kernel.layer) for kernel in kernels],
            "phase": [text(kernel.phase) for kernel in kernels],
            "fragment": [kernel.fragment for kernel in kernels],
            "alone": [kernel.alone_us and round(kernel.alone_us, 2) for kernel in kernels],
            "launch": [geometry[k.grid, k.block, k.registers, k.shared_bytes] for k in kernels],
            "operation": [kernel.operation for kernel in kernels],
            "operations": {
                "name": [text(node.name) for node in panel.operations],
                "layer": [text(node.layer) for node in panel.operations],
                "site": [node.site for node in panel.operations],
                "shapes": [text(_describe_shapes(node.input_shapes, node.output_shapes)) for node in panel.operations],
                "waits": panel.waits or {},
                "critical": critical_path_of(panel.operations).operations,
            },
        }

    encoded = [columns(panel) for panel in panels]
    return {"key": key, "colour": colour, "critical": critical, "panels": encoded, "strings": list(strings)}


def describe_launch(kernel: Kernel, device: Device | None, *, brief: bool = False) -> str | None:
    if not (kernel.grid and kernel.block):
        return None
    words = [f"grid {wording.shape(kernel.grid)}", f"block {wording.shape(kernel.block)}"]
    if kernel.registers and not brief:
        words.append(f"{kernel.registers} registers")
    if kernel.shared_bytes and not brief:
        words.append(f"{kernel.shared_bytes / 1024:.3g} KiB shared")
    if device and (share := fill(kernel, device)) is not None:
        words.append(f"fills {f'{share:.0%}' if share >= 0.01 else 'under 1%'}" + ("" if brief else " of the GPU"))
    return ", ".join(words)


@lru_cache(maxsize=4096)
def _describe_shapes(*both: tuple[Shape, ...]) -> str:
    inputs, outputs = (", ".join(map(wording.shape, shapes)) for shapes in both)
    return f"{inputs or 'nothing'} → {outputs or 'in place'}"


def layer_table_payload(run: Run) -> Payload:
    def row(totals: LayerTotals) -> list[Any]:
        return [
            totals.layer,
            ", ".join(map(wording.shape, totals.output_shapes)) or wording.DASH,
            totals.kernels,
            totals.serial_us and round(totals.serial_us, 1),
            round(totals.time_us, 1),
            totals.stretch and round(totals.stretch, 2),
            round(totals.critical_us, 1),
            ", ".join(map(str, totals.lanes)),
            describe_launch(totals.longest, run.device, brief=True),
        ]

    traced = [result for result in run.results if result.timeline and result.schedule != EAGER]
    return {
        "schedules": [
            {"name": r.schedule, "rows": [row(t) for t in layer_totals(run, r, critical_path_of(r.operations))]}
            for r in sorted(traced, key=lambda result: result.step_ms)
        ]
    }
