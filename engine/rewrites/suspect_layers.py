"""Marks the layers whose new kernels failed the check, so that fusion and the kernel rules leave them to PyTorch."""

from collections.abc import Collection
from dataclasses import replace

from ..tape.tape import ExternKernel, Operation, Tape


def keep_pytorch_kernels(tape: Tape, layers: Collection[str]) -> Tape:
    """Mark both passes of these layers. The updates have a check of their own, and are left as they are."""

    def marked(operation: Operation) -> Operation:
        origin = operation.origin
        if origin.layer not in layers or origin.phase == "update" or isinstance(operation.operator, ExternKernel):
            return operation
        return replace(operation, origin=replace(origin, keeps_kernel=True))

    return replace(tape, operations=tuple(map(marked, tape.operations))) if layers else tape
