"""Builds the JSON from which the page's script draws timelines.

A step can have tens of thousands of kernels, so the JSON holds a column for each field and a shared table of strings.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.kernel_names import demangled, kind_of, short_name
from lanework.engine.analysis.layers import LayerTotals, layer_totals
from lanework.engine.analysis.occupancy import PartitionSms, fill
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.analysis.simulator import Prediction
from lanework.engine.analysis.speedup import matched_share, title_of, traced_over_untraced
from lanework.engine.planning.plan import Slot
from lanework.engine.runs.run import ALL_REDUCE, Device, Kernel, OperationNode, Run, ScheduleResult, Shape
from lanework.engine.spec.schedules import EAGER

from .. import wording
from ..prediction_wording import typical_error

Payload = dict[str, Any]  # JSON for a script in web/.

# A timeline says so if profiling changed the step's length by more than this share.
_NOTABLE_PROFILER_EFFECT = 0.03


@dataclass(frozen=True)
class Panel:
    """One of several timelines that share a time axis."""

    title: str
    detail: str
    kernels: Sequence[Kernel]
    lanes: Sequence[str]  # The label of each row.
    operations: Sequence[OperationNode] = ()
    waits: dict[int, tuple[int, ...]] | None = None  # For each operation, those on other lanes that it waits for.
    device: Device | None = None
    partition_sms: PartitionSms | None = None
    predicted: bool = False
    eager: bool = False  # Python launched each operation.
    on_gpu: bool = True
    sets_range: bool = True  # Whether the axis fits this panel. Fitting a long eager step would squash the others.
    fragment_noun: str = "fragment"
    lane_noun: str = "stream"
    high_priority_lanes: Sequence[int] = ()
    kinds: Sequence[str] = ()  # For bars that are not kernels, and are already in order of start: the kind of each.


def result_panel(run: Run, result: ScheduleResult, title: str | None = None) -> Panel:
    """Return one schedule's step, drawn as measured or as predicted according to its run."""
    panel = measured_panel(run, result, title)
    if not run.predicted:
        return panel
    error = typical_error(run.predicted.step_time_error)
    facts = [f"about {wording.number(result.step_ms, 'ms')} {error} per step on an {run.device.name}"]
    if result.lanes > 1:
        facts.append(f"two or more at once {wording.percent(result.overlap_share)} of the time")
    return replace(panel, detail=" · ".join(facts), predicted=True)


def measured_panel(run: Run, result: ScheduleResult, title: str | None = None, *, brief: bool = False) -> Panel:
    """Return the traced step of one schedule. A `brief` heading has only the step's time, and any caveats."""
    facts = [f"{wording.number(result.step_ms, 'ms')} per step"]
    if not brief:
        facts.append(f"{len(result.timeline or ()):,} {wording.work_noun(run)}")
    if result.lanes > 1 and not brief:
        facts.append(f"two or more at once {wording.percent(result.overlap_share)} of the time")
    matched = matched_share(result)
    if matched is not None and matched < 1:
        facts.append(f"{wording.percent(1 - matched, 1)} unmatched")
    ratio = traced_over_untraced(result)
    if ratio and abs(ratio - 1) > _NOTABLE_PROFILER_EFFECT:
        subject = "drawn from a profiler recording, which ran" if brief else "traced step"
        facts.append(f"{subject} {abs(ratio - 1):.0%} {'longer' if ratio > 1 else 'shorter'}")
    return Panel(
        title=title or title_of(result),
        detail=" · ".join(facts),
        kernels=result.timeline or (),
        lanes=_row_labels(run, result),
        operations=result.operations,
        waits={launch.operation: launch.waits for launch in result.plan if launch.waits},
        device=run.device,
        partition_sms=result.partition_sms,
        eager=result.schedule == EAGER,
        on_gpu=run.device.type == "cuda",
        sets_range=result.schedule != EAGER or run.device.type == "cpu" or len(run.results) == 1,
        fragment_noun=wording.fragment_noun(run),
        lane_noun=wording.lane_noun(run, result),
        high_priority_lanes=result.urgent_lanes,
    )


def _row_labels(run: Run, result: ScheduleResult) -> list[str]:
    """Return a label for each lane."""
    noun = wording.lane_noun(run, result)
    labels = [f"{noun} {lane}" for lane in range(result.lanes)]
    if result.partition_sms:
        labels[0] = f"{noun} 0, {result.partition_sms[0]} SMs"
    if result.lanes > 1 and any(operation.layer == ALL_REDUCE for operation in result.operations):
        labels[-1] = "all-reduce"
    return labels


def end_to_end_panel(run: Run, result: ScheduleResult) -> Panel:
    """Return a schedule's operations laid end to end, each with the time that it takes alone.

    These are the costs that the critical path adds up. serial's timeline cannot stand in for them, because serial runs
    the step without this schedule's rewrites.
    """
    boundaries_us = list(accumulate((operation.cost_us for operation in result.operations), initial=0.0))
    slots = [
        Slot(operation=index, lane=0, start_us=start_us, end_us=end_us)
        for index, (start_us, end_us) in enumerate(pairwise(boundaries_us))
    ]
    noun = wording.lane_noun(run)
    return Panel(
        title="each operation",
        detail=f"{wording.number(boundaries_us[-1] / 1e3, 'ms')} in total · measured alone, laid end to end",
        kernels=_operation_bars(result.operations, slots),
        lanes=[f"{noun} 0"],
        operations=result.operations,
        on_gpu=run.device.type == "cuda",
        lane_noun=noun,
    )


def predicted_panel(run: Run, title: str, prediction: Prediction) -> Panel:
    """Return a simulated step."""
    step = prediction.step
    noun = wording.lane_noun(run)
    return Panel(
        title=title,
        detail=f"about {wording.number(prediction.step_ms, 'ms')} per step · simulated, one bar per operation",
        kernels=_operation_bars(step.operations, prediction.slots),
        lanes=[f"{noun} {lane}" for lane in range(step.plan.lanes)],
        operations=step.operations,
        waits={launch.operation: launch.waits for launch in step.plan.launches if launch.waits},
        predicted=True,
        on_gpu=run.device.type == "cuda",
        fragment_noun=wording.fragment_noun(run),
        lane_noun=noun,
    )


def _operation_bars(operations: Sequence[OperationNode], slots: Iterable[Slot]) -> list[Kernel]:
    """Represent each operation as a single kernel that fills its time slot."""
    bars = []
    for slot in slots:
        operation = operations[slot.operation]
        bars.append(
            Kernel(
                name=operation.name,
                layer=operation.layer,
                phase=operation.phase,
                fragment=operation.fragment,
                lane=slot.lane,
                operation=slot.operation,
                start_us=slot.start_us,
                duration_us=max(slot.end_us - slot.start_us, 0.0),
                alone_us=operation.cost_us,
            )
        )
    return bars


def pair_timeline(run: Run, result: ScheduleResult, pair: Pair, key: str) -> Payload:
    """Return the part of a timeline in which two convolutions run, with both highlighted."""
    first = pair.first.kernel
    second = pair.second.kernel
    end_us = max(first.end_us, second.end_us)
    kernels = [
        kernel.model_copy(update={"start_us": kernel.start_us - first.start_us})
        for kernel in result.timeline or ()
        if first.start_us <= kernel.start_us < end_us
    ]
    detail = (
        f"from {first.start_us / 1e3:.3f} ms into the step · the first is on stream {first.lane}, "
        f"the second on stream {second.lane} · kernels that started earlier are left out"
    )
    panel = replace(measured_panel(run, result), detail=detail, kernels=kernels)
    focus = {"operations": [pair.first.operation, pair.second.operation], "name": "the pair"}
    return timeline_payload([panel], key, colour="kind") | {"focus": focus}


class _StringTable:
    """Numbers each distinct string, so that the JSON holds it only once. Index 0 stands for None."""

    def __init__(self) -> None:
        self._indices: dict[str | None, int] = {None: 0}

    def index(self, text: str | None) -> int:
        return self._indices.setdefault(text, len(self._indices))

    def as_list(self) -> list[str | None]:
        return list(self._indices)


def timeline_payload(panels: Sequence[Panel], key: str, *, colour: str = "phase", critical: bool = False) -> Payload:
    """Return the JSON for a timeline widget.

    The widget saves its zoom under `key`, so that it survives a redraw. It starts with its bars coloured by `colour`,
    and with the critical path highlighted if `critical` is true.
    """
    strings = _StringTable()
    encoded = [_encode_panel(panel, strings) for panel in panels]
    return {"key": key, "colour": colour, "critical": critical, "panels": encoded, "strings": strings.as_list()}


def _encode_panel(panel: Panel, strings: _StringTable) -> Payload:
    """Return a panel's kernels and operations as columns. Kernels with no known lane go in an extra last row."""
    kernels = sorted(panel.kernels, key=lambda kernel: kernel.start_us)
    rows = list(panel.lanes)
    if any(kernel.lane is None for kernel in kernels):
        rows.append("unmatched")
    last_row = len(rows) - 1
    operations = panel.operations
    names = [kernel.name for kernel in kernels]
    return {
        "title": panel.title,
        "detail": panel.detail,
        "predicted": panel.predicted,
        "eager": panel.eager,
        "onGpu": panel.on_gpu,
        "setsRange": panel.sets_range,
        "piece": panel.fragment_noun,
        "laneNoun": panel.lane_noun,
        "lanes": rows,
        "highPriorityLanes": list(panel.high_priority_lanes),
        "unmatchedLane": last_row if len(rows) > len(panel.lanes) else None,
        "start": [round(kernel.start_us, 3) for kernel in kernels],
        "duration": [round(kernel.duration_us, 3) for kernel in kernels],
        "lane": [last_row if kernel.lane is None else min(kernel.lane, last_row) for kernel in kernels],
        "name": [strings.index(demangled(name)) for name in names],
        "short": [strings.index(name if panel.kinds else short_name(name)) for name in names],
        "kind": [strings.index(kind) for kind in panel.kinds or map(kind_of, names)],
        "layer": [strings.index(kernel.layer) for kernel in kernels],
        "phase": [strings.index(kernel.phase) for kernel in kernels],
        "fragment": [kernel.fragment for kernel in kernels],
        "alone": [_rounded(kernel.alone_us, 2) for kernel in kernels],
        "launch": [strings.index(text) for text in _describe_launches(kernels, panel)],
        "operation": [kernel.operation for kernel in kernels],
        "operations": {
            "name": [strings.index(operation.name) for operation in operations],
            "layer": [strings.index(operation.layer) for operation in operations],
            "site": [operation.site for operation in operations],
            "shapes": [
                strings.index(_describe_shapes(operation.input_shapes, operation.output_shapes))
                for operation in operations
            ],
            "waits": panel.waits or {},
            "after": [operation.after for operation in operations],
            "critical": critical_path_of(operations).operations,
        },
    }


def _describe_launches(kernels: Sequence[Kernel], panel: Panel) -> list[str | None]:
    """Describe every kernel's launch. Few launch configurations are distinct, so each is formatted only once."""
    configurations = [
        (kernel.grid, kernel.block, kernel.registers, kernel.shared_bytes, kernel.lane if panel.partition_sms else None)
        for kernel in kernels
    ]
    examples = dict(zip(configurations, kernels, strict=True))
    descriptions = {
        configuration: describe_launch(kernel, panel.device, panel.partition_sms)
        for configuration, kernel in examples.items()
    }
    return [descriptions[configuration] for configuration in configurations]


def describe_launch(
    kernel: Kernel, device: Device | None, partition_sms: PartitionSms | None, *, brief: bool = False
) -> str | None:
    """Describe a kernel's launch configuration and how much of the GPU, or of its partition, it fills."""
    if not (kernel.grid and kernel.block):
        return None
    parts = [f"grid {wording.shape(kernel.grid)}", f"block {wording.shape(kernel.block)}"]
    if kernel.registers and not brief:
        parts.append(f"{kernel.registers} registers")
    if kernel.shared_bytes and not brief:
        parts.append(f"{kernel.shared_bytes / 1024:.3g} KiB shared")
    share = fill(kernel, device, partition_sms) if device else None
    if share is not None:
        amount = wording.percent(share) if share >= 0.01 else "under 1%"
        if partition_sms:
            parts.append(f"fills {amount} of its partition")
        else:
            parts.append(f"fills {amount}" if brief else f"fills {amount} of the GPU")
    return ", ".join(parts)


@lru_cache(maxsize=4096)
def _describe_shapes(input_shapes: tuple[Shape, ...], output_shapes: tuple[Shape, ...]) -> str:
    """Return an operation's shapes as `inputs → outputs`. In-place and fused operations may list no outputs."""
    inputs = ", ".join(map(wording.shape, input_shapes))
    outputs = ", ".join(map(wording.shape, output_shapes))
    return f"{inputs or 'nothing'} → {outputs or 'in place'}"


def layer_table_payload(run: Run) -> Payload:
    """Return the JSON for the table of time per layer, with the fastest schedule first."""
    traced = [result for result in run.results if result.timeline and result.operations and result.schedule != EAGER]
    schedules = []
    for result in sorted(traced, key=lambda result: result.step_ms):
        layers = layer_totals(run, result, critical_path_of(result.operations))
        schedules.append(
            {
                "name": result.schedule,
                "laneNoun": wording.lane_noun(run, result),
                "overlaps": result.lanes > 1,
                "rows": [_layer_row(totals, run.device, result.partition_sms) for totals in layers],
            }
        )
    return {"schedules": schedules, "predicted": run.predicted is not None}


def _layer_row(totals: LayerTotals, device: Device, partition_sms: PartitionSms | None) -> list[Any]:
    """Return a layer's cells, in the order of the columns that the script draws."""
    return [
        totals.layer,
        ", ".join(map(wording.shape, totals.output_shapes)) or wording.DASH,
        totals.kernels,
        _rounded(totals.serial_us, 1),
        round(totals.time_us, 1),
        _rounded(totals.stretch, 2),
        round(totals.critical_us, 1),
        ", ".join(map(str, totals.lanes)),
        describe_launch(totals.longest, device, partition_sms, brief=True),
    ]


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
