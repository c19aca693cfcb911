"""Compute a convolution's input gradient apart from its weight gradient.

Only the input gradient is needed by the layer before, so the rest leaves the critical path.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..tape.tape import Operation, Tape
from .rewrite import rewrite


@rewrite(changes_rounding=False)
def split_weight_gradients(tape: Tape) -> Tape:
    operations: list[Operation] = []
    for operation in tape.operations:
        if operation.operator == torch.ops.aten.convolution_backward.default and operation.role is None:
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
