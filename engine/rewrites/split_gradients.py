"""Compute a convolution's input gradient separately from its weight and bias gradients.

The layer before it needs only the input gradient, so the others leave the critical path.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..tape.tape import Operation, Tape
from .rewrite import rewrite

# The order of convolution_backward's results, and of its `output_mask`.
_INPUT, _WEIGHT, _BIAS = range(3)


@rewrite(changes_rounding=False)
def split_weight_gradients(tape: Tape) -> Tape:
    """Replace each `convolution_backward` with an operation for each of its gradients."""
    operations: list[Operation] = []
    for operation in tape.operations:
        if operation.operator == torch.ops.aten.convolution_backward.default and operation.role is None:
            operations += _split_backward(operation, tape.device)
        else:
            operations.append(operation)
    return replace(tape, operations=tuple(operations))


def _split_backward(whole: Operation, device: torch.device) -> Iterator[Operation]:
    *arguments, output_mask = whole.args

    def computing_only(role: str, *outputs: int) -> Iterator[Operation]:
        mask = [bool(needed) and index in outputs for index, needed in enumerate(output_mask)]
        if any(mask):
            results = tuple(view if needed else None for view, needed in zip(whole.results, mask, strict=True))
            allocates = tuple(view.buffer for view in results if view)
            yield replace(whole, args=(*arguments, mask), results=results, allocates=allocates, role=role)

    yield from computing_only("input gradient", _INPUT)
    if device.type != "cuda":  # oneDNN computes the bias gradient in the same pass as the weight gradient.
        yield from computing_only("weight gradient", _WEIGHT, _BIAS)
        return
    yield from computing_only("weight gradient", _WEIGHT)
    if output_mask[_BIAS] and (bias := whole.results[_BIAS]):
        gradient = arguments[0]
        dims = [0, *range(2, len(gradient.sizes))]
        operator = torch.ops.aten.sum.dim_IntList  # What convolution_backward itself calls on CUDA.
        yield Operation(operator, (gradient, dims), {}, (bias,), (bias.buffer,), whole.origin, role="bias gradient")
