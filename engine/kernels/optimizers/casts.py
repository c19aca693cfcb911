"""Cast the fp32 weights to 16 bits, with a bucket of tensors in each launch.

The weights are cast at the start of each step, and no 16-bit copy is kept from the last update. Such a copy would save
reading them once, but would silently go stale whenever anything else changed a weight, such as loading a checkpoint.
"""

import torch
from torch import Tensor

from ...tape.buckets import split_into_buckets
from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import is_downcast
from ..rule import KernelRule, call, kernel
from ..tiling import tiling_for
from .multi_tensor import SLOTS, BlockTable, fill_slots

_aten = torch.ops.aten


@kernel("results")
def cast_all(sources: list[Tensor], results: list[Tensor]) -> None:
    """Copy each source into its result, which has another dtype."""
    from . import updates_triton

    tiling = tiling_for("cast")
    table = BlockTable.of(sources, tiling.elements)
    updates_triton.copy_bucket[(table.programs,)](
        X_ptrs=fill_slots(sources),
        Y_ptrs=fill_slots(results),
        first_blocks=table.first_blocks,
        numels=table.numels,
        BLOCK_SIZE=tiling.elements,
        num_warps=tiling.warps,
    )


def is_weight_cast(flow: Flow, operation: Operation) -> bool:
    """Return whether the operation casts a persistent fp32 tensor to 16 bits."""
    return is_downcast(operation) and flow.is_persistent(operation.args[0])


def stacked_weight_casts(flow: Flow, position: Position) -> dict[Position, View]:
    """Return the weight casts that only this operation reads, each with the part of the result that it is copied to.

    There are none unless the operation stacks tensors by rows, or appends rows of zeros to one.
    """
    casts = {}
    for source, target in _stacked_parts(flow, position):
        if source and source.laid_out_like(target) and source.dtype == target.dtype and not flow.outlives_step(source):
            cast, *readers = flow.users(source)
            is_only_use = readers == [position] and list(flow[position].views()).count(source) == 1
            if is_only_use and flow[cast].results == (source,) and is_weight_cast(flow, flow[cast]):
                casts[cast] = target
    return casts


def _stacked_parts(flow: Flow, position: Position) -> list[tuple[View | None, View]]:
    """Return each input of a stack with its rows of the result. None stands for zeros."""
    operation = flow[position]
    if operation.operator == _aten.cat.default and operation.argument("dim") == 0:
        sources = operation.args[0]
    elif operation.operator == _aten.constant_pad_nd.default and operation.argument("value") == 0:
        source, amounts = operation.args[:2]
        if len(amounts) != 2 * len(source.sizes) or any(amounts[:-1]) or amounts[-1] <= 0:
            return []
        sources = [source]
    else:
        return []
    result = flow.result(position)
    if any(source.sizes[1:] != result.sizes[1:] for source in sources):
        return []
    parts: list[tuple[View | None, View]] = []
    start = 0
    for source in sources:
        parts.append((source, result.narrow(0, start, source.sizes[0])))
        start += source.sizes[0]
    if start < result.sizes[0]:
        parts.append((None, result.narrow(0, start, result.sizes[0] - start)))
    return parts


def _cast_into_stack(flow: Flow, position: Position) -> None:
    """Let the casts write straight into the stack, and fill only its other parts."""
    casts = stacked_weight_casts(flow, position)
    if not casts or len(casts) > SLOTS:
        return
    origin = flow[position].origin
    sources = [flow[cast].args[0] for cast in casts]
    operations = [call(cast_all, origin, creates=[flow.result(position)], sources=sources, results=[*casts.values()])]
    for source, target in _stacked_parts(flow, position):
        if source is None:
            operations.append(Operation(_aten.zero_.default, (target,), {}, (target,), (), origin))
        elif target not in casts.values():
            operations.append(Operation(_aten.copy_.default, (target, source), {}, (target,), (), origin))
    flow.merge([*casts, position], position, *operations)


def _as_cast_all(flow: Flow, position: Position) -> Operation | None:
    """Return a weight's cast as a call of `cast_all`, which a stack's casts already are."""
    operation = flow[position]
    if operation.operator is cast_all:
        return operation
    if not is_weight_cast(flow, operation):
        return None
    result = flow.result(position)
    return call(cast_all, operation.origin, creates=[result], sources=[operation.args[0]], results=[result])


def _bucket_weight_casts(flow: Flow, first: Position) -> None:
    """Bucket this cast with all others to the same dtype whose weights do not change in between."""
    if not is_weight_cast(flow, flow[first]):
        return
    casts = {
        position: cast
        for position in flow.positions()
        if (cast := _as_cast_all(flow, position))
        and cast.creates[0].dtype == flow.result(first).dtype
        and flow.can_move([position], first)
    }
    # A stack's casts stay in one launch, since that allocates the stack. So here a bucket's size is its slots.
    for bucket in split_into_buckets(casts, max_items=SLOTS, max_size=SLOTS, size_of=lambda at: len(casts[at].args[0])):
        merged = call(
            cast_all,
            casts[bucket[0]].origin,
            creates=[view for position in bucket for view in casts[position].creates],
            sources=[view for position in bucket for view in casts[position].argument("sources")],
            results=[view for position in bucket for view in casts[position].argument("results")],
        )
        flow.merge(bucket, bucket[0], merged)


RULES = (KernelRule({"cat", "constant_pad_nd"}, _cast_into_stack), KernelRule({"_to_copy"}, _bucket_weight_casts))
