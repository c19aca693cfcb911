"""A schedule's measurements, added up by layer and by layer call."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ..runs.run import Kernel, Run, ScheduleResult, Shape
from .layer_shapes import BUCKETED_CAST, OutputShapes
from .paths import CriticalPath

UNMATCHED = "(unmatched)"


@dataclass(frozen=True)
class LayerTotals:
    layer: str
    kernels: int
    time_us: float  # Its kernels' durations in this schedule's timeline.
    serial_us: float | None  # And in serial's.
    critical_us: float
    lanes: tuple[int, ...]
    output_shapes: tuple[Shape, ...]  # One for each different shape that its calls return.
    longest: Kernel

    @property
    def stretch(self) -> float | None:
        return self.time_us / self.serial_us if self.serial_us else None


@dataclass(frozen=True)
class LayerCall:
    """One stretch of the forward pass inside one layer, with the backward work that it gives rise to."""

    site: int
    layer: str
    operations: tuple[str, ...]
    after: tuple[int, ...]  # The sites that it reads from.
    cost_us: float
    lanes_us: dict[int, float]  # Where its forward pass ran.
    critical_us: float
    on_path: bool  # In the forward pass. Backward, the path also visits each branch to add its gradient.


def _by_layer(result: ScheduleResult | None) -> dict[str, list[Kernel]]:
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in (result.timeline if result else None) or ():
        kernels[kernel.layer or UNMATCHED].append(kernel)
    return kernels


def layer_totals(run: Run, result: ScheduleResult, path: CriticalPath) -> list[LayerTotals]:
    serial = _by_layer(run.baseline)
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
        for layer, kernels in _by_layer(result).items()
    ]


def layer_calls(result: ScheduleResult, path: CriticalPath) -> list[LayerCall]:
    """In the order of the forward pass, which is topological."""
    operations, critical = result.operations, set(path.operations)
    lane_of = {launch.operation: launch.lane for launch in result.plan}
    members: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(operations):
        if node.site is not None:
            members[node.site].append(index)
    forward = {
        site: [i for i in indices if operations[i].phase != "backward" and not operations[i].fragment]
        for site, indices in sorted(members.items())
    }
    # Depending on a bucketed cast does not mean depending on the layer that it is attributed to.
    site_of = {i: site for site, indices in forward.items() for i in indices if operations[i].name != BUCKETED_CAST}
    calls = []
    for site, indices in forward.items():
        if not indices:
            continue
        lanes_us: Counter[int] = Counter()
        for index in indices:
            lanes_us.update({lane_of.get(index, 0): operations[index].cost_us})
        main = [operations[index] for index in indices if operations[index].after] or [operations[indices[-1]]]
        sources = {site_of[b] for index in indices for b in operations[index].after if b in site_of}
        calls.append(
            LayerCall(
                site=site,
                layer=operations[indices[0]].layer,
                operations=tuple(dict.fromkeys(node.name for node in main)),
                after=tuple(sorted(sources - {site})),
                cost_us=sum(operations[index].cost_us for index in members[site]),
                lanes_us=dict(lanes_us),
                critical_us=sum(operations[index].cost_us for index in members[site] if index in critical),
                on_path=not critical.isdisjoint(i for i in members[site] if operations[i].phase != "backward"),
            )
        )
    return calls


def is_within(layer: str, module: str) -> bool:
    return layer == module or layer.startswith(f"{module}.")


def module_costs_us(result: ScheduleResult) -> dict[str, float]:
    """What each layer costs, and each module that holds layers, the costliest first."""
    costs_us: dict[str, float] = defaultdict(float)
    for node in result.operations:
        parts = node.layer.split(".")
        for depth in range(1, len(parts) + 1):
            costs_us[".".join(parts[:depth])] += node.cost_us
    return dict(sorted(costs_us.items(), key=lambda item: -item[1]))
