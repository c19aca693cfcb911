"""Cast the fp32 weights to 16 bits, with a bucket of tensors in each launch.

The weights are cast at the start of each step, and no 16-bit copy is kept from the last update. Such a copy would save
reading them once, but would silently go stale whenever anything else changed a weight, such as loading a checkpoint.
"""

from torch import Tensor

from ...tape.buckets import split_into_buckets
from ...tape.tape import Operation
from ..flow import Flow, Position
from ..layouts import is_downcast
from ..rule import KernelRule, call, kernel
from ..tiling import tiling_for
from .multi_tensor import SLOTS, BlockTable, fill_slots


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


def _bucket_weight_casts(flow: Flow, first: Position) -> None:
    """Bucket this cast with all later ones to the same dtype whose weights do not change in between."""
    if not is_weight_cast(flow, flow[first]):
        return
    casts = [
        position
        for position in flow.positions()
        if position >= first
        and is_weight_cast(flow, flow[position])
        and flow.result(position).dtype == flow.result(first).dtype
        and flow.can_move([position], first)
    ]
    for bucket in split_into_buckets(casts, max_items=SLOTS):
        sources = [flow[position].args[0] for position in bucket]
        results = [flow.result(position) for position in bucket]
        merged = call(cast_all, flow[bucket[0]].origin, creates=results, sources=sources, results=results)
        flow.merge(bucket, bucket[0], merged)


RULE = KernelRule({"_to_copy"}, _bucket_weight_casts)
