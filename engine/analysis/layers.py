"""Add up a schedule's measurements by layer and by layer call."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import get_args

from ..runs.run import Kernel, OperationNode, Phase, Run, ScheduleResult, Shape
from .layer_shapes import BUCKETED_CAST, OutputShapes, unfused_result
from .paths import CriticalPath, critical_path_of

UNMATCHED = "(unmatched)"


@dataclass(frozen=True)
class LayerTotals:
    layer: str
    kernels: int
    time_us: float  # The sum of its kernels' durations in this schedule's timeline.
    serial_us: float | None  # The same in serial's timeline.
    critical_us: float  # Its time on the critical path.
    lanes: tuple[int, ...]
    output_shapes: tuple[Shape, ...]  # One for each different shape that its calls return.
    longest: Kernel

    @property
    def stretch(self) -> float | None:
        """How many times longer its kernels take than under serial."""
        return self.time_us / self.serial_us if self.serial_us else None


@dataclass(frozen=True)
class LayerCall:
    """One segment of the forward pass inside one layer, together with its backward work."""

    site: int
    layer: str
    operations: tuple[str, ...]
    after: tuple[int, ...]  # The sites that it reads from.
    cost_us: float
    lanes_us: dict[int, float]  # Its forward pass's time on each lane.
    critical_us: float
    on_path: bool  # Only the forward pass counts: backward, the critical path visits every branch to add its gradient.
    fused: bool = False  # Its forward pass ran inside a kernel that is counted under another layer.


@dataclass(frozen=True)
class StepTask:
    """Work that belongs to no layer call, such as the optimizer's update or an all-reduce."""

    layer: str
    phase: Phase
    operations: tuple[str, ...]
    cost_us: float
    lanes_us: dict[int, float]
    critical_us: float


def _kernels_by_layer(result: ScheduleResult | None) -> dict[str, list[Kernel]]:
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in (result.timeline if result else None) or ():
        kernels[kernel.layer or UNMATCHED].append(kernel)
    return kernels


def layer_totals(run: Run, result: ScheduleResult, path: CriticalPath) -> list[LayerTotals]:
    """Return the totals of each layer in the result's timeline."""
    serial = _kernels_by_layer(run.baseline)
    shapes = OutputShapes.of_run(run)
    return [
        LayerTotals(
            layer=layer,
            kernels=len(kernels),
            time_us=sum(kernel.duration_us for kernel in kernels),
            serial_us=sum(kernel.duration_us for kernel in serial[layer]) if layer in serial else None,
            critical_us=path.layers_us.get(layer, 0.0),
            lanes=tuple(sorted({kernel.lane for kernel in kernels if kernel.lane is not None})),
            output_shapes=shapes.distinct(layer),
            longest=max(kernels, key=lambda kernel: kernel.duration_us),
        )
        for layer, kernels in _kernels_by_layer(result).items()
    ]


def layer_calls(result: ScheduleResult, path: CriticalPath) -> list[LayerCall]:
    """Return the layer calls in the order of the forward pass, which is a topological order."""
    operations = result.operations
    critical = set(path.operations)
    lane_of = {launch.operation: launch.lane for launch in result.plan}
    all_at_site: dict[int, list[int]] = defaultdict(list)
    forward_at_site: dict[int, list[int]] = defaultdict(list)  # Of several micro-batches, only the first.
    for index, node in enumerate(operations):
        if node.site is not None:
            all_at_site[node.site].append(index)
            if node.phase != "backward" and not node.fragment:
                forward_at_site[node.site].append(index)
    # Depending on a bucketed cast does not mean depending on the layer that it is attributed to.
    site_of = {
        index: site
        for site, forward in forward_at_site.items()
        for index in forward
        if operations[index].name != BUCKETED_CAST
    }

    calls = []
    for site, forward in sorted(forward_at_site.items()):
        lanes_us: dict[int, float] = defaultdict(float)
        for index in forward:
            lanes_us[lane_of.get(index, 0)] += operations[index].cost_us
        # An operation with no dependency only prepares something, such as a cast of the weights.
        main = [index for index in forward if operations[index].after] or forward[-1:]
        sources = {site_of[source] for index in forward for source in operations[index].after if source in site_of}
        on_critical_path = [operations[index] for index in all_at_site[site] if index in critical]
        calls.append(
            LayerCall(
                site=site,
                layer=operations[forward[0]].layer,
                operations=tuple(dict.fromkeys(operations[index].name for index in main)),
                after=tuple(sorted(sources - {site})),
                cost_us=sum(operations[index].cost_us for index in all_at_site[site]),
                lanes_us=dict(lanes_us),
                critical_us=sum(node.cost_us for node in on_critical_path),
                on_path=any(node.phase != "backward" for node in on_critical_path),
            )
        )
    return calls


def calls_as_written(run: Run, result: ScheduleResult, path: CriticalPath) -> list[LayerCall]:
    """Return the network's own layer calls and edges, with the times of `result`, which may have fused some away."""
    measured = {call.site: call for call in layer_calls(result, path)}
    unfused = unfused_result(run)
    if unfused is None or unfused is result:
        return list(measured.values())

    costs_us: dict[int | None, float] = defaultdict(float)  # A layer that is fused forward may still run backward.
    for node in result.operations:
        costs_us[node.site] += node.cost_us
    calls = dict(measured)
    for call in layer_calls(unfused, critical_path_of(unfused.operations)):
        if call.site in measured:
            calls[call.site] = replace(
                measured[call.site], layer=call.layer, operations=call.operations, after=call.after
            )
        else:
            cost_us = costs_us[call.site]
            calls[call.site] = replace(call, cost_us=cost_us, lanes_us={}, critical_us=0.0, on_path=False, fused=True)
    return _with_unbroken_path([calls[site] for site in sorted(calls)])


def _with_unbroken_path(calls: list[LayerCall]) -> list[LayerCall]:
    """Put on the critical path each fused call that lies between two calls on it."""
    downstream = {call.site for call in calls if call.on_path}
    for call in calls:
        if call.fused and downstream.intersection(call.after):
            downstream.add(call.site)
    feeding_path: set[int] = set()
    on_path = set()
    for call in reversed(calls):
        if call.on_path or (call.fused and call.site in downstream and call.site in feeding_path):
            on_path.add(call.site)
            feeding_path.update(call.after)
    return [replace(call, on_path=call.site in on_path) for call in calls]


def step_tasks(result: ScheduleResult, path: CriticalPath) -> list[StepTask]:
    """Return the work outside every layer call, in the order of its phases."""
    critical = set(path.operations)
    lane_of = {launch.operation: launch.lane for launch in result.plan}
    by_layer: dict[str, dict[int, OperationNode]] = defaultdict(dict)
    for index, node in enumerate(result.operations):
        if node.site is None:
            by_layer[node.layer][index] = node

    tasks = []
    for layer, nodes in by_layer.items():
        lanes_us: dict[int, float] = defaultdict(float)
        for index, node in nodes.items():
            lanes_us[lane_of.get(index, 0)] += node.cost_us
        tasks.append(
            StepTask(
                layer=layer,
                phase=max(nodes.values(), key=lambda node: node.cost_us).phase,
                operations=tuple(dict.fromkeys(node.name for node in nodes.values())),
                cost_us=sum(lanes_us.values()),
                lanes_us=dict(lanes_us),
                critical_us=sum(node.cost_us for index, node in nodes.items() if index in critical),
            )
        )
    return sorted(tasks, key=lambda task: get_args(Phase).index(task.phase))


def is_within(layer: str, module: str) -> bool:
    """Return whether `layer` is `module` or one of its submodules."""
    return layer == module or layer.startswith(f"{module}.")


def module_costs_us(result: ScheduleResult) -> dict[str, float]:
    """Return the cost of each layer and of each module that contains layers, costliest first."""
    costs_us: dict[str, float] = defaultdict(float)
    for node in result.operations:
        parts = node.layer.split(".")
        for depth in range(1, len(parts) + 1):
            costs_us[".".join(parts[:depth])] += node.cost_us
    return dict(sorted(costs_us.items(), key=lambda item: -item[1]))
