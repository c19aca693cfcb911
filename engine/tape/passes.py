"""The boundary between a module's forward and backward passes, which share one tape.

    forward ─▶ results ─▶ boundary ─▶ their gradients ─▶ backward

Rewrites, plans and checks take such a tape as one step, in which the boundary makes up the gradients. A real replay
stops at the boundary, lets the script compute its loss, and goes on with the real gradients (`runtime/passes.py`).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runs.run import LOSS
from .tape import ExternKernel, Operation, Origin, Tape, View


def without_repeats(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Return one element along each dimension that is broadcast in `like`, or by default in the tensor itself."""
    for dimension, stride in enumerate((tensor if like is None else like).stride()):
        if stride == 0 and tensor.shape[dimension] > 1:
            tensor = tensor.narrow(dimension, 0, 1)
    return tensor


def _make_up_gradients(results: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Fill each gradient with a fixed pattern whose norm is near 1.

    The pattern is chaotic, since a constant would vanish in a softmax, and a wave would cancel in a bias gradient.
    """
    for gradient in map(without_repeats, gradients):
        count = gradient.numel()
        pattern = torch.arange(count, dtype=torch.float32, device=gradient.device).mul_(1.7).cos_().mul_(1000).sin_()
        gradient.copy_(pattern.mul_(max(count, 1) ** -0.5).view(gradient.shape))


BOUNDARY = ExternKernel("start backward", _make_up_gradients, ("results", "gradients"), frozenset({"gradients"}))


def boundary(results: list[View], gradients: list[View], allocates: tuple[int, ...]) -> Operation:
    created = tuple(gradients)
    return Operation(BOUNDARY, (results, gradients), {}, created, allocates, Origin(LOSS, "loss"), creates=created)


def boundary_of(tape: Tape) -> int | None:
    """Return the position of the tape's boundary, or None if it is the tape of a whole step."""
    return next((index for index, operation in enumerate(tape.operations) if operation.operator is BOUNDARY), None)


def split_passes(tape: Tape) -> tuple[Sequence[Operation], Sequence[Operation]]:
    """Return the operations before the boundary, and those after it."""
    position = boundary_of(tape)
    assert position is not None
    return tape.operations[:position], tape.operations[position + 1 :]
