"""Work out the output shape of each call of each module.

A Run records two things: the shape that each module returned from its *first* call, and the shapes that each operation
wrote. Neither is enough alone. A module may be called again on another size, and its last operation may write a tensor
that is then viewed: a Linear writes (batch × tokens, features) and returns (batch, tokens, features).
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..runs.run import TOP_LEVEL, Layer, OperationNode, Run, ScheduleResult, Shape
from ..spec.schedules import OWN_KERNELS

BUCKETED_CAST = "cast_all"  # One operation that casts the weights of many layers.


@dataclass(frozen=True)
class _Site:
    """A part of the forward pass that stays inside one module, described by its last operation."""

    number: int
    layer: str
    written: Shape | None
    read_as: frozenset[Shape]  # The input shapes of the operations that depend on it.


def modules_around(layer: str) -> list[str]:
    """Return the modules that contain `layer`, outermost first. PyTorch nests names with dots, Caffe with slashes."""
    return [layer[: separator.start()] for separator in re.finditer(r"[./]", layer)]


def unfused_result(run: Run) -> ScheduleResult | None:
    """Return a schedule that leaves every layer whole, preferably serial. All schedules share its site numbers."""
    whole = [
        result
        for result in run.results
        if result.operations
        and not result.fused
        and OWN_KERNELS not in result.effective_spec
        and not result.effective_spec.splits_batch_by
        and all(operation.part is None for operation in result.operations)
    ]
    return min(whole, key=lambda result: result is not run.baseline, default=None)


class OutputShapes:
    """The output shapes of a step's module calls. A shape that cannot be established is None."""

    def __init__(self, layers: Sequence[Layer], operations: Sequence[OperationNode]) -> None:
        """`operations` must be unfused and cover the whole batch."""
        self._first_output = {layer.name: layer.output_shape for layer in layers}
        self._containers = {TOP_LEVEL} | {module for layer in layers for module in modules_around(layer.name)}
        sites = _forward_sites(operations)
        self._layer_at = {site.number: site.layer for site in sites}
        self._at_site = {site.number: site.written for site in sites}
        self._returned: dict[str, dict[int, Shape | None]] = defaultdict(dict)

        calls = self._calls_by_module(sites)
        # Leaves go first, because a container's output is usually that of its last leaf.
        for module in sorted(calls, key=lambda name: name in self._containers):
            for call, shape in zip(calls[module], self._resolve(module, calls[module]), strict=True):
                self._returned[module].update({site.number: shape for site in call})
                if module not in self._containers:
                    self._at_site[call[-1].number] = shape

    @classmethod
    def of_run(cls, run: Run) -> "OutputShapes":
        """Read the shapes from a schedule that leaves every layer whole."""
        whole = unfused_result(run)
        return cls(run.workload.layers, whole.operations if whole else ())

    def at_site(self, site: int, layer: str) -> Shape | None:
        """Return what a leaf module returned at `site`, or what a container's own code computed there."""
        return self._at_site[site] if self._layer_at.get(site) == layer else None

    def returned_by(self, module: str, site: int) -> Shape | None:
        """Return the output shape of the call of `module` that includes `site`."""
        return self._returned.get(module, {}).get(site)

    def distinct(self, module: str) -> tuple[Shape, ...]:
        """Return the different shapes that `module` returns, in call order, or none unless all of them are known."""
        shapes = list(self._returned.get(module, {}).values())
        if self._first_output.get(module) is None or None in shapes:
            return ()
        return tuple(dict.fromkeys(shape for shape in shapes if shape is not None))

    def _calls_by_module(self, sites: Sequence[_Site]) -> dict[str, list[list[_Site]]]:
        """Group sites into calls: one site for a leaf, and consecutive sites for a container."""
        calls: dict[str, list[list[_Site]]] = defaultdict(list)
        previous: list[str] = []
        for site in sites:
            modules = [*modules_around(site.layer), site.layer]
            if site.layer in self._first_output and site.layer != TOP_LEVEL:
                modules.append(TOP_LEVEL)
            for module in modules:
                if module in previous and module in self._containers:
                    calls[module][-1].append(site)
                else:
                    calls[module].append([site])
            previous = modules
        return calls

    def _resolve(self, module: str, calls: Sequence[Sequence[_Site]]) -> list[Shape | None]:
        """Return the output shape of each of a module's calls."""
        written = [self._at_site[call[-1].number] for call in calls]
        first_output = self._first_output.get(module)
        # A ModuleList is never called itself, so it has no recorded output.
        if first_output is None or written[0] == first_output:
            return written

        leaf_calls = Counter(site.layer for site in calls[0] if site.layer not in self._containers)
        if len(calls) == 1 and max(leaf_calls.values(), default=1) == 1:
            return [first_output]
        if written[0] is None or math.prod(written[0]) != math.prod(first_output):
            return [None] * len(calls)

        # The output is a view of what was written. A later call has the same view only if its readers confirm it.
        shapes: list[Shape | None] = [first_output]
        for call, shape in zip(calls[1:], written[1:], strict=True):
            confirmed = shape == written[0] and first_output in call[-1].read_as
            shapes.append(first_output if confirmed else None)
        return shapes


def _forward_sites(operations: Sequence[OperationNode]) -> list[_Site]:
    """Return the sites of the forward pass, in order. Of several micro-batches, only the first counts."""
    last_at_site: dict[int, int] = {}
    read_as: dict[int, set[Shape]] = defaultdict(set)
    for index, operation in enumerate(operations):
        if operation.phase == "backward" or operation.fragment or operation.name == BUCKETED_CAST:
            continue
        if operation.site is not None:
            last_at_site[operation.site] = index
        for source in operation.after:
            read_as[source].update(operation.input_shapes)
    return [
        _Site(
            number=site,
            layer=operations[index].layer,
            written=next(iter(operations[index].output_shapes), None),
            read_as=frozenset(read_as[index]),
        )
        for site, index in sorted(last_at_site.items())
    ]
