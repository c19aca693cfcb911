"""The rewrite that casts many weights, or many gradients, in one kernel."""

from dataclasses import replace

import torch

from ..device.torch_private import copy_all
from ..tape.effects import accesses
from ..tape.tape import ExternKernel, Operation, Tape, View
from .rewrite import rewrite

_MOST_TENSORS = 32
_SMALL_BYTES = 2**21  # A larger tensor is worth a kernel of its own.


_CAST_ALL = ExternKernel("_to_copy", copy_all, ("results", "sources"), frozenset({"results"}))


@rewrite(changes_rounding=False)
def bucket_casts(tape: Tape) -> Tape:
    """A bucket of weights is cast where the first of them was, and one of gradients where the last was."""
    gradients = tape.kept
    first_write: dict[int, int] = {}
    touched: dict[int, list[int]] = {}
    for position, operation in enumerate(tape.operations):
        for access in accesses(operation, tape):
            touched.setdefault(access.buffer, []).append(position)
            if access.writes:
                first_write.setdefault(access.buffer, position)
    end = next((at for at, op in enumerate(tape.operations) if op.origin.phase == "update"), len(tape.operations))
    weights, late = [], []
    for position, operation in enumerate(tape.operations[:end]):
        if not _is_small_cast(operation):
            continue
        source, result = operation.args[0].buffer, operation.allocates[0]
        if source in tape.persistent and first_write.get(source, end) >= end:
            weights.append(position)
        elif result in gradients and not any(position < at < end for at in (*touched[source], *touched[result])):
            late.append(position)

    operations: list[Operation | None] = list(tape.operations)
    # What the first layer waits for, and what the last update waits for, gets the smallest bucket.
    for bucket in (*_buckets(weights, tape), *_buckets(late[::-1], tape)):
        casts = [tape.operations[position] for position in bucket]
        for position in bucket:
            operations[position] = None
        results = [view for cast in casts for view in cast.results if view]
        args = (results, [cast.args[0] for cast in casts])
        allocates = tuple(view.buffer for view in results)
        operations[bucket[0]] = Operation(
            _CAST_ALL, args, {}, (), allocates, casts[0].origin, f"{len(casts)} at once", creates=tuple(results)
        )
    return replace(tape, operations=tuple(filter(None, operations)))


def _is_small_cast(operation: Operation) -> bool:
    if operation.operator != torch.ops.aten._to_copy.default or not (result := operation.results[0]):
        return False
    source: View = operation.args[0]
    small = result.count * 4 <= _SMALL_BYTES and result.dtype.is_floating_point and source.dtype.is_floating_point
    return small and bool(source.sizes) and source.is_dense and source.strides == result.strides


def _buckets(positions: list[int], tape: Tape) -> list[list[int]]:
    by_types: dict[tuple[torch.dtype, ...], list[list[int]]] = {}
    for position in positions:
        cast = tape.operations[position]
        buckets = by_types.setdefault(tuple(view.dtype for view in (cast.args[0], *cast.results) if view), [[]])
        if len(buckets[-1]) >= min(3 ** len(buckets), _MOST_TENSORS):
            buckets.append([])
        buckets[-1].append(position)
    return [bucket for buckets in by_types.values() for bucket in buckets if len(bucket) > 1]
