"""The batch-parallel rewrite: shards keep their gradients private, and every worker merges a slice.

Autograd adds each shard's gradient to the total as soon as it exists, which chains the shards together.
Here the same additions wait for the end, in the same order, so the sum is the same to the last bit.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import torch

from ..runs.run import MERGE
from ..tape.effects import accesses
from ..tape.tape import Operation, Origin, Tape, View
from ..tape.work import FUSED_OPTIMIZERS
from .rewrite import rewrite

_ALIGNMENT = 64  # Cut elsewhere, a vectorised kernel would round some elements as a tail.
_ORIGIN = Origin(MERGE, "merge")

Slice = tuple[int, int, int]  # A tensor's number, a first element, and a length.


@rewrite(changes_rounding=False)
def merge_in_slices(tape: Tape, workers: int) -> Tape:
    gradients = {view.buffer: at for at, (key, view) in enumerate(tape.outputs.items()) if key.kind == "gradient"}
    operations: list[Operation] = []
    pending: dict[int, list[Operation]] = defaultdict(list)  # Additions put off, by their total's buffer.
    needed: set[int] = set()  # The buffers that those additions read.

    def merges() -> Iterator[Operation]:
        """In the optimizer's order, so that a worker updates the very slice that it merged, and waits for no other."""
        return _merges([pending[total] for total in sorted(pending, key=gradients.__getitem__)], workers)

    for operation in tape.operations:
        if _accumulates(operation, gradients, pending) and operation.args[0].buffer not in needed:
            pending[operation.args[0].buffer].append(operation)
            needed.add(operation.args[1].buffer)
            continue
        if any(a.buffer in pending or (a.writes and a.buffer in needed) for a in accesses(operation, tape)):
            operations += merges()
            pending.clear()
            needed.clear()
        operations += _sliced_update(operation, workers) if operation.kind in FUSED_OPTIMIZERS else [operation]
    operations += merges()
    return replace(tape, operations=tuple(operations))


def _accumulates(operation: Operation, gradients: Container[int], pending: dict[int, list[Operation]]) -> bool:
    if operation.operator != torch.ops.aten.add_.Tensor or operation.origin.phase != "backward" or operation.kwargs:
        return False
    total, share = operation.args
    return (
        total.buffer in gradients
        and isinstance(share, View)
        and share.buffer not in pending
        and (total.buffer not in pending or pending[total.buffer][0].args[0] == total)
        and share.dtype == total.dtype
        and total.is_dense
        and total.laid_out_like(share)
    )


def _slices(counts: Sequence[int], workers: int) -> list[list[Slice]]:
    """Lay the tensors end to end, and give each worker an equal stretch."""
    share = sum(counts) // workers + 1
    owned: list[list[Slice]] = [[] for _ in range(workers)]
    passed = 0
    for number, count in enumerate(counts):
        start = 0
        while start < count:
            worker = (passed + start) // share
            stop = min(-((passed - (worker + 1) * share) // _ALIGNMENT) * _ALIGNMENT, count)
            owned[worker].append((number, start, stop - start))
            start = stop
        passed += count
    return owned


def _merges(chains: list[list[Operation]], workers: int) -> Iterator[Operation]:
    owned = _slices([chain[0].args[0].count for chain in chains], workers)
    for shard in range(max(map(len, chains), default=0)):
        for worker, slices in enumerate(owned):
            pairs = [
                [view.flat().narrow(0, start, length) for view in chains[number][shard].args]
                for number, start, length in slices
                if shard < len(chains[number])
            ]
            if pairs:
                args = tuple(map(list, zip(*pairs, strict=True)))
                yield Operation(torch.ops.aten._foreach_add_.List, args, {}, (), (), _ORIGIN, part=worker)


def _sliced_update(whole: Operation, workers: int) -> Iterator[Operation]:
    """A fused optimizer treats each element alone, so it can be cut anywhere."""
    lists, parameters = whole.args, whole.args[0]
    elementwise = [name != "state_steps" for name in whole.named_arguments()]
    if not all(
        view.is_dense and view.laid_out_like(parameter)
        for views, cut in zip(lists, elementwise, strict=False)
        for view, parameter in zip(views if cut else (), parameters, strict=False)
    ):
        yield whole
        return
    for worker, slices in enumerate(_slices([view.count for view in parameters], workers)):
        args = tuple(
            [views[n].flat().narrow(0, start, length) if cut else views[n] for n, start, length in slices if views]
            for views, cut in zip(lists, elementwise, strict=False)
        )
        if slices:
            yield replace(whole, args=args, part=worker)
