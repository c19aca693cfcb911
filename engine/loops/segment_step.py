"""A stretch of a user's call between host calls, as a Step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.optimizers.recorded import RecordedUpdate
from ..capture.step import Pass, Step
from ..errors import GraphBreak
from ..planning.placement import one_lane
from ..planning.plan import Plan
from ..runtime.threads import ThreadExecutor
from ..spec.settings import Precision
from ..tape.effects import accesses, operation_graph, persistent_writes
from ..tape.tape import Key, Tape, Tensors
from .stages import BESIDE_PASSES, Stages


class SegmentStep(Step):
    """The user's function runs only when they call it. So its recording, which matched a real call, stands for it."""

    reference = "the recorded step on one lane"
    beside_passes = BESIDE_PASSES

    def __init__(
        self,
        tape: Tape,
        model: nn.Module,
        changed_by_host: Iterable[Tensor] = (),
        updates: Sequence[RecordedUpdate] = (),
        precision: Precision | None = None,
    ) -> None:
        """`updates` are those on the tape, unless it has others too."""
        self.device, self.generators, self.model = tape.device, tape.generators, model
        self._tape, self.updates, self.precision = tape, updates, precision or precision_of(tape)
        self._state = {Key("parameter", name): parameter.detach() for name, parameter in model.named_parameters()}
        names = {buffer.data_ptr(): name for name, buffer in model.named_buffers()}
        used = {storage.data_ptr() for storage in tape.persistent.values()}
        known = {(tensor.data_ptr(), tensor.shape) for tensor in self._state.values()}
        read = [tensor.detach() for tensor in changed_by_host if tensor.untyped_storage().data_ptr() in used]
        updated = {tape.persistent[b].data_ptr() for b in self._written(by_updates=True) if b in tape.persistent}
        for number, tensor in enumerate([*persistent_writes(tape), *read]):
            if (tensor.data_ptr(), tensor.shape) not in known:
                kind: Any = "optimizer state" if tensor.untyped_storage().data_ptr() in updated else "buffer"
                self._state[Key(kind, names.pop(tensor.data_ptr(), f"changed tensor {number}"))] = tensor

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        if passes:
            return self._stages.run(passes)
        with ThreadExecutor(self._tape, self._plan) as executor:
            return executor.run()

    def passes(self, fragments: int) -> Sequence[Pass]:
        return self._stages.passes()

    def update_with(self, outputs: Tensors) -> bool:
        """Only where those gradients alone decide what becomes of the weights."""
        keys = {view: key for key, view in self._tape.outputs.items()}
        gradients = [view for update in self.updates for view in update.gradients.values()]
        if not (self.updates and all(view in keys for view in gradients) and self._updates_stand_apart):
            return False
        for update in self.updates:
            update.apply({parameter: outputs[keys[view]] for parameter, view in update.gradients.items()})
        return True

    def state(self) -> Tensors:
        return self._state

    def record(self, fragments: int = 1) -> Tape:
        return self._tape

    def look_closely(self, fragments: int = 1) -> list[GraphBreak]:
        return []  # The call's first recording has done that.

    @cached_property
    def _plan(self) -> Plan:
        return one_lane(operation_graph(self._tape))

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self._tape)

    @cached_property
    def _updates_stand_apart(self) -> bool:
        """Nothing else changes a weight, as clamping does, or a gradient after its update, as zeroing does."""
        operations = self._tape.operations
        updates = [at for at, operation in enumerate(operations) if operation.origin.phase == "update"]
        touched = {view.buffer for at in updates for view in operations[at].views()}
        lasting = self._written(by_updates=False).intersection(self._tape.persistent)
        return touched.isdisjoint(lasting | self._written(by_updates=False, start=updates[0]))

    def _written(self, *, by_updates: bool, start: int = 0) -> set[int]:
        operations = (op for op in self._tape.operations[start:] if (op.origin.phase == "update") == by_updates)
        return {access.buffer for op in operations for access in accesses(op, self._tape) if access.writes}


def precision_of(tape: Tape) -> Precision:
    dtypes = {view.dtype for operation in tape.operations for view in operation.views()}
    return "bf16" if torch.bfloat16 in dtypes else "fp16" if torch.float16 in dtypes else "fp32"


@contextmanager
def bare(device: torch.device) -> Iterator[None]:
    """The tape already holds what autocast did. Gradients stay on: without them, a CPU's LSTM keeps no workspace."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with on_device, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield
