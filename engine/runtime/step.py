"""What the numerical checks and the timers need to know about a training step, whether it is eager or recorded."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..spec.settings import Precision
from ..tape.tape import Tape, Tensors
from .generators import RandomGenerator
from .snapshot import HOST, Snapshot


class StepState(ABC):
    """The tensors that a step reads and changes.

    Capturing, checking and timing all really train, so they run inside `with step.snapshot():`.
    """

    device: torch.device
    precision: Precision
    model: nn.Module  # Its submodules give the layers their names.
    inputs: Sequence[Tensor] = ()  # The static buffers from which the step reads its batch.
    generators: Sequence[RandomGenerator] = ()  # Those that it draws from, besides PyTorch's default ones.

    @abstractmethod
    def state(self) -> Tensors:
        """Return the weights, and every other tensor that the step may change."""

    def batches(self) -> Iterator[Sequence[Tensor]]:
        """Return an endless iterator of values for `inputs`, in the same order on every call."""
        return repeat(self.inputs)

    def load(self, batch: Sequence[Tensor]) -> None:
        """Copy a batch into `inputs`."""
        for static, tensor in zip(self.inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise InputError(f"Batches must keep one shape: got {tuple(static.shape)}, then {tuple(tensor.shape)}.")
            static.copy_(tensor)

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        """Save the state and the random generators. By default the copies are on the host, and use no GPU memory."""
        return Snapshot(self.state().values(), (*default_generators(self.device), *self.generators), device=device)


class Step(StepState):
    """A step that can run by itself, and so can be the reference in a check."""

    description: str  # What a check's message calls it, such as "eager PyTorch".
    has_update = False  # Whether `update_with` may be able to do anything.
    updates_come_last = False  # Whether `run_passes` leaves out the updates, which `update_with` can then apply.

    @abstractmethod
    def run(self) -> Tensors:
        """Take the step on the batch in `inputs`, and return its loss, other results and gradients."""

    def run_passes(self) -> Tensors:
        """Like `run`, but without the updates if they come last. That leaves less state to restore."""
        return self.run()

    def passes_of(self, tape: Tape) -> Tape:
        """Return the part of one of this step's tapes that `run_passes` would run."""
        return tape

    def update_with(self, gradients: Tensors) -> bool:
        """Apply the step's optimizers to these gradients. Return False, with nothing done, if that is impossible."""
        return False


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return PyTorch's global generators that a step on `device` can draw from. The device's own comes last."""
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]
