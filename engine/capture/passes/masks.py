"""Records indexing by a mask with a fixed shape, if the mask follows from the arguments and keeps its count.

    edges[:, edges[0] != edges[1]]   ─▶   count = mask.sum().item()           a value guard
                                          edges[:, nonzero_static(mask, count)]

Graph networks do this to the same graph in every step. A count that keeps changing is still a graph break.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import Operator, operator_name, tensor_version
from ...errors import GraphBreak
from ..data_dependent_reads import ClassifiedReads, DataDependentRead
from ..operator_call import OperatorCall
from ..recorder import Recorder

_aten = torch.ops.aten
_COUNTS_MASK = "makes a tensor whose shape depends on values (index)"
_SCATTERS = ("index_put", "index_put_", "_index_put_impl_")
_MAX_COUNTS = 2  # For one shape of the arguments.


class MaskRecorder(Recorder):
    """A recorder that gives indexing operators the positions of a mask's true elements, in place of the mask."""

    @cached_property
    def _positions(self) -> dict[Hashable, Tensor]:
        """By the mask's view and version."""
        return {}

    def _run_operator(self, call: OperatorCall) -> None:
        assert isinstance(call.operator, Operator)
        # The backward pass of indexing scatters with the same mask. Any other scatter has a fixed shape as it is.
        if call.operator is _aten.index.Tensor or (self._positions and operator_name(call.operator) in _SCATTERS):
            source, indices, *others = call.args
            call.args = source, self._without_masks(source, indices, call.operator is _aten.index.Tensor), *others
        super()._run_operator(call)

    def _without_masks(self, source: Tensor, indices: Sequence[Tensor | None], may_count: bool) -> list[Tensor | None]:
        result: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                result.append(index)
                continue
            fits = index.dim() > 0 and index.shape == source.shape[len(result) : len(result) + index.dim()]
            is_plain = type(index) is Tensor and index.dtype == torch.bool
            if not (fits and is_plain and index.device == source.device == self._device):
                return list(indices)
            key = self.view(index), tensor_version(index)
            if key not in self._positions and not may_count:
                return list(indices)
            if may_count:  # Even for a known mask, which may have been changed through `.data`.
                count = self._record(_aten._local_scalar_dense.default, self._record(_aten.sum.default, index))
                self._reads[-1] = replace(self._reads[-1], how=_COUNTS_MASK)
                self._positions[key] = self._record(_aten.nonzero_static.default, index, size=count)
            result += self._positions[key].unbind(1)
        return result

    def _record(self, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        call = OperatorCall(operator, args, kwargs)
        super()._run_operator(call)
        return call.outcome()


def mask_counts(reads: Iterable[DataDependentRead]) -> tuple[DataDependentRead, ...]:
    return tuple(read for read in reads if read.how == _COUNTS_MASK)


def classify_with_masks(
    reads: Sequence[DataDependentRead], classify: Callable[[Sequence[DataDependentRead]], ClassifiedReads]
) -> ClassifiedReads:
    """Return `classify(reads)`. A count that no value guard can give is reported as the indexing that it stands for."""
    classified = classify(reads)
    if not (classified.graph_breaks and mask_counts(reads)):
        return classified
    guarded = {(guard.origin, guard.lines) for guard in classified.value_guards}

    def as_reported(read: DataDependentRead) -> DataDependentRead:
        is_unguarded_count = read.how == _COUNTS_MASK and (read.origin, read.lines) not in guarded
        return replace(read, operation=None) if is_unguarded_count else read

    return classify(list(map(as_reported, reads)))


class MaskHistory:
    """The counts that the masks of one module's recorded calls have had."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, set[object]] = {}

    def graph_breaks(self, shapes: Hashable, counts: Sequence[DataDependentRead]) -> list[GraphBreak]:
        """Note one call's counts, and return a graph break for each mask that has by now had too many."""
        cause = (
            f"it {_COUNTS_MASK}. Those values change from step to step, and a replay would freeze them. "
            "Keep the shape fixed, and multiply by a mask"
        )
        graph_breaks = []
        for number, read in enumerate(counts):
            seen = self._counts.setdefault((shapes, number, read.lines), set())
            seen.add(read.value)
            if len(seen) > _MAX_COUNTS:
                graph_breaks.append(GraphBreak(cause, str(read.origin), read.lines))
        return graph_breaks
