"""Yes-or-no questions that a step's Python asks of its tensors. A replay holds for the recorded answers alone.

    if mask.all(): …          from the batch: a premise, asked before the replay
    if loss.isfinite(): …     from mid-step: a guess, looked at before the first optimizer steps

On a wrong guess, the little that the replay changed is put back, and the real function runs.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from ..capture.collectives import is_collective
from ..capture.data_dependent_reads import DataDependentRead, premise_of
from ..capture.random_draws import default_generators
from ..capture.recorder import Recording
from ..capture.replayable import varying_peeks
from ..capture.segments import HOST_CALL
from ..device.torch_private import copy_all
from ..tape.effects import accesses, persistent_writes
from ..tape.tape import Operation, Tape, ValueGuard, View

_YES_OR_NO = ("True", "False")
_FINDS_INFINITIES = "_amp_foreach_non_finite_check_and_unscale_"  # GradScaler reads its answer as 0.0 or 1.0.


@dataclass(frozen=True)
class Answers:
    value_guards: tuple[ValueGuard, ...]
    guesses: dict[View, str | bytes]

    @property
    def given(self) -> list[str | bytes]:
        return [*(premise.answer for premise in self.value_guards), *self.guesses.values()]


def answers_in(recording: Recording, weights: Collection[Tensor]) -> tuple[Answers, Recording]:
    """Also gives the recording with only the other peeks, any of whose tensors the user may change between calls."""
    tape, addresses = recording.tape, {weight.untyped_storage().data_ptr() for weight in weights}
    trained = {buffer for buffer, storage in tape.persistent.items() if storage.data_ptr() in addresses}
    changeable = replace(recording, input_buffers=frozenset(tape.persistent) - set(tape.constants))
    value_guards, guesses, others = [], {}, []
    for peek in varying_peeks(changeable):
        premise = premise_of(peek, tape, recording.input_buffers) if peek.answer in _YES_OR_NO else None
        # A host call may have changed any lasting tensor but the batch, and a premise is asked before all of them.
        after_host = any(operation.operator is HOST_CALL for operation in peek.earlier)
        unsafe = changeable.input_buffers - recording.input_buffers if after_host else trained
        if premise and unsafe.isdisjoint(view.buffer for op in premise.question.operations for view in op.views()):
            value_guards.append(premise)
        elif peek.read and _can_guess(peek, tape):
            guesses[peek.read.args[0]] = peek.answer
        else:
            others.append(peek)
    return Answers(tuple(value_guards), guesses), replace(changeable, reads=tuple(others))


def _can_guess(peek: DataDependentRead, tape: Tape) -> bool:
    """Neither an optimizer's step nor a message to other ranks can be taken back."""

    def writers(operations: tuple[Operation, ...]) -> list[str]:
        return [op.kind for op in operations if any(a.writes and a.buffer in peek.buffers for a in accesses(op, tape))]

    if not peek.read or peek.read.kind != "_local_scalar_dense" or writers(peek.earlier) != writers(tape.operations):
        return False
    if any(op.operator is HOST_CALL for op in peek.earlier) or any(
        is_collective(op.operator) for op in tape.operations
    ):
        return False
    return peek.answer in _YES_OR_NO or _FINDS_INFINITIES in writers(peek.earlier)


class Rollback:
    """Keeps a copy of what a tape changes, and of the random state."""

    def __init__(self, tape: Tape) -> None:
        tensors = sorted(persistent_writes(tape), key=lambda tensor: str(tensor.dtype))
        self._groups = [list(group) for _, group in groupby(tensors, lambda tensor: tensor.dtype)]  # A kernel each.
        self._copies = [[tensor.clone() for tensor in group] for group in self._groups]
        self._random = dict.fromkeys((*default_generators(tape.device), *tape.generators), torch.empty(0))

    def save(self) -> None:
        for copies, group in zip(self._copies, self._groups, strict=True):
            copy_all(copies, group)
        self._random = {generator: generator.get_state() for generator in self._random}

    def put_back(self) -> None:
        for copies, group in zip(self._copies, self._groups, strict=True):
            copy_all(group, copies)
        for generator, state in self._random.items():
            generator.set_state(state)
