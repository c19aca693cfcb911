"""Compute a convolution's input gradient separately from its weight and bias gradients.

The layer before it needs only the input gradient, so the others leave the critical path.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..kernels.convolution.gradients import BIAS, INPUT, WEIGHT, with_only_gradients
from ..tape.tape import Operation, Tape
from .rewrite import rewrite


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
        if any(output_mask[index] for index in outputs):
            yield replace(with_only_gradients(whole, *outputs), role=role)

    yield from computing_only("input gradient", INPUT)
    if device.type != "cuda":  # oneDNN computes the bias gradient in the same pass as the weight gradient.
        yield from computing_only("weight gradient", WEIGHT, BIAS)
        return
    yield from computing_only("weight gradient", WEIGHT)
    if output_mask[BIAS] and (bias := whole.results[BIAS]):
        gradient = arguments[0]
        dims = [0, *range(2, len(gradient.sizes))]
        operator = torch.ops.aten.sum.dim_IntList  # What convolution_backward itself calls on CUDA.
        yield Operation(operator, (gradient, dims), {}, (bias,), (bias.buffer,), whole.origin, role="bias gradient")
