"""Recording a tape that is safe to replay. A tape freezes Python's choices, so look for any that vary."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn

from ..errors import TapeError
from ..runs.run import TOP_LEVEL
from ..tape.effects import accesses, draws_random
from ..tape.tape import Operation, Origin, Tape, Tensors
from .recorder import Recording, record_once


def record(
    step: Callable[[], Tensors],
    model: nn.Module,
    inputs: Sequence[Tensor],
    load_next_batch: Callable[[], None],
) -> Tape:
    """Record `step` twice, on different batches, or raise a TapeError that names the layer at fault."""
    buffers = dict(model.named_buffers())
    recordings = []
    for _ in range(2):
        load_next_batch()
        recordings.append(record_once(step, model, inputs))
        refuse_unreplayable(recordings[-1])
    for name, buffer in model.named_buffers():
        if name in buffers and buffer.data_ptr() != buffers[name].data_ptr():
            layer, _, attribute = name.rpartition(".")
            raise TapeError(
                f"Cannot replay {Origin(layer or TOP_LEVEL, 'forward')}: it replaces its buffer "
                f"'{attribute}' with a new tensor. Change it in place, as in self.{attribute}.copy_(...)."
            )
    refuse_differences(recordings[0].tape, recordings[1].tape)
    return recordings[1].tape


def refuse_unreplayable(recording: Recording) -> None:
    _refuse_hidden_randomness(recording)
    _refuse_varying_peeks(recording)


def _refuse_hidden_randomness(recording: Recording) -> None:
    if recording.python_random_in:
        raise TapeError(
            f"Cannot replay {recording.python_random_in}: it draws from Python's or NumPy's random "
            "numbers, and a replay would repeat one draw for ever. Use torch.rand on the device."
        )
    for operation in filter(draws_random, recording.tape.operations):
        if operation.kind == "_cudnn_rnn":
            raise TapeError(
                f"Cannot replay {operation.origin}: cuDNN hides the random state of an RNN's dropout, so "
                "the result cannot be checked. Set dropout=0 and put nn.Dropout between one-layer RNNs."
            )


def _refuse_varying_peeks(recording: Recording) -> None:
    if not recording.peeks:
        return
    tape = recording.tape
    touched = [accesses(operation, tape) for operation in tape.operations]
    varying = set(recording.input_buffers)
    varying.update(a.buffer for some in touched for a in some if a.writes and a.buffer in tape.persistent)
    for operation, some in zip(tape.operations, touched, strict=True):
        if draws_random(operation) or any(access.buffer in varying for access in some):
            varying.update(access.buffer for access in some if access.writes)
    for peek in recording.peeks:
        if varying.intersection(peek.buffers):
            raise TapeError(
                f"Cannot replay {peek.origin}: it {peek.how}. Those values change from step to step, and "
                "a replay would freeze whatever followed from them. Keep the choice in tensors, as "
                "torch.where does."
            )


def refuse_differences(first: Tape, second: Tape) -> None:
    for one, other in zip_longest(first.operations, second.operations):
        if cause := _difference(one, other, first, second):
            origin = (other or one).origin
            elsewhere = f" (or {one.origin})" if one and other and one.origin.layer != origin.layer else ""
            raise TapeError(
                f"Cannot replay {origin}{elsewhere}: {cause} from one step to the next, and a replay "
                "would freeze it. Keep whatever changes in a registered buffer, updated in place."
            )


def _difference(one: Operation | None, other: Operation | None, first: Tape, second: Tape) -> str | None:
    if one is None or other is None or one.operator != other.operator:
        return "its operations change"
    ours, theirs = (one.args, one.kwargs), (other.args, other.kwargs)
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
