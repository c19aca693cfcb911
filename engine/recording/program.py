"""A recorded call, cut wherever an optimizer or a scheduler stepped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor, nn

from ..loops.call import HOST_STEP
from ..measure.distances import Outcome
from ..runtime.buffers import tensor_over
from ..tape.effects import accesses
from ..tape.tape import Operation, Tape, View
from .snapshot import Snapshot, restore_snapshot, take_snapshot


@dataclass(frozen=True)
class Segment:
    tape: Tape
    provides: tuple[View, ...]  # What its tape's outputs are called in the whole call.
    gradients: tuple[View | None, ...] | None  # For the optimizer that steps after it. None after the last.


def cut_at_host_steps(tape: Tape) -> list[Segment]:
    """What a later segment reads is copied to memory that lasts, since each segment is a graph of its own."""
    pieces: list[list[Operation]] = [[]]
    stops: list[Operation | None] = []
    for operation in tape.operations:
        if operation.operator is HOST_STEP:
            stops.append(operation)
            pieces.append([])
        else:
            pieces[-1].append(operation)
    wanted = dict.fromkeys([*filter(None, tape.outputs), *(view for stop in stops if stop for view in stop.views())])
    persistent, buffer_bytes = dict(tape.persistent), dict(tape.buffer_bytes)
    numbers = count(max(buffer_bytes, default=0) + 1)
    segments = []
    for index, (operations, stop) in enumerate(zip(pieces, [*stops, None], strict=True)):
        made = {buffer: operation for operation in operations for buffer in operation.allocates}
        later = {view.buffer for piece in pieces[index + 1 :] for operation in piece for view in operation.views()}
        homes = {buffer: next(numbers) for buffer in made if buffer in later}
        for buffer, home in homes.items():
            size = buffer_bytes[home] = buffer_bytes[buffer]
            persistent[home] = torch.zeros(size, dtype=torch.uint8, device=tape.device).untyped_storage()
            target, source = (View(number, 0, (size,), (1,), torch.uint8) for number in (home, buffer))
            operations.append(
                Operation(torch.ops.aten.copy_.default, (target, source), {}, (), (), made[buffer].origin)
            )
        provides = tuple(view for view in wanted if view.buffer in made)
        outputs = tuple(replace(view, buffer=homes.get(view.buffer, view.buffer)) for view in provides)
        own = replace(
            tape, operations=tuple(operations), outputs=outputs, persistent=dict(persistent), buffer_bytes=buffer_bytes
        )
        segments.append(Segment(own, provides, tuple(stop.args[0]) if stop else None))
        persistent |= {buffer: persistent[home] for buffer, home in homes.items()}
    return segments


class TapeState:
    """The weights that some tapes read and the memory that they change, in the form that the check needs."""

    def __init__(self, tapes: Sequence[Tape], model: nn.Module) -> None:
        self.device = tapes[0].device
        names = {buffer.data_ptr(): name for name, buffer in model.named_buffers()}
        self._tensors = {("parameter", name): parameter.detach() for name, parameter in model.named_parameters()}
        for number, tensor in enumerate(tensor for tape in tapes for tensor in _written(tape)):
            self._tensors["buffer", names.get(tensor.data_ptr(), f"changed tensor {number}")] = tensor

    def state(self) -> dict[tuple[str, str], Tensor]:
        return self._tensors

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._tensors, self.device)

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._tensors, snapshot, self.device)

    def load(self, batch: Sequence[Tensor]) -> None:
        """The last call's batch is still in place."""

    def named(self, outputs: Sequence[Tensor | None]) -> Outcome:
        return {("gradient", f"result {n}"): tensor for n, tensor in enumerate(outputs) if tensor is not None}

    def update_with(self, outcome: Outcome) -> bool:
        return False


def _written(tape: Tape) -> Iterator[Tensor]:
    views: dict[View, None] = {}
    for operation in tape.operations:
        written = {access.buffer for access in accesses(operation, tape) if access.writes}
        views |= dict.fromkeys(view for view in operation.views() if view.buffer in written & tape.persistent.keys())
    for view in views:
        if 0 not in view.strides or view.is_dense:  # One that repeats its elements is only read.
            yield tensor_over(tape.persistent[view.buffer], view)
