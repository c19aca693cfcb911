"""Follows the state of torch's generators through a step, so that a tape can rewind them where the step did.

    draw A   draw B   ·····   draw A again   ·····   end
    ▲ save           ▲ save   ▲ rewind               ▲ rewind

Activation checkpointing does this to get dropout's mask again. The dispatcher sees none of it, but the draw then starts
from a state that the generator has been in before. A state that it has never been in means that the step seeded it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..device.torch_private import generator_identity
from ..errors import GraphBreak
from ..tape.tape import ExternKernel, Operation

_SEEDS = "it seeds a random generator, and a replay would not. Seed it outside the step"


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The device's own comes last."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@dataclass(frozen=True)
class _Bookmark:
    """Saves a generator's state, or goes back to it. Both work inside a CUDA graph's capture too."""

    generator: torch.Generator
    number: int
    rewinds: bool
    state: torch.Tensor = field(compare=False, repr=False)

    def __call__(self) -> None:
        self.generator.set_state(self.state) if self.rewinds else self.state.copy_(self.generator.get_state())


@dataclass
class _Followed:
    generator: torch.Generator
    now: bytes = b""
    reached: dict[bytes, int] = field(default_factory=dict)  # Each state so far, and the tape's length at the time.

    def read(self) -> bytes:
        return self.generator.get_state().numpy().tobytes()


class RandomDraws:
    def __init__(self, device: torch.device, known: Iterable[torch.Generator], operations: list[Operation]) -> None:
        """`operations` is the tape as it grows."""
        self._defaults, self._operations = default_generators(device), operations
        self._followed: dict[int, _Followed] = {}
        self._rewinds: list[tuple[torch.Generator, int, int]] = []  # At which position, and back to which.
        self.graph_breaks: list[GraphBreak] = []
        self.private: dict[torch.Generator, torch.Tensor] = {}  # With the state that each was first seen in.
        for generator in (*self._defaults, *known):
            self._follow(generator)

    def known_as(self, generator: torch.Generator) -> torch.Generator:
        return self._follow(generator).generator

    @contextmanager
    def drawing(self, operation: Operation) -> Iterator[None]:
        """The block runs the operation, and adds it to the tape."""
        followed = self._follow(operation.argument("generator") or self._defaults[-1])
        self._catch_up(followed, GraphBreak(_SEEDS, str(operation.origin), operation.lines))
        yield
        self._note(followed)

    def end_segment(self) -> None:
        for followed in self._followed.values():
            self._catch_up(followed, GraphBreak(_SEEDS))

    def begin_segment(self) -> None:
        """A host call may have drawn too. It runs in every replay, so the tape goes on from there."""
        for followed in self._followed.values():
            followed.reached.clear()
            self._note(followed)

    def with_rewinds(self) -> list[Operation]:
        added: dict[int, list[Operation]] = defaultdict(list)
        for number, (generator, position, back_to) in enumerate(self._rewinds):
            state = generator.get_state().share_memory_()  # CPU lanes may be processes.
            for at, rewinds in ((back_to, False), (position, True)):
                name = "rewind random state" if rewinds else "save random state"
                routine = ExternKernel(name, _Bookmark(generator, number, rewinds, state), (), draws_random=True)
                origin = self._operations[min(at, len(self._operations) - 1)].origin
                added[at].insert(len(added[at]) * rewinds, Operation(routine, (), {}, (), (), origin))
        every = [one for at, operation in enumerate(self._operations) for one in (*added[at], operation)]
        return every + added[len(self._operations)]

    def _follow(self, generator: torch.Generator) -> _Followed:
        if (key := generator_identity(generator)) not in self._followed:
            self._followed[key] = _Followed(generator)
            if generator not in self._defaults:
                self.private[generator] = generator.get_state()
            self._note(self._followed[key])
        return self._followed[key]

    def _note(self, followed: _Followed) -> None:
        followed.now = followed.read()
        followed.reached.setdefault(followed.now, len(self._operations))

    def _catch_up(self, followed: _Followed, if_seeded: GraphBreak) -> None:
        if (state := followed.read()) != followed.now:
            if state in followed.reached:
                self._rewinds.append((followed.generator, len(self._operations), followed.reached[state]))
            else:
                self.graph_breaks.append(if_seeded)
            self._note(followed)
