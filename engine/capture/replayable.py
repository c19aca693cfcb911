"""Graph breaks that show on a finished tape, or between two recordings of the same step."""

from collections.abc import Iterator
from itertools import zip_longest

import torch

from ..errors import GraphBreak
from ..tape.effects import draws_random
from ..tape.tape import Operation, Tape, leaves


def has_rnn_dropout(operation: Operation) -> bool:
    return operation.kind == "_cudnn_rnn" and draws_random(operation)


def unsupported_operations(tape: Tape, *, allows_rnn_dropout: bool = False) -> Iterator[GraphBreak]:
    for operation in tape.operations:
        if operation.kind == "_grouped_mm" and tape.device.type == "cuda" and operation.args[0].dtype == torch.float32:
            cause = "in float32, grouped_mm copies its group sizes to the host. Keep the experts' weights in bfloat16"
            yield GraphBreak(cause, str(operation.origin), operation.lines)
        if has_rnn_dropout(operation) and not allows_rnn_dropout:
            cause = "cuDNN hides the random state of an RNN's dropout, so the result cannot be checked"
            advice = "Set dropout=0 and put nn.Dropout between one-layer RNNs"
            yield GraphBreak(f"{cause}. {advice}", str(operation.origin), operation.lines)


def differences_between(first: Tape, second: Tape) -> Iterator[GraphBreak]:
    """Yield what changed from one recording to the next, up to the first place where the operators differ."""
    for old, new in zip_longest(first.operations, second.operations):
        difference = _difference(old, new, first, second)
        if difference is None:
            continue
        operation = new or old
        subject = str(operation.origin)
        if old and old.origin.layer != operation.origin.layer:
            subject += f" (or {old.origin})"
        advice = "Keep whatever changes in a registered buffer, updated in place"
        cause = f"{difference} from one step to the next, and a replay would freeze it. {advice}"
        yield GraphBreak(cause, subject, operation.lines)
        if not (old and new and old.kind == new.kind and old.allocates == new.allocates):
            return


def _difference(old: Operation | None, new: Operation | None, first: Tape, second: Tape) -> str | None:
    if old is None or new is None or old.operator != new.operator:
        return "its operations change"
    old_arguments = old.args, tuple(old.kwargs.values())
    new_arguments = new.args, tuple(new.kwargs.values())
    if list(leaves(old_arguments, torch.Generator)) != list(leaves(new_arguments, torch.Generator)):
        return f"the generator given to {old.name} is replaced"
    # NaN differs from itself, but its repr does not.
    if old_arguments != new_arguments and repr(old_arguments) != repr(new_arguments):
        return f"a Python value or a shape given to {old.name} changes"
    for view in old.views():
        if view.buffer in first.constants:
            before, after = first.constants[view.buffer], second.constants.get(view.buffer)
            if after is None or not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
                return f"a constant given to {old.name} changes"
        elif view.buffer in first.persistent:
            storage = second.persistent.get(view.buffer)
            if storage is None or storage.data_ptr() != first.persistent[view.buffer].data_ptr():
                return f"a tensor that it keeps for {old.name} is replaced"
    return None
