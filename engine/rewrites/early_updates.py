"""Cut the fused optimizer call into buckets, so that each can run once its gradients exist."""

from dataclasses import replace

from ..tape.effects import accesses
from ..tape.tape import Operation, Tape, View
from ..tape.work import FUSED_OPTIMIZERS
from .rewrite import rewrite

# About what one multi-tensor kernel launch takes, and enough work to be worth a launch.
_BUCKET_TENSORS = 32
_BUCKET_BYTES = 16 * 2**20


@rewrite(changes_rounding=False)
def update_early(tape: Tape) -> Tape:
    written_at: dict[int, int] = {}
    operations: list[Operation] = []
    for position, operation in enumerate(tape.operations):
        if operation.kind in FUSED_OPTIMIZERS and operation.part is None:
            operations += [_select(operation, bucket) for bucket in _buckets(operation.args[1], written_at)]
        else:
            operations.append(operation)
            written_at.update((a.buffer, position) for a in accesses(operation, tape) if a.writes)
    return replace(tape, operations=tuple(operations))


def _buckets(gradients: list[View], written_at: dict[int, int]) -> list[list[int]]:
    """Group gradients by when they are ready. The last bucket overlaps nothing, so it is the smallest."""
    latest_first = sorted(range(len(gradients)), key=lambda at: -written_at.get(gradients[at].buffer, 0))
    buckets: list[list[int]] = [[]]
    size = 0
    for index in latest_first:
        start, stop = gradients[index].byte_range
        full = len(buckets[-1]) >= min(3 ** len(buckets), _BUCKET_TENSORS)
        if buckets[-1] and (full or size + stop - start > _BUCKET_BYTES):
            buckets.append([])
            size = 0
        buckets[-1].append(index)
        size += stop - start
    return buckets[::-1]


def _select(operation: Operation, bucket: list[int]) -> Operation:
    lists = tuple([views[index] for index in bucket] if views else views for views in operation.args)
    return replace(operation, args=lists)
