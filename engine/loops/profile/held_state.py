"""What a recorded step began with. The script runs on after the recording, and may change or move any of it."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ...capture.observation import Observation
from ...runtime.snapshot import Snapshot
from ...tape.tape import Tape, bytes_over


def values_at_start(tape: Tape, observation: Observation, frozen: Iterable[Tensor]) -> Snapshot:
    """Return the values that the step found, in all that it touched but `frozen`. Call this as the step ends."""
    snapshot = observation.state_at_start()
    skipped = {weight.untyped_storage().data_ptr() for weight in frozen}
    for buffer, storage in tape.persistent.items():
        if buffer not in tape.constants and storage.data_ptr() not in skipped:
            snapshot.add_tensor(bytes_over(storage))
    return snapshot


class WeightLocations:
    """The memory of the weights and of the optimizers' state. Lightning, for one, moves both to the CPU at its end."""

    def __init__(self, weights: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._weights = {weight: weight.data for weight in weights}
        self._containers = Snapshot()
        for optimizer in optimizers:
            for container in (vars(optimizer), optimizer.state, *optimizer.param_groups, *optimizer.state.values()):
                if isinstance(container, dict):
                    self._containers.add_container(container)

    def restore(self) -> None:
        for weight, data in self._weights.items():
            weight.grad = None
            weight.data = data
        self._containers.restore()
