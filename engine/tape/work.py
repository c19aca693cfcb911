"""Counts an operation's FLOPs and memory traffic from its shapes."""

import math

from .effects import written_parameters
from .tape import ExternKernel, Operation, View, leaves

CONVOLUTIONS = {"convolution", "convolution_backward"}
MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
FUSED_OPTIMIZERS = {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}


def flops(operation: Operation) -> int:
    """Return two FLOPs for each multiply-add of a convolution, matrix product or attention, and 0 for anything else."""
    if isinstance(operation.operator, ExternKernel):
        return operation.operator.flops
    if operation.kind in CONVOLUTIONS:
        return _convolution_flops(operation)
    if operation.kind in MATRIX_PRODUCTS:
        left, right = operation.args[-2:]
        return 2 * left.count * right.sizes[-1]
    if "scaled_dot_product" in operation.kind:
        arguments = operation.named_arguments()
        matrix_products = 5 if "backward" in operation.kind else 2
        return 2 * matrix_products * arguments["query"].count * arguments["key"].sizes[-2]
    return 0


def _convolution_flops(operation: Operation) -> int:
    arguments = operation.named_arguments()
    output = arguments.get("grad_output") or operation.results[0]
    # A filter is applied once for each output element or, in a transposed convolution, for each input element.
    positions = arguments["input"] if arguments.get("transposed") else output
    if positions is None:
        return 0
    # The input gradient and the weight gradient each cost as much as the forward pass.
    passes = sum(arguments["output_mask"][:2]) if "output_mask" in arguments else 1
    filter_size = math.prod(arguments["weight"].sizes[1:])
    return 2 * passes * positions.count * filter_size


def bytes_moved(operation: Operation) -> int:
    """Return the minimum memory traffic, with each input read once and each output written once."""
    if "bytes" not in operation.known_work:
        operation.known_work["bytes"] = _count_bytes_moved(operation)
    return operation.known_work["bytes"]


def _count_bytes_moved(operation: Operation) -> int:
    if operation.kind.startswith("empty"):
        return 0
    arguments = operation.named_arguments()
    if operation.kind in CONVOLUTIONS and "output_mask" in arguments:
        wants_input_gradient, wants_weight_gradient = arguments["output_mask"][:2]
        if not wants_input_gradient:  # Only that reads the weight.
            arguments.pop("weight", None)
        if not wants_weight_gradient:  # Only that reads the input.
            arguments.pop("input", None)
    read = set(leaves(list(arguments.values()), View)) - set(operation.creates)
    written = {view for name in written_parameters(operation) for view in leaves(arguments.get(name), View)}
    written |= {view for view in operation.results if view and view.buffer in operation.allocates}
    return sum(map(_distinct_bytes, read)) + sum(map(_distinct_bytes, written))


def _distinct_bytes(view: View) -> int:
    """A broadcast view spans fewer bytes than it has elements for, and a slice spans more."""
    start, stop = view.byte_range
    return min(stop - start, view.count * view.dtype.itemsize)
