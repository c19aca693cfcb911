"""Plants a known error in one kernel, to show what the local check can find."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..runtime.buffers import Buffers
from ..tape.effects import written_parameters
from ..tape.tape import ExternKernel, Operation, Tape, View, leaves
from ..tape.work import CONVOLUTIONS
from .probes import run_with_probes


def replaced_kernels(tape: Tape) -> list[int]:
    """Return the positions of the fused kernels and Lanework's own that write floating-point numbers in the passes."""
    return [
        position
        for position, operation in enumerate(tape.operations)
        if isinstance(operation.operator, ExternKernel) or operation.operator.namespace == "lanework"
        if operation.kind not in CONVOLUTIONS and operation.origin.phase != "update" and _float_outputs(operation)
    ]


def with_error(tape: Tape, position: int, share: float) -> Tape:
    """Return the tape with every floating-point output of one operation too large by `share` of its value."""

    def enlarge(tensors: list[Tensor]) -> Any:
        return [tensor.mul_(1 + share) for tensor in tensors]

    operations = list(tape.operations)
    victim = operations[position]
    kernel = ExternKernel("planted error", enlarge, ("tensors",), frozenset({"tensors"}))
    operations.insert(position + 1, Operation(kernel, (_float_outputs(victim),), {}, (), (), victim.origin))
    return replace(tape, operations=tuple(operations))


def largest_outputs(tape: Tape, positions: Collection[int]) -> dict[int, float]:
    """Take a step, and return the largest magnitude that each of these operations wrote. An error in zeros is none."""
    by_identity = {id(tape.operations[position]): position for position in positions}
    largest = {}

    def measure(operation: Operation, buffers: Buffers) -> None:
        if (position := by_identity.get(id(operation))) is not None:
            outputs = (buffers.tensor(view) for view in _float_outputs(operation) if view.count)
            largest[position] = max((float(output.abs().max()) for output in outputs), default=0.0)

    run_with_probes(tape, None, measure)
    return largest


def _float_outputs(operation: Operation) -> list[View]:
    written = leaves([operation.argument(name) for name in sorted(written_parameters(operation))], View)
    return list(dict.fromkeys(view for view in (*written, *operation.results) if view and view.dtype.is_floating_point))
