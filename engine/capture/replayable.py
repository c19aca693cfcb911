"""Whether a recording is safe to replay. A tape freezes Python's choices, so look for any that vary."""

from collections.abc import Iterator
from itertools import zip_longest

import torch

from ..errors import GraphBreak
from ..tape.effects import accesses, draws_random
from ..tape.tape import Operation, Tape, ValueGuard, leaves
from .data_dependent_reads import DataDependentRead, premise_of
from .recorder import Recording


def graph_breaks_in(recording: Recording, *, asks_first: bool = False) -> Iterator[GraphBreak]:
    """If the replay `asks_first`, a value that Python read from the batch alone is a premise, and blocks nothing."""
    yield from recording.graph_breaks
    for operation in filter(draws_random, recording.tape.operations):
        if operation.kind == "_cudnn_rnn":
            cause = "cuDNN hides the random state of an RNN's dropout, so the result cannot be checked"
            advice = "Set dropout=0 and put nn.Dropout between one-layer RNNs"
            yield GraphBreak(f"{cause}. {advice}", str(operation.origin), operation.lines)
    for peek in varying_peeks(recording):
        if asks_first and premise_of(peek, recording.tape, recording.input_buffers):
            continue
        cause = f"it {peek.how}. Those values change from step to step, and a replay would freeze whatever followed"
        yield GraphBreak(
            f"{cause} from them. Keep the choice in tensors, as torch.where(mask, a, b) does",
            str(peek.origin),
            peek.lines,
        )


def premises_in(recording: Recording) -> tuple[ValueGuard, ...]:
    found = (premise_of(peek, recording.tape, recording.input_buffers) for peek in varying_peeks(recording))
    return tuple(filter(None, found))


def varying_peeks(recording: Recording) -> list[DataDependentRead]:
    """Those whose values follow from the batch, from random numbers, or from what the step itself changes."""
    tape = recording.tape
    touched = [accesses(operation, tape) for operation in tape.operations if recording.reads]
    varying = set(recording.input_buffers)
    varying.update(a.buffer for some in touched for a in some if a.writes and a.buffer in tape.persistent)
    for operation, some in zip(tape.operations, touched, strict=False):
        if draws_random(operation) or any(access.buffer in varying for access in some):
            varying.update(access.buffer for access in some if access.writes)
    return [peek for peek in recording.reads if varying.intersection(peek.buffers)]


def differences(first: Tape, second: Tape) -> Iterator[GraphBreak]:
    """Between two recordings of one step. Nothing can be compared after the first operation that is another."""
    for one, other in zip_longest(first.operations, second.operations):
        if cause := _difference(one, other, first, second):
            operation = other or one
            elsewhere = f" (or {one.origin})" if one and one.origin.layer != operation.origin.layer else ""
            advice = "Keep whatever changes in a registered buffer, updated in place"
            cause += f" from one step to the next, and a replay would freeze it. {advice}"
            yield GraphBreak(cause, f"{operation.origin}{elsewhere}", operation.lines)
            if not (one and other and one.kind == other.kind and one.allocates == other.allocates):
                return


def _difference(one: Operation | None, other: Operation | None, first: Tape, second: Tape) -> str | None:
    if one is None or other is None or one.operator != other.operator:
        return "its operations change"
    ours, theirs = (one.args, tuple(one.kwargs.values())), (other.args, tuple(other.kwargs.values()))
    if list(leaves(ours, torch.Generator)) != list(leaves(theirs, torch.Generator)):
        return f"the generator given to {one.name} is replaced"
    if ours != theirs and repr(ours) != repr(theirs):  # NaN differs from itself, but its repr does not.
        return f"a Python value or a shape given to {one.name} changes"
    for view in one.views():
        if view.buffer in first.constants:
            before, after = first.constants[view.buffer], second.constants.get(view.buffer)
            if after is None or not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
                return f"a constant given to {one.name} changes"
        elif view.buffer in first.persistent:
            storage = second.persistent.get(view.buffer)
            if storage is None or storage.data_ptr() != first.persistent[view.buffer].data_ptr():
                return f"a tensor that it keeps for {one.name} is replaced"
    return None
