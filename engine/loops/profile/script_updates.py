"""A script's step with the updates that `accelerate` would record, in place of its optimizers' own operations.

Each update's end is marked on the tape, as a host call is: it holds the gradients that the optimizer saw.
"""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...capture.host_calls import handed_to, parameters_of
from ...capture.optimizers.support import why_host_call, with_update
from ...capture.recorder import Recording, run_extern_kernel
from ...capture.segments import HOST_CALL
from ...tape.tape import Operation, Tape
from ..segment_step import SegmentStep


class ScriptUpdates:
    def __init__(self) -> None:
        self._stepped: list[tuple[Optimizer, list[dict[str, Any]]]] = []  # With its settings at the time.

    def mark(self, optimizer: Optimizer) -> None:
        gradients = [*(parameter.grad for parameter in parameters_of(optimizer)), *handed_to(optimizer).values()]
        run_extern_kernel(HOST_CALL, ([f"parameter {number}" for number in range(len(gradients))], gradients))
        self._stepped.append((optimizer, [dict(group) for group in optimizer.param_groups]))

    def step_from(self, tape: Tape, model: nn.Module, *, exact: bool) -> SegmentStep | None:
        """None if no update can be recorded. Call it before any optimizer steps again."""
        operations: list[Operation] = []
        stepped, recorded, start = iter(self._stepped), [], 0
        for operation in tape.operations:
            if operation.operator is not HOST_CALL:
                operations.append(operation)
                continue
            optimizer, groups = next(stepped)
            if operation.args and not why_host_call(optimizer, tape, operation, exact=exact):
                operations[start:] = [*(one for one in operations[start:] if one.origin.phase != "update"), operation]
                recorded.append((operation, optimizer, groups))
            start = len(operations)
        tape, updates = replace(tape, operations=tuple(operations)), []
        for mark, optimizer, groups in recorded:
            tape, update = with_update(tape, mark, optimizer)
            update.load(groups, counted=True)
            updates.append(update)
        every = len(updates) == len(self._stepped)
        return SegmentStep(tape, model, updates=updates if every else ()) if updates else None


def without_marks(recording: Recording) -> Recording:
    def unmarked(operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
        return tuple(operation for operation in operations if operation.operator is not HOST_CALL)

    peeks = tuple(replace(peek, earlier=unmarked(peek.earlier)) for peek in recording.reads)
    return replace(recording, tape=replace(recording.tape, operations=unmarked(recording.tape.operations)), reads=peeks)
