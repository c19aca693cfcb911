"""The Step: all that recording, compiling, checking and timing know of a training step, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import torch
from torch import Tensor, nn

from ..errors import InputError, UnavailableError
from ..spec.settings import Precision
from ..tape.tape import Tape, Tensors
from .replayable import record

# A forward and a backward pass, with no update. It gives the loss, then the gradients, as an FX graph would.
Pass = Callable[[], Sequence[Tensor | None]]


@dataclass(frozen=True)
class Snapshot:
    tensors: Tensors
    cpu_random: Tensor
    cuda_random: Tensor | None


class Step(ABC):
    device: torch.device
    precision: Precision
    model: nn.Module  # It names the layers.
    inputs: Sequence[Tensor] = ()  # The step reads its batch from these very tensors.
    samples: int | None = None  # In this rank's batch, if `run` can cut that into fragments.
    reference = "eager PyTorch"  # What a check calls `run`.
    owns_device = False  # No CUDA graph but Lanework's is alive, so caches may be emptied between measurements.

    @abstractmethod
    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        """Take the real step, and give its outputs. `passes`, if given, stand in for its own."""

    @abstractmethod
    def state(self) -> Tensors:
        """The weights, and every tensor that the step may change."""

    def batches(self) -> Iterator[Sequence[Tensor]]:
        """Values for `inputs`: the same endless order on every call."""
        return repeat(self.inputs)

    def passes(self, fragments: int) -> Sequence[Pass]:
        """The parts of the step that fusion may compile."""
        raise UnavailableError("this step's passes cannot be run apart from its update")

    def update_with(self, outputs: Tensors) -> bool:
        """Step the optimizers on these gradients. False if updating is no part of this step."""
        return False

    def record(self, fragments: int = 1) -> Tape:
        """The step really runs. Raises TapeError if a replay would not repeat it."""
        batches = self.batches()
        if fragments > 1:
            self.run(fragments)  # A layer may build something for a new shape on first sight.
        return record(partial(self.run, fragments), self.model, self.inputs, lambda: self.load(next(batches)))

    def load(self, batch: Sequence[Tensor]) -> None:
        for static, tensor in zip(self.inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise InputError(f"Batches must keep one shape: got {tuple(static.shape)}, then {tuple(tensor.shape)}.")
            static.copy_(tensor)

    def snapshot(self, keep_on: torch.device | None = None) -> Snapshot:
        tensors = {key: tensor.detach().to(keep_on or tensor.device, copy=True) for key, tensor in self.state().items()}
        on_gpu = self.device.type == "cuda"
        return Snapshot(tensors, torch.get_rng_state(), torch.cuda.get_rng_state(self.device) if on_gpu else None)

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """In place, because tapes and graphs hold these tensors' addresses. Newer optimizer state becomes zero."""
        for key, tensor in self.state().items():
            if key in snapshot.tensors:
                tensor.copy_(snapshot.tensors[key])
            elif key.kind == "optimizer state":
                tensor.zero_()
        torch.set_rng_state(snapshot.cpu_random)
        if snapshot.cuda_random is not None:
            torch.cuda.set_rng_state(snapshot.cuda_random, self.device)

    @contextmanager
    def preserved(self) -> Iterator[Snapshot]:
        """Put the state and the random state back afterwards. The copy is on the host, so it adds to no peak."""
        start = self.snapshot(torch.device("cpu"))
        try:
            yield start
        finally:
            self.restore(start)
