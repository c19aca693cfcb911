"""The batch-parallel rewrite: shards keep their gradients private, and each worker then merges one slice of them all.

Autograd adds each shard's gradient to the total as soon as it exists, which chains the shards together. Here the same
additions are deferred to the end. They keep their order, so the sum is bit-identical.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..runs.run import MERGE
from ..tape.effects import accesses
from ..tape.tape import Operation, Origin, Tape, View
from ..tape.work import FUSED_OPTIMIZERS
from .rewrite import rewrite

_ALIGNMENT = 64  # A vectorised kernel rounds its tail differently, so slices start at multiples of this.
_ORIGIN = Origin(MERGE, "merge")


@dataclass(frozen=True)
class _TensorSlice:
    """A range of the elements of one tensor in a list."""

    tensor: int
    start: int
    length: int

    def of(self, view: View) -> View:
        return view.flat().narrow(0, self.start, self.length)


@rewrite(changes_rounding=False)
def merge_in_slices(tape: Tape, workers: int) -> Tape:
    """Defer the additions into gradients, and divide them and the optimizer's update among the workers."""
    gradient_order = {
        view.buffer: index for index, (key, view) in enumerate(tape.outputs.items()) if key.kind == "gradient"
    }
    operations: list[Operation] = []
    deferred: dict[int, list[Operation]] = {}  # Additions, by the buffer of the gradient that they add to.
    addends: set[int] = set()  # The buffers that those additions read.

    def flush() -> None:
        # In the optimizer's order, so that a worker updates the slice that it merged, and waits for no other worker.
        chains = [deferred[buffer] for buffer in sorted(deferred, key=gradient_order.__getitem__)]
        operations.extend(_sliced_additions(chains, workers))
        deferred.clear()
        addends.clear()

    for operation in tape.operations:
        if _can_defer(operation, gradient_order, deferred) and operation.args[0].buffer not in addends:
            total, addend = operation.args
            deferred.setdefault(total.buffer, []).append(operation)
            addends.add(addend.buffer)
            continue
        used = accesses(operation, tape)
        if any(access.buffer in deferred or (access.writes and access.buffer in addends) for access in used):
            flush()
        if operation.kind in FUSED_OPTIMIZERS:
            operations.extend(_sliced_update(operation, workers))
        else:
            operations.append(operation)
    flush()
    return replace(tape, operations=tuple(operations))


def _can_defer(operation: Operation, gradients: Container[int], deferred: Mapping[int, list[Operation]]) -> bool:
    """Return whether the operation is autograd's addition of one shard's gradient to the total."""
    if operation.operator != torch.ops.aten.add_.Tensor or operation.origin.phase != "backward" or operation.kwargs:
        return False
    total, addend = operation.args
    return (
        total.buffer in gradients
        and isinstance(addend, View)
        and addend.buffer not in deferred
        and (total.buffer not in deferred or deferred[total.buffer][0].args[0] == total)
        and addend.dtype == total.dtype
        and total.is_dense
        and total.laid_out_like(addend)
    )


def _slices_by_worker(element_counts: Sequence[int], workers: int) -> list[list[_TensorSlice]]:
    """Lay the tensors end to end, and give each worker an equal range of their elements."""
    per_worker = sum(element_counts) // workers + 1
    slices: list[list[_TensorSlice]] = [[] for _ in range(workers)]
    tensor_offset = 0
    for tensor, element_count in enumerate(element_counts):
        start = 0
        while start < element_count:
            worker = (tensor_offset + start) // per_worker
            worker_end = (worker + 1) * per_worker - tensor_offset
            stop = min(math.ceil(worker_end / _ALIGNMENT) * _ALIGNMENT, element_count)
            slices[worker].append(_TensorSlice(tensor, start, stop - start))
            start = stop
        tensor_offset += element_count
    return slices


def _sliced_additions(chains: list[list[Operation]], workers: int) -> Iterator[Operation]:
    """Yield a multi-tensor addition for each shard and worker. A chain holds the additions into one gradient."""
    slices_by_worker = _slices_by_worker([chain[0].args[0].count for chain in chains], workers)
    for shard in range(max(map(len, chains), default=0)):
        for worker, slices in enumerate(slices_by_worker):
            totals, addends = [], []
            for part in slices:
                if shard < len(chains[part.tensor]):
                    total, addend = chains[part.tensor][shard].args
                    totals.append(part.of(total))
                    addends.append(part.of(addend))
            if totals:
                yield Operation(torch.ops.aten._foreach_add_.List, (totals, addends), {}, (), (), _ORIGIN, part=worker)


def _sliced_update(whole: Operation, workers: int) -> Iterator[Operation]:
    """Yield a fused optimizer's call for each worker. It updates each element on its own, so it can be cut anywhere."""
    parameters = whole.args[0]
    lists = dict(zip(whole.named_arguments(), whole.args, strict=False))
    for name, views in lists.items():
        pairs = zip(views, parameters, strict=False)
        if name != "state_steps" and not all(view.is_dense and view.laid_out_like(like) for view, like in pairs):
            yield whole
            return

    def select(name: str, slices: list[_TensorSlice]) -> list[View]:
        views = lists[name]
        if not views:
            return []
        if name == "state_steps":
            return [views[part.tensor] for part in slices]
        return [part.of(views[part.tensor]) for part in slices]

    for worker, slices in enumerate(_slices_by_worker([view.count for view in parameters], workers)):
        if slices:
            yield replace(whole, args=tuple(select(name, slices) for name in lists), part=worker)
