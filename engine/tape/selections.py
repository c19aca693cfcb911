"""Recognises the operations that choose among floating-point values, such as `amax`, `sort` and `x == y`.

One rounding error can change such a choice. Worse, the backward pass of a maximum looks for the inputs that equal the
result, and finds none if only one side was rounded. So fusion and the local check both treat these operations apart.
"""

import math

import torch

from .tape import ExternKernel, Operation, View

SCATTERED_REDUCTIONS = {"scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_"}

_ALWAYS = {
    "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "cummax", "cummin",
    "sort", "topk", "kthvalue", "median", "nanmedian", "mode",
}  # fmt: skip
_COMPARISONS = {"eq", "ne", "ge", "gt", "le", "lt"}
SELECTION_KINDS = {*_ALWAYS, *_COMPARISONS, *SCATTERED_REDUCTIONS, "linalg_vector_norm"}  # Some calls of them select.


def selected_from(operation: Operation) -> list[View]:
    """Return the floating-point inputs among whose values the operation chooses. Most operations have none."""
    if isinstance(operation.operator, ExternKernel) or operation.operator.namespace != "aten":
        return []
    inputs = [view for view in operation.views() if view.dtype.is_floating_point]
    if operation.kind in SCATTERED_REDUCTIONS:
        selects = operation.argument("reduce") in ("amax", "amin")
    elif operation.kind == "linalg_vector_norm":
        selects = math.isinf(operation.argument("ord"))
    elif operation.kind in _COMPARISONS:  # As `x == x.amax()` does. A comparison with a constant seldom meets a tie.
        selects = len(set(inputs)) == 2 and operation.origin.phase == "forward"
    else:
        selects = operation.kind in _ALWAYS and torch.Tag.pointwise not in operation.tags
    return inputs if selects else []
