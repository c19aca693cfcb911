"""Records the operators that a real step dispatches. Nothing is traced: the step simply runs."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..device.torch_private import Operator, StorageWeakRef, TorchDispatchMode, operator_name
from ..errors import TapeError
from ..tape.effects import written_parameters
from ..tape.tape import Operation, Origin, Routine, Tape, Tensors, View, flatten_results, leaves, map_leaves
from .origins import OriginTracker

_TRANSFERS = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS_OUTSIDE_DISPATCH = {"tolist", "numpy", "__array__"}
_recording: ContextVar["_Recorder | None"] = ContextVar("recording", default=None)


@dataclass(frozen=True)
class Peek:
    """Python looked at the values in some buffers. That is safe only if they never change."""

    buffers: tuple[int, ...]
    origin: Origin
    how: str


@dataclass(frozen=True)
class Recording:
    tape: Tape
    peeks: tuple[Peek, ...]
    input_buffers: frozenset[int]
    python_random_in: Origin | None


def record_once(
    step: Callable[[], Tensors],
    model: nn.Module,
    inputs: Sequence[Tensor],
    device: torch.device | None = None,
) -> Recording:
    """Run `step`, which reads its batch from `inputs`. The tensors it returns are the tape's outputs."""
    tracker = OriginTracker(model)
    recorder = _Recorder(device or inputs[0].device, tracker)
    input_buffers = frozenset(recorder.view(tensor).buffer for tensor in inputs)
    with tracker.following(watch_python_random=True), _PeekWatcher(recorder), recorder:
        token = _recording.set(recorder)
        try:
            returned = step()
        finally:
            _recording.reset(token)
    outputs = {key: recorder.view(tensor) for key, tensor in returned.items()}
    tape = Tape(
        device=recorder.device,
        operations=_without_unused_allocations(recorder.operations, outputs.values()),
        buffer_bytes=recorder.buffer_bytes,
        persistent=recorder.persistent,
        constants=recorder.constants,
        outputs=outputs,
        layers=tracker.layers(),
    )
    return Recording(tape, tuple(recorder.peeks), input_buffers, tracker.python_random_in)


def run_routine(routine: Routine, args: tuple[Any, ...]) -> None:
    """Run something that the dispatcher does not see, and put it on the tape that is being recorded."""
    if recorder := _recording.get():
        origin = recorder.tracker.current(fused=True)
        recorder.operations.append(Operation(routine, map_leaves(args, Tensor, recorder.view), {}, (), (), origin))
    routine(*args)


def set_paused(paused: bool) -> None:
    """While it is paused, the tape that is being recorded takes no notice of what runs."""
    if recorder := _recording.get():
        recorder.paused = paused


class _Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, tracker: OriginTracker) -> None:
        super().__init__()
        self.device = device
        self.tracker = tracker
        self.paused = False
        self.operations: list[Operation] = []
        self.peeks: list[Peek] = []
        self.buffer_bytes: dict[int, int] = {}
        self.persistent: dict[int, torch.UntypedStorage] = {}
        self.constants: dict[int, Tensor] = {}
        # Weak keys let activations die on time, yet stop a new storage from taking an old one's identity.
        # Holding the tensors would also make autograd copy each gradient that it could have kept.
        self._buffers: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        name, origin = operator_name(func), self.tracker.current()
        tensors = list(leaves((args, tuple(kwargs.values())), Tensor))
        self._require_dense(tensors, origin)
        if name == "lift_fresh":
            return self._record_literal(func(*args, **kwargs), origin)
        if not self._on_device(tensors, kwargs):
            return self._run_on_host(func, args, kwargs, origin)

        def describe(tensor: Tensor) -> View:
            if tensor.device == self.device or self._knows(tensor):
                return self.view(tensor)
            # A graph cannot copy from the host, but it can take a host scalar as a kernel argument.
            moved = tensor.dim() > 0 or name in _TRANSFERS
            return self._constant(tensor.to(self.device) if moved else tensor)

        described = {key: map_leaves(value, Tensor, describe) for key, value in kwargs.items()}
        operation = Operation(func, map_leaves(tuple(args), Tensor, describe), described, (), (), origin)
        result = func(*args, **kwargs)
        returned = flatten_results(result)
        produced = [tensor for tensor in returned if tensor is not None]
        self._require_dense(produced, origin)
        if how := self._how_it_peeks(operation, produced):
            self.peeks.append(Peek(self._peeked_buffers(operation), origin, how))
            if any(tensor.device != self.device for tensor in produced):
                return result
        allocates = tuple(self._add_buffer(tensor) for tensor in produced if not self._knows(tensor))
        only_a_view = torch.Tag.inplace_view in func.tags and not name.startswith("resize")
        if allocates or (written_parameters(operation) and not only_a_view):
            results = tuple(None if tensor is None else self.view(tensor) for tensor in returned)
            self.operations.append(replace(operation, results=results, allocates=allocates))
        return result

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(StorageWeakRef(storage))
        if buffer is None:
            buffer = self._add_buffer(tensor)
            self.persistent[buffer] = storage
        self.buffer_bytes[buffer] = max(self.buffer_bytes[buffer], storage.nbytes())
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def peek(self, tensor: Tensor, how: str) -> None:
        if tensor.device == self.device and not self.paused:
            self.peeks.append(Peek((self.view(tensor).buffer,), self.tracker.current(), how))

    def _knows(self, tensor: Tensor) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._buffers

    def _add_buffer(self, tensor: Tensor) -> int:
        buffer = self._buffers[StorageWeakRef(tensor.untyped_storage())] = len(self._buffers)
        self.buffer_bytes[buffer] = tensor.untyped_storage().nbytes()
        return buffer

    def _constant(self, tensor: Tensor) -> View:
        frozen = tensor.detach().clone()
        view = self.view(frozen)
        self.constants[view.buffer] = frozen
        return view

    def _record_literal(self, tensor: Tensor, origin: Origin) -> Tensor:
        """`torch.tensor(...)` becomes a copy of a constant, because the step may go on to change it."""
        if tensor.device != self.device:
            return tensor
        source, fresh = self._constant(tensor), tensor.clone()
        allocates = (self._add_buffer(fresh),)
        clone = torch.ops.aten.clone.default
        self.operations.append(Operation(clone, (source,), {}, (self.view(fresh),), allocates, origin))
        return fresh

    def _on_device(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
        target = torch.device(kwargs.get("device") or "cpu")
        return target.type == self.device.type or any(tensor.device == self.device for tensor in tensors)

    def _run_on_host(self, func: Operator, args: Any, kwargs: dict[str, Any], origin: Origin) -> Any:
        """Host work in a GPU step is not replayed: whatever reaches the GPU counts as a constant."""
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TapeError(
                f"Cannot replay {origin}: it draws random numbers on the CPU, and a replay would "
                "repeat the same ones. Draw them on the GPU, with device=x.device."
            )
        return func(*args, **kwargs)

    def _how_it_peeks(self, operation: Operation, produced: list[Tensor]) -> str | None:
        tags = operation.tags
        if torch.Tag.data_dependent_output in tags:
            return "reads a tensor's value in Python (if, bool(), float() or .item())"
        if operation.kind in _TRANSFERS and produced[0].device != self.device:
            return "copies a tensor to the CPU"
        if torch.Tag.dynamic_output_shape in tags and self._peeked_buffers(operation):
            return f"makes a tensor whose shape depends on values ({operation.name})"
        return None

    @staticmethod
    def _peeked_buffers(operation: Operation) -> tuple[int, ...]:
        if operation.kind in _INDEXING:  # Only a mask decides a shape; whole-number indices do not.
            indices = leaves(operation.argument("indices"), View)
            return tuple(view.buffer for view in indices if view.dtype in (torch.bool, torch.uint8))
        if operation.argument("output_size") is not None:
            return ()
        return tuple(view.buffer for view in operation.views())

    @staticmethod
    def _require_dense(tensors: list[Tensor], origin: Origin) -> None:
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            raise TapeError(f"Cannot replay {origin}: it uses a sparse or nested tensor. Use a dense one.")


class _PeekWatcher(TorchFunctionMode):
    """`.tolist()` and `.numpy()` read memory without dispatching an operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_OUTSIDE_DISPATCH:
            self._recorder.peek(args[0], "reads a tensor's values in Python (.tolist() or .numpy())")
        return func(*args, **(kwargs or {}))


def _without_unused_allocations(operations: list[Operation], outputs: Iterable[View]) -> tuple[Operation, ...]:
    used = {view.buffer for operation in operations for view in operation.views()}
    used.update(view.buffer for view in outputs)
    return tuple(op for op in operations if op.kind != "empty" or used.intersection(op.allocates))
