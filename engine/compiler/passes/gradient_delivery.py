"""Hands the parameters' gradients from a replay to autograd, without copying them in the usual case.

Each gradient has a static buffer that all of a module's cache entries share. Autograd gets a new tensor over it, and
makes that the parameter's `.grad`. So a buffer may still be in use when the next backward pass is about to write it:

    by `.grad` alone, as when gradients accumulate      `.grad` moves to a second buffer, and autograd adds to it there
    by anything else, such as a gradient that was kept  the buffer is saved and put back, and autograd gets a copy
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor, UntypedStorage

from ...device.torch_private import copy_all, storage_use_counts
from ...tape.passes import split_passes
from ...tape.tape import Key, Tape, Tensors, View
from ..shared_gradients import GradientBuffer, GradientMemory


@dataclass(frozen=True, eq=False)
class _StaticGradient:
    key: Key
    parameter: Tensor
    view: View  # With 0 as its buffer, since that number differs between tapes.
    buffer: GradientBuffer
    tensor: Tensor


class GradientDelivery:
    def __init__(self, tape: Tape, parameters: Mapping[Key, Tensor], memory: GradientMemory) -> None:
        """`parameters` has the parameter for each of the tape's outputs that is a parameter's gradient."""
        self._memory = memory
        self._gradients: list[_StaticGradient] = []
        self._spares: dict[Key, GradientBuffer] = {}  # The second buffers, for the gradients that have accumulated.
        made_in_backward = {buffer for operation in split_passes(tape)[1] for buffer in operation.allocates}
        output_counts = Counter(view.buffer for view in tape.outputs.values())
        persistent = dict(tape.persistent)
        for key, parameter in parameters.items():
            view = tape.outputs[key]
            fills_buffer = view.count and view.is_dense and view.byte_range == (0, tape.buffer_bytes[view.buffer])
            if view.buffer in made_in_backward and output_counts[view.buffer] == 1 and fills_buffer:
                layout = replace(view, buffer=0)
                buffer = self._buffer_for(key, parameter, layout)
                persistent[view.buffer] = buffer.storage
                self._gradients.append(_StaticGradient(key, parameter, layout, buffer, buffer.tensor_to_lend(layout)))
        self.tape = replace(tape, persistent=persistent)  # It writes those gradients to their buffers.
        self.keys = [gradient.key for gradient in self._gradients]
        self._can_move = tape.device.type == "cpu"  # A storage that has moved to shared memory is no longer the buffer.
        self._buffer_storages = [gradient.buffer.storage for gradient in self._gradients]
        self._use_counts_when_free: list[int] | None = None
        self._note_tensors()

    def around(self, backward: Callable[[], Tensors]) -> tuple[Tensors, list[Tensor]]:
        """Run the backward pass. Return its outputs, and the tensor to give autograd for each of `keys`."""
        # A large model has hundreds of gradients, so in the usual case `map` does all the loops.
        if self._can_move and _addresses(self._lent_storages) != _addresses(self._buffer_storages):
            self._gradients = [replace(item, tensor=item.buffer.tensor_to_lend(item.view)) for item in self._gradients]
            self._note_tensors()
        use_counts = storage_use_counts(self._lent_storages)
        if use_counts == self._use_counts_when_free:
            return backward(), list(map(Tensor.detach, self._tensors))
        in_use = [gradient for gradient in self._gradients if gradient.buffer.is_referenced]
        if in_use:
            in_use = self._move_accumulated(in_use)
        else:
            self._use_counts_when_free = use_counts
        saved = _copies_of(in_use)
        try:
            outputs = backward()
            copies = _copies_of(in_use)
        finally:
            if in_use:
                copy_all([gradient.tensor for gradient in in_use], saved)
        delivered = {gradient.key: gradient.tensor.detach() for gradient in self._gradients}
        delivered.update(zip((gradient.key for gradient in in_use), copies, strict=True))
        return outputs, list(delivered.values())

    def _note_tensors(self) -> None:
        self._tensors = [gradient.tensor for gradient in self._gradients]
        self._lent_storages = list(map(Tensor.untyped_storage, self._tensors))
        self._use_counts_when_free = None

    def _move_accumulated(self, in_use: list[_StaticGradient]) -> list[_StaticGradient]:
        """Move each `.grad` that is a buffer's only user, and return the gradients whose buffers are still in use."""
        moved, targets, remaining = [], [], []
        for gradient in in_use:
            current = gradient.parameter.grad
            if current is None or gradient.buffer.references > 1 or not current.is_set_to(gradient.tensor):
                remaining.append(gradient)
                continue
            spare = self._spares.get(gradient.key)
            if spare is None:
                role = gradient.key, "accumulated"
                spare = self._spares[gradient.key] = self._buffer_for(role, gradient.parameter, gradient.view)
            target = spare.tensor_to_lend(gradient.view)
            moved.append(current)
            targets.append(target.new_empty_strided(target.shape, target.stride()) if spare.is_referenced else target)
        if moved:
            copy_all(targets, moved)
        for current, target in zip(moved, targets, strict=True):
            current.data = target
        return remaining

    def _buffer_for(self, role: Hashable, parameter: Tensor, view: View) -> GradientBuffer:
        layout = role, id(parameter), parameter.device, view
        if layout not in self._memory.buffers:
            self._memory.buffers[layout] = GradientBuffer(UntypedStorage(view.byte_range[1], device=parameter.device))
        return self._memory.buffers[layout]


def _addresses(storages: list[UntypedStorage]) -> list[int]:
    return list(map(UntypedStorage.data_ptr, storages))


def _copies_of(gradients: list[_StaticGradient]) -> list[Tensor]:
    tensors = [gradient.tensor for gradient in gradients]
    copies = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in tensors]
    if copies:
        copy_all(copies, tensors)
    return copies
