"""Split the fused optimizer's call into buckets, so that each can run as soon as its gradients exist."""

from dataclasses import replace

from ..kernels.optimizers.fused_optimizers import with_only_weights
from ..tape.buckets import split_into_buckets
from ..tape.effects import accesses
from ..tape.tape import Operation, Tape, View
from ..tape.work import FUSED_OPTIMIZERS
from .rewrite import rewrite

# About what one of PyTorch's multi-tensor launches takes, and enough work to be worth a launch.
_MAX_BUCKET_TENSORS = 32
_MAX_BUCKET_BYTES = 16 * 2**20


@rewrite(changes_rounding=False)
def update_early(tape: Tape) -> Tape:
    """Replace each fused optimizer's call with one call for each bucket of weights."""
    last_write: dict[int, int] = {}  # A position, by buffer.
    operations: list[Operation] = []
    for position, operation in enumerate(tape.operations):
        if operation.kind in FUSED_OPTIMIZERS and operation.part is None:
            operations += [with_only_weights(operation, bucket) for bucket in _buckets(operation.args[1], last_write)]
        else:
            operations.append(operation)
            last_write.update((access.buffer, position) for access in accesses(operation, tape) if access.writes)
    return replace(tape, operations=tuple(operations))


def _buckets(gradients: list[View], last_write: dict[int, int]) -> list[list[int]]:
    """Return buckets of the gradients' indices, in the order that they are ready. The last bucket is the smallest."""

    def bytes_of(index: int) -> int:
        start, stop = gradients[index].byte_range
        return stop - start

    latest_first = sorted(range(len(gradients)), key=lambda index: -last_write.get(gradients[index].buffer, 0))
    buckets = split_into_buckets(
        latest_first, max_items=_MAX_BUCKET_TENSORS, max_size=_MAX_BUCKET_BYTES, size_of=bytes_of
    )
    return buckets[::-1]
