"""How much arithmetic an operation does and how many bytes it moves, counted from its shapes."""

import math

from .effects import written_parameters
from .tape import ExternKernel, Operation, View, leaves

CONVOLUTIONS = {"convolution", "convolution_backward"}
MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
FUSED_OPTIMIZERS = {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}


def flops(operation: Operation) -> int:
    """Two for each multiply-add of a convolution, matrix product or attention. Other arithmetic counts as none."""
    named = operation.named_arguments()
    if isinstance(operation.operator, ExternKernel):
        return operation.operator.flops
    if operation.kind in CONVOLUTIONS:
        output = named.get("grad_output") or operation.results[0]
        positions = named["input"] if named.get("transposed") else output
        passes = sum(named.get("output_mask", [True])[:2])
        return 2 * passes * positions.count * math.prod(named["weight"].sizes[1:]) if positions else 0
    if operation.kind in MATRIX_PRODUCTS:
        left, right = operation.args[-2:]
        return 2 * left.count * right.sizes[-1]
    if "scaled_dot_product" in operation.kind:
        products = 5 if "backward" in operation.kind else 2
        return 2 * products * named["query"].count * named["key"].sizes[-2]
    return 0


def bytes_moved(operation: Operation) -> int:
    """The least traffic: each input read once and each output written once."""
    if operation.kind.startswith("empty"):
        return 0
    named, written = operation.named_arguments(), written_parameters(operation)
    if "output_mask" in named and operation.kind in CONVOLUTIONS:  # Each gradient needs only the other's input.
        wanted = dict(zip(("weight", "input"), named["output_mask"], strict=False))
        named = {name: value for name, value in named.items() if wanted.get(name, True)}
    read = set(leaves(list(named.values()), View))
    changed = {view for name in written for view in leaves(named.get(name), View)}
    changed |= {view for view in operation.results if view and view.buffer in operation.allocates}
    read -= set(operation.creates)
    return sum(map(_bytes, read)) + sum(map(_bytes, changed))


def _bytes(view: View) -> int:
    start, stop = view.byte_range
    return min(stop - start, view.count * view.dtype.itemsize)
