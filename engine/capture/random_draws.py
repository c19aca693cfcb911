"""Follows the state of torch's generators through a step, so that a tape can rewind them where the step did.

    draw A   draw B   ·····   draw A again   ·····   end
    ▲ save           ▲ save   ▲ rewind               ▲ rewind

Activation checkpointing rewinds like this to get dropout's mask again. The dispatcher does not see `set_rng_state`, but
the next draw then starts from a state that the generator has been in before. A state that it has never been in means
that the step seeded it, which is a graph break.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..device.torch_private import generator_identity
from ..errors import GraphBreak
from ..runtime.generators import RandomGenerator
from ..runtime.step import default_generators
from ..tape.effects import draws_random
from ..tape.tape import ExternKernel, Operation, Tape

_SEEDING_MESSAGE = "it seeds a random generator, and a replay would not. Seed it outside the step"


@dataclass(frozen=True)
class _StateTransfer:
    """Saves a generator's state into `state`, or rewinds it to that. Both also work during a CUDA graph's capture."""

    generator: torch.Generator
    number: int  # A save and its rewind share this.
    rewinds: bool
    state: torch.Tensor = field(compare=False, repr=False)

    def __call__(self) -> None:
        if self.rewinds:
            self.generator.set_state(self.state)
        else:
            self.state.copy_(self.generator.get_state())


@dataclass(frozen=True)
class _Rewind:
    """Before the operation at `position`, the generator went back to its state before the one at `saved_position`."""

    generator: torch.Generator
    position: int
    saved_position: int


@dataclass
class _GeneratorHistory:
    generator: torch.Generator
    first_state: torch.Tensor
    last_state: bytes = b""
    positions: dict[bytes, int] = field(default_factory=dict)  # For each state, the tape's length when first seen.

    def read_state(self) -> bytes:
        return self.generator.get_state().numpy().tobytes()


class RandomDraws:
    """Finds where a step that is being recorded rewinds or seeds a generator."""

    def __init__(self, device: torch.device, known: Iterable[torch.Generator], operations: list[Operation]) -> None:
        """`known` are generators to follow from the start. `operations` is the recorder's list, which keeps growing."""
        self.graph_breaks: list[GraphBreak] = []
        self.other_generators: list[torch.Generator] = []  # Those besides the default ones.
        self.used_by_host_calls: set[torch.Generator] = set()
        self.idle_draws: set[int] = set()  # The ids of fused draws that left the generator alone, as emulated ones do.
        self._defaults = default_generators(device)
        self._operations = operations
        self._histories: dict[int, _GeneratorHistory] = {}
        self._rewinds: list[_Rewind] = []
        for generator in (*self._defaults, *known):
            self._history_of(generator)

    @property
    def first_states(self) -> dict[RandomGenerator, torch.Tensor]:
        return {history.generator: history.first_state for history in self._histories.values()}

    def canonical(self, generator: torch.Generator) -> torch.Generator:
        """Return the Python object first seen for this generator. The dispatcher makes a new one for each call."""
        return self._history_of(generator).generator

    @contextmanager
    def drawing(self, operation: Operation, *, on_host: bool) -> Iterator[None]:
        """Wrap the code that runs a random operation and adds it to the tape."""
        history = self._history_of(operation.argument("generator") or self._defaults[0 if on_host else -1])
        self._check_for_jump(history, GraphBreak(_SEEDING_MESSAGE, str(operation.origin), operation.lines))
        state = history.last_state
        yield
        self._note_state(history)
        if history.last_state == state and is_fused_draw(operation.kind) and self._operations:
            self.idle_draws.add(id(self._operations[-1]))

    def end_segment(self) -> None:
        """Look for a rewind or a seeding since the last draw. Call this before a host call's marker is on the tape."""
        for history in self._histories.values():
            self._check_for_jump(history, GraphBreak(_SEEDING_MESSAGE))

    def begin_segment(self) -> None:
        """Start afresh from the current states. A host call may have drawn, and it will in every replay too."""
        for history in self._histories.values():
            if history.read_state() != history.last_state:
                self.used_by_host_calls.add(history.generator)
            history.positions.clear()
            self._note_state(history)

    def resume(self) -> None:
        """Go on after code that is not on the tape. To the tape, what that code drew has not moved the generators."""
        for history in self._histories.values():
            state = history.read_state()
            history.positions.setdefault(state, history.positions[history.last_state])
            history.last_state = state

    def with_rewinds(self) -> list[Operation]:
        """Return the tape's operations, with one that saves the state and one that restores it for each rewind."""
        inserted: dict[int, list[Operation]] = defaultdict(list)  # By the position that they go before.
        for number, rewind in enumerate(self._rewinds):
            state = rewind.generator.get_state().share_memory_()  # CPU lanes may be processes.
            save = _StateTransfer(rewind.generator, number, rewinds=False, state=state)
            restore = _StateTransfer(rewind.generator, number, rewinds=True, state=state)
            # At any one position, the saves come before the rewinds.
            inserted[rewind.saved_position].insert(0, self._as_operation(save, rewind.saved_position))
            inserted[rewind.position].append(self._as_operation(restore, rewind.position))
        operations = []
        for position, operation in enumerate(self._operations):
            operations += [*inserted[position], operation]
        return operations + inserted[len(self._operations)]

    def _as_operation(self, transfer: _StateTransfer, position: int) -> Operation:
        name = "rewind random state" if transfer.rewinds else "save random state"
        kernel = ExternKernel(name, transfer, parameters=(), draws_random=True)
        neighbour = self._operations[min(position, len(self._operations) - 1)]
        return Operation(kernel, args=(), kwargs={}, results=(), allocates=(), origin=neighbour.origin)

    def _history_of(self, generator: torch.Generator) -> _GeneratorHistory:
        key = generator_identity(generator)
        if key not in self._histories:
            self._histories[key] = _GeneratorHistory(generator, generator.get_state())
            if generator not in self._defaults:
                self.other_generators.append(generator)
            self._note_state(self._histories[key])
        return self._histories[key]

    def _note_state(self, history: _GeneratorHistory) -> None:
        history.last_state = history.read_state()
        history.positions.setdefault(history.last_state, len(self._operations))

    def _check_for_jump(self, history: _GeneratorHistory, if_seeded: GraphBreak) -> None:
        """If the state has changed without a draw, note a rewind or, for a new state, the graph break `if_seeded`."""
        state = history.read_state()
        if state == history.last_state:
            return
        if state in history.positions:
            saved_position = history.positions[state]
            self._rewinds.append(_Rewind(history.generator, len(self._operations), saved_position))
        elif if_seeded.lines or not self.graph_breaks:  # `torch.manual_seed` seeds the unused generators too.
            self.graph_breaks.append(if_seeded)
        self._note_state(history)


def is_fused_draw(kind: str) -> bool:
    """Return whether this is one of the operators that do dropout on a GPU. Their shapes decide how much they draw."""
    return kind in ("native_dropout", "_cudnn_rnn") or kind.startswith("_scaled_dot_product")


def generator_of(operation: Operation) -> RandomGenerator:
    """Return the generator that a random operation on the CPU uses, or whose state an operation saves or rewinds."""
    transfer = getattr(operation.operator, "run", None)
    if isinstance(transfer, _StateTransfer):
        return transfer.generator
    return operation.argument("generator") or torch.default_generator


def cpu_generators_of(tape: Tape) -> set[RandomGenerator]:
    """Return the generators that a CPU tape draws from. A GPU tape draws from none on the CPU."""
    return set(map(generator_of, filter(draws_random, tape.operations))) if tape.device.type == "cpu" else set()


def is_state_transfer(operation: Operation) -> bool:
    return isinstance(getattr(operation.operator, "run", None), _StateTransfer)


def is_rewind(operation: Operation) -> bool:
    transfer = getattr(operation.operator, "run", None)
    return isinstance(transfer, _StateTransfer) and transfer.rewinds
