"""The Step: all that recording, compiling, checking and timing know of a training step, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GraphBreak, InputError, UnavailableError, UnreplayableError
from ..runs.run import TOP_LEVEL, Phase
from ..spec.settings import Precision
from ..tape.effects import persistent_writes
from ..tape.tape import Key, Origin, Tape, Tensors
from .guards.code_tracer import CodeTracer
from .python_draws import PythonDraws
from .random_draws import default_generators
from .recorder import Recording, record_once
from .replayable import differences, graph_breaks_in, premises_in
from .source_lines import line_that_names
from .watchers import HiddenWrites, Undo

# A forward and a backward pass, with no update. It gives the loss, then the gradients, as an FX graph would.
# Once compiled, it may be given other tensors to work on, by the addresses of those that it was traced with.
Pass = Callable[..., Sequence[Tensor | None]]


@dataclass(frozen=True)
class Snapshot:
    tensors: Tensors
    random: dict[torch.Generator, Tensor]


class Step(ABC):
    device: torch.device
    precision: Precision
    model: nn.Module  # It names the layers.
    inputs: Sequence[Tensor] = ()  # The step reads its batch from these very tensors.
    samples: int | None = None  # In this rank's batch, if `run` can cut that into fragments.
    generators: Sequence[torch.Generator] = ()  # Those that it draws from, besides PyTorch's default ones.
    reference = "eager PyTorch"  # What a check calls `run`.
    reads_batch = False  # Its Python reads values that follow from the batch alone.
    narrowed = False  # All its batches give Python the same such values, so they block no replay.
    beside_passes: tuple[Phase, ...] = ()  # `run` takes these itself, so their routines do not hinder fusion.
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

    def roots(self) -> dict[str, object]:
        """The user's objects that `run` calls, by the names that a message gives them."""
        return {"model": self.model}

    def passes(self, fragments: int) -> Sequence[Pass]:
        """The parts of the step that fusion may compile."""
        raise UnavailableError("this step's passes cannot be run apart from its update")

    def update_with(self, outputs: Tensors) -> bool:
        """Step the optimizers on these gradients. False if updating is no part of this step."""
        return False

    def record(self, fragments: int = 1) -> Tape:
        """Record it twice, on different batches. The step really runs. Raises UnreplayableError."""
        # It takes a step first, which also lets a layer build something for a new shape on first sight.
        draws = PythonDraws(partial(self.run, fragments), self.roots())
        buffers, recordings = dict(self.model.named_buffers()), []
        for batch in islice(self.batches(), 2):
            self.load(batch)
            with draws.watching():
                recordings.append(self.record_once(fragments))
        first, second = recordings
        graph_breaks = [one for recording in recordings for one in graph_breaks_in(recording, asks_first=self.narrowed)]
        graph_breaks += [*_replaced(buffers, self.model, ()), *draws.graph_breaks]
        if graph_breaks := graph_breaks or list(differences(first.tape, second.tape)):
            closer = self.look_closely(fragments)
            raise UnreplayableError(
                [*closer, *(one for one in graph_breaks if one.cause not in {c.cause for c in closer})]
            )
        return replace(second.tape, value_guards=premises_in(second))

    def record_once(self, fragments: int = 1, **care: Any) -> Recording:
        run = partial(self.run, fragments)
        return record_once(run, self.model, self.inputs, self.device, generators=self.generators, **care)

    def look_closely(self, fragments: int = 1) -> list[GraphBreak]:
        """A slower recording, for when something is wrong. It finds lines, and writes that bypass the dispatcher."""
        hidden, code, buffers = HiddenWrites(self.state().values()), CodeTracer(), dict(self.model.named_buffers())
        recording = self.record_once(fragments, watchers=[hidden], code=code)
        return [
            *graph_breaks_in(recording, asks_first=self.narrowed),
            *hidden.graph_breaks(),
            *_replaced(buffers, self.model, code.scopes),
        ]

    def find_other_state(self) -> Tensors:
        """Take a step, to learn its generators and which tensors it changes beyond `state()`. Those are put back."""
        known = self.state().values()
        undo, addresses = Undo(known), {tensor.untyped_storage().data_ptr() for tensor in known}
        recording = self.record_once(watchers=[undo])
        undo.undo()
        self.generators, self.reads_batch = recording.tape.generators, bool(premises_in(recording))
        for generator, state in recording.first_states.items():
            generator.set_state(state)
        names = {
            value.data_ptr(): f"{layer}.{name}".lstrip(".")
            for layer, module in self.model.named_modules()
            for name, value in vars(module).items()
            if type(value) is Tensor and value.layout == torch.strided
        }
        others = [t for t in persistent_writes(recording.tape) if t.untyped_storage().data_ptr() not in addresses]
        return {Key("buffer", f"{names.get(t.data_ptr(), 'changed tensor')} {n}"): t for n, t in enumerate(others)}

    def load(self, batch: Sequence[Tensor]) -> None:
        for static, tensor in zip(self.inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise InputError(f"Batches must keep one shape: got {tuple(static.shape)}, then {tuple(tensor.shape)}.")
            static.copy_(tensor)

    def snapshot(self, keep_on: torch.device | None = None) -> Snapshot:
        tensors = {key: tensor.detach().to(keep_on or tensor.device, copy=True) for key, tensor in self.state().items()}
        return Snapshot(tensors, {one: one.get_state() for one in (*default_generators(self.device), *self.generators)})

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """In place, because tapes and graphs hold these tensors' addresses. Newer optimizer state becomes zero."""
        for key, tensor in self.state().items():
            if key in snapshot.tensors:
                tensor.copy_(snapshot.tensors[key])
            elif key.kind == "optimizer state":
                tensor.zero_()
        for generator, state in snapshot.random.items():
            generator.set_state(state)

    @contextmanager
    def preserved(self) -> Iterator[Snapshot]:
        """Put the state and the random state back afterwards. The copy is on the host, so it adds to no peak."""
        start = self.snapshot(torch.device("cpu"))
        try:
            yield start
        finally:
            self.restore(start)


def _replaced(buffers: dict[str, Tensor], model: nn.Module, codes: Iterable[CodeType]) -> Iterator[GraphBreak]:
    for name, buffer in model.named_buffers():
        if name in buffers and buffer.data_ptr() != buffers[name].data_ptr():
            layer, _, attribute = name.rpartition(".")
            cause = f"it replaces its buffer '{attribute}' with a new tensor. "
            cause += f"Change it in place, as in self.{attribute}.copy_(...)"
            yield GraphBreak(cause, str(Origin(layer or TOP_LEVEL, "forward")), line_that_names(attribute, codes))
