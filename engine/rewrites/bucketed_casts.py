"""Cast many small weights, or many small gradients, in one kernel."""

from collections import defaultdict
from dataclasses import replace

import torch

from ..device.torch_private import copy_all
from ..tape.buckets import split_into_buckets
from ..tape.effects import accesses
from ..tape.tape import ExternKernel, Operation, Tape, View
from .rewrite import rewrite

_MAX_BUCKET_TENSORS = 32
_MAX_ELEMENTS = 2**19  # A larger tensor is worth a kernel of its own.
_CAST_ALL = ExternKernel("_to_copy", copy_all, ("results", "sources"), writes=frozenset({"results"}))


@rewrite(changes_rounding=False)
def bucket_casts(tape: Tape) -> Tape:
    """Cast each bucket of weights where the first of them was cast, and each bucket of gradients where the last was."""
    weight_casts, gradient_casts = _movable_casts(tape)
    operations = dict(enumerate(tape.operations))
    # The smallest buckets go to the weights that the first layer waits for, and the gradients that are ready last.
    for bucket in (*_buckets(weight_casts, tape), *_buckets(gradient_casts[::-1], tape)):
        casts = [tape.operations[position] for position in bucket]
        results = [view for cast in casts for view in cast.results if view]
        operations[bucket[0]] = Operation(
            operator=_CAST_ALL,
            args=(results, [cast.args[0] for cast in casts]),
            kwargs={},
            results=(),
            allocates=tuple(view.buffer for view in results),
            origin=casts[0].origin,
            role=f"{len(casts)} at once",
            creates=tuple(results),
        )
        for position in bucket[1:]:
            del operations[position]
    return replace(tape, operations=tuple(operations.values()))


def _movable_casts(tape: Tape) -> tuple[list[int], list[int]]:
    """Return the positions of the weights' casts that can run earlier, and of the gradients' that can run later."""
    phases = [operation.origin.phase for operation in tape.operations]
    before_update = tape.operations[: phases.index("update")] if "update" in phases else tape.operations
    written: set[int] = set()
    last_use: dict[int, int] = {}
    for position, operation in enumerate(before_update):
        for access in accesses(operation, tape):
            last_use[access.buffer] = position
            if access.writes:
                written.add(access.buffer)

    outputs = tape.kept
    weight_casts, gradient_casts = [], []
    for position, operation in enumerate(before_update):
        if not _is_small_cast(operation):
            continue
        source, result = operation.args[0].buffer, operation.allocates[0]
        if source in tape.persistent and source not in written:
            weight_casts.append(position)
        elif result in outputs and last_use[source] == last_use[result] == position:
            gradient_casts.append(position)
    return weight_casts, gradient_casts


def _is_small_cast(operation: Operation) -> bool:
    if operation.operator != torch.ops.aten._to_copy.default or not (result := operation.results[0]):
        return False
    source: View = operation.args[0]
    if result.count > _MAX_ELEMENTS or not result.dtype.is_floating_point or not source.dtype.is_floating_point:
        return False
    return bool(source.sizes) and source.is_dense and source.strides == result.strides


def _buckets(positions: list[int], tape: Tape) -> list[list[int]]:
    """Bucket the casts between the same two dtypes. A cast that would be alone in its bucket is left out."""
    by_dtypes: dict[tuple[torch.dtype, ...], list[int]] = defaultdict(list)
    for position in positions:
        cast = tape.operations[position]
        by_dtypes[tuple(view.dtype for view in (cast.args[0], *cast.results) if view)].append(position)
    buckets = []
    for casts in by_dtypes.values():
        buckets += split_into_buckets(casts, max_items=_MAX_BUCKET_TENSORS)
    return [bucket for bucket in buckets if len(bucket) > 1]
