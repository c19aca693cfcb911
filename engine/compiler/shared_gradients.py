"""The memory in which replays keep gradients, and how it is lent to the parameters as `.grad`.

A CUDA graph writes each gradient to the same address in every replay, and a tape that accumulates reads it from a fixed
one. All of a cache's entries use the same buffer for a parameter, so that another shape needs no further memory.

Eager PyTorch makes a new gradient after `zero_grad()`, so one that the user kept stays as it was. A replay keeps that
promise without copying in the usual case. It only looks whether anything still refers to a buffer that it is about to
overwrite. If so, it saves the buffer, gives the parameter a copy of the new gradient, and puts the old values back.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, UntypedStorage

from ..capture.host_calls import parameters_of
from ..capture.recorded_call import RecordedCall, fills_storage
from ..device.torch_private import copy_all, storage_use_count
from ..runtime.cuda_graph import GraphPool
from ..tape.tape import Key, View, bytes_over, tensor_over
from .compiled_program import CompiledProgram, ProgramExecutor


class GradientBuffer:
    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self._lend_anew()

    def _lend_anew(self) -> None:
        # A slice is a second storage object for the same memory. Tapes never refer to it, so its references can be
        # counted: those that are not `_tensors` belong to a `.grad` or to the user.
        self._lent_storage = self.storage[:]
        self._tensors: dict[View, Tensor] = {}
        self._own_references = storage_use_count(self._lent_storage)

    def tensor_to_lend(self, view: View) -> Tensor:
        """Return a tensor over the buffer, of which to lend a new `detach()` each time."""
        if self._lent_storage.data_ptr() != self.storage.data_ptr():  # As after `share_memory_()` on a `.grad`.
            self._lend_anew()
        if view.buffer != 0:  # `replace` takes longer than all the rest.
            view = replace(view, buffer=0)
        tensor = self._tensors.get(view)
        if tensor is None:
            tensor = self._tensors[view] = tensor_over(self._lent_storage, view)
            self._own_references += 1
        return tensor

    @property
    def references(self) -> int:
        """How many lent tensors are still alive."""
        return storage_use_count(self._lent_storage) - self._own_references

    @property
    def is_referenced(self) -> bool:
        return self.references > 0


class GradientMemory:
    """The gradient buffers of one replay cache."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, GradientBuffer] = {}  # By the parameters and the layout of their gradients.

    def take_back(self, parameters: Iterable[Tensor]) -> None:
        """Replace each lent `.grad` by a copy. Call this before recording, so that no tape refers to a lent storage."""
        addresses = {buffer.storage.data_ptr() for buffer in self.buffers.values()}
        for parameter in parameters if addresses else ():
            gradient = parameter.grad
            if gradient is None or gradient.layout != torch.strided:
                continue
            if gradient.untyped_storage().data_ptr() in addresses:
                parameter.grad = gradient.clone()

    def retire_buffers_read_by(self, call: RecordedCall) -> None:
        """Stop sharing buffers that a tape reads as ordinary state, as when the step uses a gradient that was kept."""
        addresses = {storage.data_ptr() for storage in call.tape.persistent.values()}
        addresses -= {gradient.untyped_storage().data_ptr() for gradient in call.static_gradients.values()}
        self.buffers = {key: item for key, item in self.buffers.items() if item.storage.data_ptr() not in addresses}

    def shared_by(self, call: RecordedCall) -> RecordedCall:
        """Return the recording with its earlier gradients in the shared buffers, which lets go of the recorded ones."""
        gradients = {}
        for parameter, recorded in call.static_gradients.items():
            view = View.of(recorded)
            if buffer := self.buffers.get(_layout_of([(parameter, view)], recorded.nbytes)):
                gradients[parameter] = tensor_over(buffer.storage, view)
        return call.with_gradients(gradients)


class EntryGradients:
    """Puts one cache entry's gradients in the shared buffers, and hands them over around each replay.

    A gradient is *created* by the call, or is an *earlier* one that the call adds to or leaves alone. An earlier one
    stays in the tensor that was recorded for as long as that is `.grad`, since the user may rely on its identity.
    """

    def __init__(self, call: RecordedCall, compiled: CompiledProgram, memory: GradientMemory, *, keep: bool) -> None:
        """Without `keep`, nothing reads the gradients after a step, and every `.grad` ends as None."""
        self._call = call
        self._compiled = compiled
        self._memory = memory
        self._final_views = [
            (parameter, call.tape.outputs.get(Key("gradient", name)) if keep else None)
            for name, parameter in call.specialization.parameters.items()
        ]
        self._owners = {view: parameter for parameter, view in self._final_views if view}
        program = compiled.program
        for piece, stepper in zip(program.pieces, program.host_calls if keep else (), strict=False):
            pairs = zip(piece.gradients, parameters_of(stepper), strict=False)
            self._owners |= {view: parameter for view, parameter in pairs if view}
        self._earlier = dict(call.static_gradients)  # Where the operations find each earlier gradient.
        self._earlier_buffers: dict[Tensor, GradientBuffer] = {}
        self._created_buffers: list[GradientBuffer] = []
        self._created_for: list[Tensor] = []
        self._lent: dict[View, tuple[GradientBuffer, Tensor]] = {}
        self._saved: dict[GradientBuffer, Tensor] = {}  # During a replay, what the referenced buffers held.

    def start(self, pool: GraphPool) -> tuple[ProgramExecutor, CompiledProgram]:
        """Start an executor that keeps its gradients in the shared buffers. Also return the program that it runs.

        The first graph in a pool provides the buffers itself. A later one cannot, as its memory may be an earlier
        graph's working memory too, and so it copies its gradients.
        """
        self.release()
        self._memory.retire_buffers_read_by(self._call)
        moved = self._place_earlier()
        segments = list(self._compiled.segments)
        to_adopt = []
        for index, segment in enumerate(segments):
            if segment is None:
                continue
            tape = segment.tape
            persistent = {number: moved.get(item.data_ptr(), item) for number, item in tape.persistent.items()}
            for number, keys in self._created_gradients(index).items():
                layout = self._layout(index, keys)
                buffer = self._memory.buffers.get(layout)
                if number in persistent:  # A later segment reads it, so it has been copied to a static buffer.
                    buffer = GradientBuffer(persistent[number])
                elif buffer is None and tape.device.type == "cpu":
                    continue  # Each replay allocates it anew.
                elif buffer is None and pool.is_empty:
                    to_adopt.append((index, keys))
                    continue
                elif buffer is None or buffer in self._earlier_buffers.values() or buffer in self._created_buffers:
                    buffer = GradientBuffer(UntypedStorage(tape.buffer_bytes[number], device=tape.device))
                    self._memory.buffers.setdefault(layout, buffer)
                persistent[number] = buffer.storage
                self._note_created(index, keys, buffer)
            segments[index] = replace(segment, tape=replace(tape, persistent=persistent))

        placed = replace(self._compiled, segments=segments)
        executor = placed.start(pool=pool)
        for view, tensor in executor.persistent_outputs.items():
            if (storage := moved.get(tensor.untyped_storage().data_ptr())) is not None:
                executor.persistent_outputs[view] = tensor_over(storage, view)
        for index, keys in to_adopt:
            segment_executor = executor.executors[index]
            assert segment_executor
            buffer = GradientBuffer(segment_executor.outputs[keys[0]].untyped_storage())
            self._memory.buffers.setdefault(self._layout(index, keys), buffer)
            self._note_created(index, keys, buffer)
        if placed.program.device.type == "cuda":
            self._drop_unread_gradients(executor)
        return executor, placed

    def unused_tensors(self) -> dict[Tensor, Tensor]:
        """Return, by parameter, a tensor to lend over each buffer for a created gradient that nothing refers to."""
        unused = {buffer for buffer in self._created_buffers if not buffer.is_referenced}
        lent = {parameter: self._lent[view] for parameter, view in self._final_views if view and view in self._lent}
        return {parameter: tensor.detach() for parameter, (buffer, tensor) in lent.items() if buffer in unused}

    def release(self) -> None:
        """Let go of the buffers, once the executor is closed."""
        self._earlier = dict(self._call.static_gradients)
        self._earlier_buffers = {}
        self._created_buffers = []
        self._created_for = []
        self._lent = {}

    def needs_restart(self) -> bool:
        """Return whether an earlier gradient has been replaced for the first time, and so moves to a shared buffer."""
        if len(self._earlier_buffers) == len(self._earlier):
            return False
        replaced = self._replaced_gradients().keys() - self._earlier_buffers.keys()
        return any(fills_storage(self._earlier[parameter]) for parameter in replaced)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Load the earlier gradients, and protect all that is still referenced from the replay in the block."""
        for parameter in self._created_for:
            if parameter not in self._earlier:
                parameter.grad = None
        replaced = self._replaced_gradients()
        overwritten = [*self._created_buffers, *filter(None, map(self._earlier_buffers.get, replaced))]
        self._saved = {buffer: bytes_over(buffer.storage).clone() for buffer in overwritten if buffer.is_referenced}
        if replaced:
            with torch.no_grad():
                copy_all([self._earlier[parameter] for parameter in replaced], list(replaced.values()))
        try:
            yield
        finally:
            self._swap_saved()
            self._saved = {}

    @contextmanager
    def lending(self, gradients: Mapping[View, Tensor]) -> Iterator[Mapping[View, Tensor]]:
        """Yield the gradients for a host call in mid-replay. It may read ones that it kept, and change the new ones."""
        lent = {view: self._lend(view, gradients) for view in gradients}
        self._swap_saved()
        try:
            yield lent
        finally:
            self._swap_saved()
        for view, gradient in gradients.items() if self._saved else ():
            gradient.copy_(lent[view])

    def hand_over(self, outputs: Mapping[View, Tensor]) -> None:
        """Leave each parameter with the gradient that the real call would have left."""
        for parameter, view in self._final_views:
            if view is None:
                parameter.grad = None
            elif parameter not in self._earlier or not _is_at(parameter.grad, outputs[view]):
                parameter.grad = self._lend(view, outputs)

    def _lend(self, view: View, outputs: Mapping[View, Tensor]) -> Tensor:
        if (lent := self._lent.get(view)) is None:
            return outputs[view]
        buffer, tensor = lent
        return tensor.clone() if buffer in self._saved else tensor.detach()

    def _swap_saved(self) -> None:
        for buffer, saved in self._saved.items():
            contents = bytes_over(buffer.storage)
            self._saved[buffer] = contents.clone()
            contents.copy_(saved)

    def _replaced_gradients(self) -> dict[Tensor, Tensor]:
        """Return the earlier gradients that are not where the operations will look, by parameter."""
        return {
            parameter: gradient
            for parameter, static in self._earlier.items()
            if (gradient := parameter.grad) is not None and not _is_at(gradient, static)
        }

    def _place_earlier(self) -> dict[int, UntypedStorage]:
        """Choose the earlier gradients' buffers, and return their storages by the address that was recorded."""
        replaced = self._replaced_gradients()
        moved = {}
        for parameter, recorded in self._call.static_gradients.items():
            view = View.of(recorded)
            layout = _layout_of([(parameter, view)], recorded.nbytes)
            buffer = self._memory.buffers.get(layout)
            if not fills_storage(recorded):
                continue
            if buffer is None and parameter in replaced:
                buffer = GradientBuffer(UntypedStorage(recorded.nbytes, device=recorded.device))
                self._memory.buffers[layout] = buffer
            if buffer:
                self._earlier_buffers[parameter] = buffer
                self._earlier[parameter] = tensor_over(buffer.storage, view)
                moved[recorded.untyped_storage().data_ptr()] = buffer
        for view in self._owners:
            storage = self._call.tape.persistent.get(view.buffer)
            if storage is not None and (buffer := moved.get(storage.data_ptr())):
                self._lent[view] = buffer, buffer.tensor_to_lend(view)
        return {address: buffer.storage for address, buffer in moved.items()}

    def _created_gradients(self, index: int) -> dict[int, list[Key]]:
        """Return a segment's outputs that are handed over as gradients, by their buffer on the compiled tape."""
        segment = self._compiled.segments[index]
        assert segment
        by_buffer = defaultdict(list)
        for key, view in self._compiled.program.pieces[index].call_views.items():
            if view in self._owners:
                by_buffer[segment.tape.outputs[key].buffer].append(key)
        return by_buffer

    def _outputs(self, index: int, keys: list[Key]) -> list[tuple[View, View]]:
        """Return each output's view on the call's tape, and on the compiled one."""
        segment = self._compiled.segments[index]
        assert segment
        return [(self._compiled.program.pieces[index].call_views[key], segment.tape.outputs[key]) for key in keys]

    def _layout(self, index: int, keys: list[Key]) -> Hashable:
        segment = self._compiled.segments[index]
        assert segment
        outputs = self._outputs(index, keys)
        size_bytes = segment.tape.buffer_bytes[outputs[0][1].buffer]
        return _layout_of([(self._owners[call_view], view) for call_view, view in outputs], size_bytes)

    def _note_created(self, index: int, keys: list[Key], buffer: GradientBuffer) -> None:
        self._created_buffers.append(buffer)
        for call_view, view in self._outputs(index, keys):
            self._lent[call_view] = buffer, buffer.tensor_to_lend(view)
            self._created_for.append(self._owners[call_view])

    def _drop_unread_gradients(self, executor: ProgramExecutor) -> None:
        """Give the pool back those gradients that are outputs only for the check."""
        read = {*self._call.tape.outputs.values(), *(v for p in self._compiled.program.pieces for v in p.gradients)}
        for piece, segment_executor in zip(self._compiled.program.pieces, executor.executors, strict=True):
            for key, view in piece.call_views.items():
                if segment_executor and key.kind == "gradient" and view not in read:
                    segment_executor.outputs.pop(key, None)


def _layout_of(gradients: list[tuple[Tensor, View]], size_bytes: int) -> Hashable:
    return size_bytes, tuple((id(parameter), replace(view, buffer=0)) for parameter, view in gradients)


def _is_at(gradient: Tensor | None, static: Tensor) -> bool:
    return gradient is not None and gradient.data_ptr() == static.data_ptr()
