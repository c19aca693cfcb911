"""A known error in one kernel, to show what the local check can find."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..tape.effects import written_parameters
from ..tape.tape import ExternKernel, Operation, Tape, View, leaves
from ..tape.work import CONVOLUTIONS


def new_kernels(tape: Tape) -> list[int]:
    """The positions of the fused and own kernels in the two passes that write floating-point numbers."""
    return [
        position
        for position, operation in enumerate(tape.operations)
        if (isinstance(operation.operator, ExternKernel) or operation.operator.namespace == "lanework")
        if operation.kind not in CONVOLUTIONS and operation.origin.phase != "update" and _outputs(operation)
    ]


def with_error(tape: Tape, position: int, share: float) -> Tape:
    """Every floating-point output of that operation comes out too large by this share."""

    def enlarge(tensors: list[Tensor]) -> Any:
        return [tensor.mul_(1 + share) for tensor in tensors]

    operation, operations = tape.operations[position], list(tape.operations)
    routine = ExternKernel("planted error", enlarge, ("tensors",), frozenset({"tensors"}))
    operations.insert(position + 1, Operation(routine, (_outputs(operation),), {}, (), (), operation.origin))
    return replace(tape, operations=tuple(operations))


def _outputs(operation: Operation) -> list[View]:
    written = leaves([operation.argument(name) for name in sorted(written_parameters(operation))], View)
    return list(dict.fromkeys(view for view in (*written, *operation.results) if view and view.dtype.is_floating_point))
