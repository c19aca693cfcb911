"""Values that a step's Python reads from tensors, and which of them can be known before the step.

    if mask.all(): …        from the batch alone: a premise, to be computed before each replay
    if loss.isfinite(): …   from the weights: only running the step tells

A tape holds the way that Python went, so it is right only for a batch that gives the same answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import SourceLine
from ..tape.effects import accesses, draws_random
from ..tape.tape import Operation, Origin, Tape, ValueGuard, View


@dataclass(frozen=True)
class DataDependentRead:
    """Python looked at the values in some buffers."""

    buffers: tuple[int, ...]
    origin: Origin
    how: str
    lines: tuple[SourceLine, ...] = ()
    read: Operation | None = None  # It gives what Python saw. None if the values decided a tensor's shape.
    answer: str | bytes = field(default="", repr=False)
    earlier: tuple[Operation, ...] = field(default=(), repr=False)


def reading(view: View, origin: Origin) -> Operation:
    """Stands for a read of the whole of a tensor."""
    return Operation(torch.ops.aten.alias.default, (view,), {}, (), (), origin)


def answer_from(value: Any) -> str | bytes:
    """A number or a tensor, in a form that is equal only for the same bits: NaN is NaN, and -0.0 is not 0.0."""
    if not isinstance(value, Tensor):
        return repr(value)
    values = value.detach().resolve_conj().resolve_neg().cpu().flatten()
    return torch.empty(values.shape, dtype=values.dtype).copy_(values).view(torch.uint8).numpy().tobytes()


def premise_of(peek: DataDependentRead, tape: Tape, input_buffers: frozenset[int]) -> ValueGuard | None:
    """The operations that lead to what was read, if they need only the batch and constants, and change neither."""
    if peek.read is None:
        return None
    needed, steps = set(peek.buffers), list[Operation]()
    for operation in reversed(peek.earlier):
        touched = accesses(operation, tape)
        if any(access.writes and access.buffer in needed for access in touched):
            if draws_random(operation) or any(one.writes and one.buffer in tape.persistent for one in touched):
                return None
            needed.update(access.buffer for access in touched)
            steps.append(operation)
    lasting = needed.intersection(tape.persistent) - input_buffers
    if lasting and not lasting.isdisjoint(_written(tape.operations, tape)):
        return None
    question = replace(tape, operations=(*reversed(steps), peek.read), outputs={}, layers=())
    return ValueGuard(question, peek.answer, peek.lines)


def _written(operations: Sequence[Operation], tape: Tape) -> set[int]:
    return {access.buffer for operation in operations for access in accesses(operation, tape) if access.writes}
