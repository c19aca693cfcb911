"""A captured step function as an eager Step, so that it can be timed beside its replay without training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..capture.capturer import CapturedCall
from ..capture.recorder import uncompiled
from ..capture.specialization import read_modes
from ..device.patches import intercept
from ..runtime.snapshot import HOST, Snapshot
from ..runtime.step import Step
from ..tape.tape import Tensors


class EagerFunctionStep(Step):
    def __init__(self, captured: CapturedCall) -> None:
        program = captured.program
        self.device = program.device
        self.precision = program.precision
        self.model = program.model
        self.inputs = program.inputs
        self.generators = program.generators
        self.description = program.context.description
        self._captured = captured
        self._specialization = captured.call.specialization

    def state(self) -> Tensors:
        return self._captured.program.state()

    def batches(self) -> Iterator[Sequence[Tensor]]:
        return self._captured.program.batches()

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        snapshot = self._captured.program.snapshot(device)
        for parameter in self._specialization.parameters.values():
            snapshot.add_gradient_attribute(parameter)
        for place in self._specialization.stored:
            snapshot.add_entry(place.holder, place.name)
        return snapshot

    def run(self) -> Tensors:
        for parameter in self._specialization.parameters.values():
            parameter.grad = self._captured.call.static_gradients.get(parameter)
        example = self._captured.example
        arguments = example.with_tensors(example.tensors)  # In new containers, which the function may change.
        with uncompiled(), self._autocast():
            self._specialization.step.function(*arguments.args, **arguments.kwargs)
        return {}

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """In the block, undo what was set since the recording, as by `model.eval()`, and hold schedulers still."""
        with ExitStack() as stack:
            stack.enter_context(self._specialization.entries_as_recorded())
            self._is_unchanged = self._guards_hold()
            for stepper in set(self._captured.call.steppers):
                if isinstance(stepper, LRScheduler):
                    stack.enter_context(intercept(stepper, "step", lambda step: None))
            yield

    def why_unavailable(self) -> str | None:
        """Within `as_recorded`, return why the function cannot be called for timing, or None if it can."""
        if self._specialization.ddp_modules or self._captured.program.communicates:
            return "it would communicate with the other ranks"
        return None if self._is_unchanged else "what the step reads has changed since it was recorded"

    def _guards_hold(self) -> bool:
        specialization = self._specialization
        with self._autocast():
            return read_modes(specialization.step) == specialization.modes and specialization.guards.hold()

    def _autocast(self) -> torch.autocast:
        dtype = self._captured.autocast_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)
