"""Describe an optimizer's tensors as views of a tape's persistent buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ...kernels.optimizers.bucketed_update import UpdateTensors
from ...tape.tape import Tape, View


class PersistentViews:
    """Holds a copy of a tape, which gains a persistent buffer for each new storage that is viewed."""

    def __init__(self, tape: Tape) -> None:
        self._persistent = dict(tape.persistent)
        self._buffer_bytes = dict(tape.buffer_bytes)
        self._buffer_at = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        self._next_buffer = max(self._buffer_bytes, default=0) + 1
        self.tape = replace(tape, persistent=self._persistent, buffer_bytes=self._buffer_bytes)

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._buffer_at:
            self._buffer_at[storage.data_ptr()] = self._next_buffer
            self._persistent[self._next_buffer] = storage
            self._buffer_bytes[self._next_buffer] = storage.nbytes()
            self._next_buffer += 1
        buffer = self._buffer_at[storage.data_ptr()]
        return View.of(tensor, buffer)

    def update_tensors(
        self, parameters: Sequence[Tensor], gradients: Mapping[Tensor, View], state: Mapping[str, Sequence[Tensor]]
    ) -> UpdateTensors:
        """Return the views of an update. `state` has a tensor for each parameter, under the optimizer's keys."""

        def views(tensors: Sequence[Tensor]) -> list[View]:
            return [self.view(tensor) for tensor in tensors]

        return UpdateTensors(
            weights=views(parameters),
            gradients=[gradients[parameter] for parameter in parameters],
            momentum_buffers=views(state.get("momentum_buffer", ())),
            exp_avgs=views(state.get("exp_avg", ())),
            exp_avg_sqs=views(state.get("exp_avg_sq", ())),
            steps=views(state.get("step", ())),
        )
