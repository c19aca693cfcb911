"""Compares a recording of a module's two passes with a real call of each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks.agreement import check_against_outcome
from ...checks.digests import Digests, digest_of, digests_of
from ...device import ranks
from ...planning.placement import one_lane
from ...runs.run import Check
from ...runtime.passes import PassExecutor
from ...runtime.snapshot import Snapshot
from ...runtime.step import default_generators
from ...tape.effects import operation_graph, persistent_writes
from ...tape.tape import Key, Tape, Tensors
from ..draws.host_draws import HostDraws
from ..segment_step import precision_of, replay_modes
from ..watchers import UndoLog


class PassObservation(UndoLog):
    """Keeps the state in which each real pass began, since the script's own code runs between the two."""

    def __init__(self, device: torch.device, *, will_check: bool) -> None:
        """Without `will_check`, only `before_forward` is of use."""
        super().__init__(device)
        self.before_forward = self.snapshot
        self.will_check = will_check
        self._written: list[Tensor] = []
        self._real: Digests = {}

    def end_forward(self, tape: Tape, made: Tensors) -> None:
        """Note the forward pass's outcome, given the tape so far and the tensors that it made."""
        if self.will_check:
            self._written = persistent_writes(tape)
            self._real = self._forward_outcome(made)

    def begin_segment(self) -> None:
        self.snapshot = self.before_forward.retake() if self.will_check else Snapshot()
        for generator in default_generators(self._device):
            self.snapshot.add_generator(generator)

    def check(
        self,
        tape: Tape,
        draws: HostDraws | None,
        output_gradients: Sequence[Tensor],
        gradients: Tensors,
        description: str,
    ) -> Check:
        """Replay the tape on the batch in its inputs, and compare with the real passes. The state ends as it was."""
        real = self._real | digests_of(gradients)

        def replay() -> Digests:
            self.before_forward.restore()
            if draws:
                draws.draw()
            outcome = self._forward_outcome(executor.forward())
            self.snapshot.restore()
            return outcome | digests_of(executor.backward(output_gradients))

        with (
            ranks.alone(),
            replay_modes(tape.device),
            self.snapshot.retake(),
            PassExecutor(tape, one_lane(operation_graph(tape))) as executor,
        ):
            return check_against_outcome(real, replay, precision_of(tape), description)

    def _forward_outcome(self, made: Tensors) -> Digests:
        outcome = digests_of(made)
        for number, tensor in enumerate(self._written):
            outcome[Key("buffer", f"changed tensor {number}")] = digest_of(tensor)
        for number, generator in enumerate(self.before_forward.generator_states):
            if generator.device.type == self._device.type:
                outcome[Key("random state", f"generator {number}")] = digest_of(generator.get_state())
        return outcome
