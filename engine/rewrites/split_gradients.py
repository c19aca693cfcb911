"""Tape-to-Tape rewrites that expose independent work and leave the maths as it was."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..tape.effects import accesses
from ..tape.tape import Operation, Tape, View

FUSED_OPTIMIZERS = {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}
# About what one multi-tensor kernel launch takes, and enough work to be worth a launch.
_BUCKET_TENSORS = 32
_BUCKET_BYTES = 16 * 2**20


def split_weight_gradients(tape: Tape) -> Tape:
    """Compute a convolution's input gradient apart from its weight gradient.

    Only the input gradient is needed by the layer before, so the rest leaves the critical path.
    """
    operations: list[Operation] = []
    for operation in tape.operations:
        if operation.name == "convolution_backward":
            operations += _convolution_parts(operation, tape.device)
        else:
            operations.append(operation)
    return replace(tape, operations=tuple(operations))


def _convolution_parts(whole: Operation, device: torch.device) -> Iterator[Operation]:
    *arguments, wanted = whole.args

    def part(role: str, *outputs: int) -> Iterator[Operation]:
        mask = [bool(wanted[index]) and index in outputs for index in range(3)]
        results = tuple(view if keep else None for view, keep in zip(whole.results, mask, strict=True))
        if any(mask):
            allocates = tuple(view.buffer for view in results if view)
            yield replace(whole, args=(*arguments, mask), results=results, allocates=allocates, role=role)

    yield from part("input gradient", 0)
    if device.type != "cuda":  # oneDNN gets the bias gradient from the same pass as the weight's.
        yield from part("weight gradient", 1, 2)
        return
    yield from part("weight gradient", 1)
    if wanted[2] and (bias := whole.results[2]):
        gradient = arguments[0]
        dimensions = [0, *range(2, len(gradient.sizes))]
        total = torch.ops.aten.sum.dim_IntList  # What convolution_backward itself calls on CUDA.
        yield Operation(total, (gradient, dimensions), {}, (bias,), (bias.buffer,), whole.origin, "bias gradient")


def update_early(tape: Tape) -> Tape:
    """Cut the fused optimizer call into buckets, so that each can run once its gradients exist."""
    written_at: dict[int, int] = {}
    operations: list[Operation] = []
    for position, operation in enumerate(tape.operations):
        if operation.name in FUSED_OPTIMIZERS:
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
