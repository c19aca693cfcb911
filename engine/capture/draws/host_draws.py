"""The draws that a step makes on the host, as a small tape that runs for real before each replay.

    attempt   save the generators ─▶ draw ─▶ guard ─▶ draw ─▶ guard ─▶ … ─▶ put the generators back
    commit    copy the drawn tensors to the static buffers that the step's tape reads, and advance the generators

An attempt changes nothing, so a call that fails a guard can try another cache entry, or run eagerly.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...errors import SourceLine
from ...runtime.buffers import Buffers
from ...runtime.generators import RandomGenerator
from ...runtime.snapshot import HOST
from ...tape.tape import Operation, Origin, Tape, View, map_leaves
from ..data_dependent_reads import ExactValue, exact_value
from ..segment_step import replay_modes

GeneratorStates = Mapping[RandomGenerator, Tensor]

_PATHS_SAMPLED = 48


@dataclass(frozen=True)
class DrawGuard:
    """A value that Python read from drawn numbers, such as whether LayerDrop skips a layer."""

    position: int  # How many of the draws' operations run before it.
    read: Operation
    expected: ExactValue
    key: int  # A hash of those operations and of the read. Guards with one key get one value in any call.

    @property
    def origin(self) -> Origin:
        return self.read.origin

    @property
    def lines(self) -> tuple[SourceLine, ...]:
        return self.read.lines


@dataclass(frozen=True)
class DrawOutcome:
    tensors: Sequence[Tensor]  # One for each static buffer.
    states: GeneratorStates  # After the last draw.


@dataclass
class CallDraws:
    """What attempts have shown of one call's draws. It spares most cache entries an attempt of their own."""

    values: dict[int, ExactValue] = field(default_factory=dict)  # By the guard's key.
    outcomes: dict["HostDraws", DrawOutcome] = field(default_factory=dict)  # Of the attempts that passed.
    path: tuple[ExactValue, ...] = ()  # The values that the call is going to read, as far as they can be told.

    @property
    def fits_none(self) -> bool:
        """Whether there have been attempts, and each has failed a guard."""
        return bool(self.values) and not self.outcomes

    def rules_out(self, draws: "HostDraws") -> bool:
        return any(self.values.get(guard.key, guard.expected) != guard.expected for guard in draws.guards)


class DrawnBuffers:
    """The static buffers for drawn tensors. A step's recordings share them, as a CPU step's hold every dropout mask."""

    def __init__(self) -> None:
        self._tensors: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def get(self, like: View, number: int, device: torch.device) -> Tensor:
        """Return the buffer for a recording's drawn tensor. `number` counts the earlier ones of its size and type."""
        key = like.count, like.dtype, number
        if (tensor := self._tensors.get(key)) is None:
            with torch.inference_mode(False):
                tensor = self._tensors[key] = torch.zeros(like.count, dtype=like.dtype, device=device)
        return tensor


class HostDraws:
    def __init__(
        self,
        tape: Tape,
        guards: Sequence[DrawGuard],
        static_buffers: Mapping[int, Tensor],
        recorded_states: GeneratorStates,
        *,
        can_look_ahead: bool,
        crosses_host_call: bool,
        runs_in_backward: bool,
    ) -> None:
        """The outputs of `tape` go to `static_buffers`, which are keyed by their numbers on the step's tape.

        `recorded_states` are the generators' when the recording began. `can_look_ahead` says that the draws after a
        guard seem not to depend on its value. The last two say whether some draws belong after a host call, or to a
        module's backward pass.
        """
        self.tape = tape
        self.guards = guards
        self.static_buffers = static_buffers
        self.generators = tuple(recorded_states)
        self.crosses_host_call = crosses_host_call
        self.runs_in_backward = runs_in_backward
        self._recorded_states = recorded_states
        self._can_look_ahead = can_look_ahead
        self._buffers = Buffers(tape)

    def hold(self, call: CallDraws) -> bool:
        """Return whether the call's draws would give Python the recorded values. If so, `call` keeps their outcome."""
        if self in call.outcomes:
            return True
        if call.rules_out(self):
            return False
        values, outcome = self._attempt()
        call.values.update(zip((guard.key for guard in self.guards), values, strict=False))
        if outcome:
            call.outcomes[self] = outcome
        if outcome or len(values) > len(call.path):
            call.path = tuple(values)
        return outcome is not None

    def upload(self, outcome: DrawOutcome, targets: Sequence[Tensor] | None = None) -> None:
        """Copy the drawn tensors to the static buffers, or to `targets` that stand in for those."""
        for target, tensor in zip(targets or self.static_buffers.values(), outcome.tensors, strict=True):
            target.copy_(tensor, non_blocking=True)  # Each attempt makes new tensors, so the host may run ahead.

    def commit(self, outcome: DrawOutcome, targets: Sequence[Tensor] | None = None) -> None:
        self.upload(outcome, targets)
        set_states(outcome.states)

    def draw(self) -> bool:
        """Attempt and commit. Return False, with nothing changed, if a guard fails."""
        _, outcome = self._attempt()
        if outcome:
            self.commit(outcome)
        return outcome is not None

    def load_recorded(self) -> bool:
        """Fill the static buffers as the recorded call did, for a trial. Return False if that call is not repeated."""
        states = self.read_states()
        set_states(self._recorded_states)
        try:
            return self.draw()
        finally:
            set_states(states)

    def start_likeliest_path(self) -> None:
        """Put the generators in a state from which the step takes the commoner way at each random branch.

        Past a branch that this recording does not take, that may be chance. The next call's recording knows more.
        """
        samples = []
        for seed in range(_PATHS_SAMPLED):
            for generator in self.generators:
                generator.manual_seed(seed)
            samples.append((self._attempt()[0], self.read_states()))
        for index in range(len(self.guards)):
            if counts := Counter(values[index] for values, _ in samples if len(values) > index):
                commonest = [max(counts, key=counts.__getitem__)]
                samples = [(values, states) for values, states in samples if values[index : index + 1] == commonest]
        set_states(samples[0][1])

    def read_states(self) -> GeneratorStates:
        return {generator: generator.get_state() for generator in self.generators}

    def _attempt(self) -> tuple[list[ExactValue], DrawOutcome | None]:
        states = self.read_states()
        values: list[ExactValue] = []
        try:
            with replay_modes(HOST):
                return values, self._run(values)
        except (RuntimeError, IndexError, ValueError):  # As on another path. If it is this path, the step raises too.
            return values, None
        finally:
            self._buffers.drop_temporaries()
            set_states(states)

    def _run(self, values: list[ExactValue]) -> DrawOutcome | None:
        buffers, operations = self._buffers, self.tape.operations
        position, has_failed = 0, False
        for guard in self.guards:
            for operation in operations[position : guard.position]:
                buffers.run(operation)
            position, read = guard.position, guard.read
            values.append(exact_value(read.operator(*map_leaves(read.args, View, buffers.tensor), **read.kwargs)))
            has_failed |= values[-1] != guard.expected
            if has_failed and not self._can_look_ahead:
                break
        if has_failed:
            return None
        for operation in operations[position:]:
            buffers.run(operation)
        return DrawOutcome(list(buffers.take_outputs().values()), self.read_states())


def have_states(states: GeneratorStates) -> bool:
    return all(torch.equal(generator.get_state(), state) for generator, state in states.items())


def set_states(states: GeneratorStates) -> None:
    for generator, state in states.items():
        generator.set_state(state)
