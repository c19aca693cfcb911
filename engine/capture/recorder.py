"""Records the operators that a real step dispatches. Nothing is traced: the step simply runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..device.torch_private import (
    Operator,
    StorageWeakRef,
    TorchDispatchMode,
    disable_dispatch_modes,
    has_own_dispatch,
    operator_name,
)
from ..errors import GraphBreak
from ..runs.run import ALL_REDUCE
from ..tape.effects import written_parameters
from ..tape.tape import ExternKernel, Operation, Origin, Tape, Tensors, View, flatten_results, leaves, map_leaves
from ..tape.triton_launches import intercepting_triton
from .collectives import collective_kernel
from .data_dependent_reads import DataDependentRead, answer_from, reading
from .guards.code_tracer import CodeTracer
from .origins import OriginTracker
from .random_draws import RandomDraws
from .source_lines import call_step, current_source_lines
from .watchers import Watcher

_TRANSFERS = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS_OUTSIDE_DISPATCH = {"tolist", "numpy", "__array__", "__dlpack__"}
_recording: ContextVar["_Recorder | None"] = ContextVar("recording", default=None)


@dataclass(frozen=True)
class Recording:
    tape: Tape
    reads: tuple[DataDependentRead, ...]
    input_buffers: frozenset[int]
    graph_breaks: tuple[GraphBreak, ...]  # Those that showed while it ran. `replayable.py` finds the rest.
    first_states: dict[torch.Generator, Tensor]  # Each private generator's, before its first draw.


def record_once(
    step: Callable[[], Tensors],
    model: nn.Module,
    inputs: Sequence[Tensor],
    device: torch.device | None = None,
    *,
    generators: Iterable[torch.Generator] = (),
    watchers: Sequence[Watcher] = (),
    code: CodeTracer | None = None,
) -> Recording:
    """Run `step`, which reads its batch from `inputs`. The tensors it returns are the tape's outputs.

    `generators` are the private ones that an earlier recording found. With `code`, a blocker's line is more exact.
    """
    with recording(model, inputs, device, generators=generators, watchers=watchers, code=code) as finish:
        returned = call_step(step)
    return finish(returned)


@contextmanager
def recording(
    model: nn.Module,
    inputs: Sequence[Tensor],
    device: torch.device | None = None,
    *,
    generators: Iterable[torch.Generator] = (),
    watchers: Sequence[Watcher] = (),
    code: CodeTracer | None = None,
) -> Iterator[Callable[[Tensors], Recording]]:
    """`record_once` for a step that is no function. After the block, call what it gives with the tape's outputs."""
    tracker = OriginTracker(model)
    recorder = _Recorder(device or inputs[0].device, tracker, generators, watchers, code)
    input_buffers = frozenset(recorder.view(tensor).buffer for tensor in inputs)
    with ExitStack() as stack:
        stack.callback(_recording.reset, _recording.set(recorder))
        for context in (
            tracker.following(watch_python_random=True),
            intercepting_triton(run_extern_kernel),
            uncompiled(),
        ):
            stack.enter_context(context)
        with _PeekWatcher(recorder), recorder, code.watching(find_python_random=True) if code else nullcontext():
            yield lambda returned: _finish(recorder, input_buffers, code, returned)


def _finish(
    recorder: "_Recorder", input_buffers: frozenset[int], code: CodeTracer | None, returned: Tensors
) -> Recording:
    tracker = recorder.tracker
    recorder.set_paused(True)
    if tracker.python_random_in:
        cause = "it draws from Python's or NumPy's random numbers, and a replay would repeat one draw for ever"
        lines = code.python_random_at if code else ()
        recorder.graph_breaks.append(
            GraphBreak(f"{cause}. Use torch.rand on the device", str(tracker.python_random_in), lines)
        )
    recorder.graph_breaks += code.unseeded if code else []
    outputs = {key: recorder.view(tensor) for key, tensor in returned.items() if recorder.can_hold([tensor])}
    tape = Tape(
        device=recorder.device,
        operations=_without_unused_allocations(recorder.draws.with_rewinds(), outputs.values()),
        buffer_bytes=recorder.buffer_bytes,
        persistent=recorder.persistent,
        constants=recorder.constants,
        outputs=outputs,
        layers=tracker.layers(),
        generators=tuple(recorder.draws.private),
    )
    graph_breaks = (*recorder.graph_breaks, *recorder.draws.graph_breaks)
    return Recording(tape, tuple(recorder.reads), input_buffers, graph_breaks, recorder.draws.private)


def uncompiled() -> Any:
    """Within it, what the user gave to torch.compile runs as plain PyTorch, whose operators can be recorded."""
    return torch.compiler.set_stance("force_eager")


def run_extern_kernel(routine: ExternKernel, args: tuple[Any, ...]) -> Any:
    """Run something that the dispatcher does not see, and put it on the tape that is being recorded."""
    recorder = _recording.get()
    return (
        routine(*args)
        if recorder is None or recorder.paused or recorder.busy
        else recorder.run_extern_kernel(routine, args)
    )


def set_paused(paused: bool) -> None:
    """While it is paused, the tape that is being recorded takes no notice of what runs."""
    if recorder := _recording.get():
        recorder.set_paused(paused)


class _Recorder(TorchDispatchMode):
    def __init__(
        self,
        device: torch.device,
        tracker: OriginTracker,
        generators: Iterable[torch.Generator],
        watchers: Sequence[Watcher],
        code: CodeTracer | None,
    ) -> None:
        super().__init__()
        self.device, self.tracker, self._watchers, self._code = device, tracker, watchers, code
        self.paused = self.busy = self.per_sample = False
        self.operations: list[Operation] = []
        self.reads: list[DataDependentRead] = []
        self.graph_breaks: list[GraphBreak] = []
        self.draws = RandomDraws(device, generators, self.operations)
        self.buffer_bytes: dict[int, int] = {}
        self.persistent: dict[int, torch.UntypedStorage] = {}
        self.constants: dict[int, Tensor] = {}
        # Weak keys let activations die on time, yet stop a new storage from taking an old one's identity.
        # Holding the tensors would also make autograd copy each gradient that it could have kept.
        self._buffers: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused or self.busy:
            return func(*args, **(kwargs or {}))
        if func.namespace.startswith(("c10d", "_c10d")):
            if func.namespace == "c10d" and (routine := collective_kernel(func, args, kwargs or {})):
                return self.run_extern_kernel(routine, args[:1], Origin(ALL_REDUCE, "merge"))
            advice = "Only all_reduce and broadcast can be recorded, and on a GPU only over NCCL"
            self._block(f"it calls torch.distributed's {operator_name(func)}. {advice}")
        with self._working():
            return self._run_operator(func, args, kwargs or {})

    def run_extern_kernel(self, routine: ExternKernel, args: tuple[Any, ...], origin: Origin | None = None) -> Any:
        with self._working(), disable_dispatch_modes():
            if any(isinstance(getattr(argument, "base", None), Tensor) for argument in args):
                self._block(f"it gives {routine.name} a tensor inside a descriptor. Pass the tensor itself")
            described = map_leaves(args, Tensor, self.view) if self.can_hold(list(leaves(args, Tensor))) else ()
            operation = Operation(
                routine, described, {}, (), (), origin or self.tracker.current(fused=True), lines=current_source_lines()
            )
            written = self._tell_before(operation, args, {})
            result = routine(*args)
            self.operations.append(operation)
            for watcher in self._watchers:
                watcher.after(operation, (), written)
            return result

    def set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            with self._working(), disable_dispatch_modes():
                followers: list[RandomDraws | Watcher] = [self.draws, *self._watchers]
                for follower in followers:
                    follower.end_segment() if paused else follower.begin_segment()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """What an operator does inside, as a custom one may, is no further operation."""
        self.busy = True
        if self._code:
            self._code.ignore(True)
        try:
            yield
        finally:
            self.busy = False
            if self._code:
                self._code.ignore(False)

    def _run_operator(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        name, origin = operator_name(func), self.tracker.current()
        tensors = list(leaves((args, tuple(kwargs.values())), Tensor))
        if not self.can_hold(tensors):
            return func(*args, **kwargs)
        if name == "lift_fresh":
            return self._record_literal(func(*args, **kwargs), origin)
        if not self._on_device(tensors, (args, tuple(kwargs.values()))):
            return self._run_on_host(func, args, kwargs)

        def describe(tensor: Tensor) -> View:
            if tensor.device == self.device or self._knows(tensor):
                return self.view(tensor)
            # A graph cannot copy from the host, but it can take a host scalar as a kernel argument.
            moved = tensor.dim() > 0 or name in _TRANSFERS
            return self._constant(tensor.to(self.device) if moved else tensor)

        described = map_leaves((tuple(args), tuple(kwargs.values())), Tensor, describe)
        positional, named = map_leaves(described, torch.Generator, self.draws.known_as)
        operation = Operation(func, positional, dict(zip(kwargs, named, strict=True)), (), (), origin)
        if not func.is_view:
            operation = replace(operation, lines=current_source_lines(), per_sample=self.per_sample)
        with self.draws.drawing(operation) if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
            written = [] if func.is_view else self._tell_before(operation, args, kwargs)
            result = func(*args, **kwargs)
            self._add_operation(operation, result, written, tensors)
        return result

    def _tell_before(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Gives the tensors that it will write."""
        if not self._watchers:
            return []
        given = replace(operation, args=args, kwargs=kwargs).named_arguments()
        written = list(leaves([given.get(name) for name in written_parameters(operation)], Tensor))
        for watcher in self._watchers:
            watcher.before(operation, list(leaves(list(given.values()), Tensor)), written)
        return written

    def _add_operation(self, operation: Operation, result: Any, written: list[Tensor], given: list[Tensor]) -> None:
        returned = flatten_results(result)
        produced = [tensor for tensor in returned if tensor is not None]
        if not self.can_hold(produced):
            return
        if how := self._how_it_peeks(operation, produced):
            peek = DataDependentRead(self._peeked_buffers(operation), operation.origin, how, operation.lines)
            if operation.kind in _TRANSFERS:
                self._add_peek(peek, reading(self.view(given[-1]), operation.origin), given[-1])
            else:
                self._add_peek(peek, None if produced else operation, result)
            if any(tensor.device != self.device for tensor in produced):
                return
        made = [tensor for tensor in produced if not self._knows(tensor)]
        allocates = tuple(self._add_buffer(tensor) for tensor in made if not self._knows(tensor))
        only_a_view = torch.Tag.inplace_view in operation.tags and not operation.kind.startswith("resize")
        if allocates or (written_parameters(operation) and not only_a_view):
            results = tuple(None if tensor is None else self.view(tensor) for tensor in returned)
            self.operations.append(replace(operation, results=results, allocates=allocates))
            for watcher in self._watchers:
                watcher.after(operation, made, written)

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(StorageWeakRef(storage))
        if buffer is None:
            buffer = self._add_buffer(tensor)
            self.persistent[buffer] = storage
        self.buffer_bytes[buffer] = max(self.buffer_bytes[buffer], storage.nbytes())
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return View(buffer, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def peek(self, tensor: Tensor, how: str) -> None:
        if tensor.device == self.device and not (self.paused or self.busy) and self.can_hold([tensor]):
            view, origin = self.view(tensor), self.tracker.current()
            peek = DataDependentRead((view.buffer,), origin, how, current_source_lines())
            with self._working():
                self._add_peek(peek, reading(view, origin), tensor)

    def _add_peek(self, peek: DataDependentRead, read: Operation | None, value: Any) -> None:
        if read:
            with disable_dispatch_modes():
                peek = replace(peek, read=read, answer=answer_from(value), earlier=tuple(self.operations))
        self.reads.append(peek)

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
        self.operations.append(
            Operation(clone, (source,), {}, (self.view(fresh),), allocates, origin, lines=current_source_lines())
        )
        for watcher in self._watchers:
            watcher.after(self.operations[-1], [fresh], ())
        return fresh

    def _on_device(self, tensors: list[Tensor], arguments: tuple[Any, ...]) -> bool:
        """A custom operator may take its device by position, and no tensor at all."""
        target = next(leaves(arguments, torch.device), torch.device("cpu"))
        return target.type == self.device.type or any(tensor.device == self.device for tensor in tensors)

    def _run_on_host(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Host work in a GPU step is not replayed: whatever reaches the GPU counts as a constant."""
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._block(
                "it draws random numbers on the CPU, and a replay would repeat the same ones. "
                "Draw them on the GPU, with device=x.device"
            )
            try:
                return func(*args, **kwargs)
            finally:
                self.draws.begin_segment()  # It did not seed anything.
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

    def can_hold(self, tensors: list[Tensor]) -> bool:
        """A tape knows plain, dense memory only."""
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_nested:
                self._block("it uses a sparse or nested tensor. Use a dense one")
            elif has_own_dispatch(tensor):
                self._block(
                    f"it uses a {type(tensor).__name__}, whose operators cannot be recorded. Use a plain tensor"
                )
            else:
                continue
            return False
        return True

    def _block(self, cause: str) -> None:
        self.graph_breaks.append(GraphBreak(cause, str(self.tracker.current()), current_source_lines()))


class _PeekWatcher(TorchFunctionMode):
    """Sees what the dispatcher does not: that `.tolist()` reads memory, and that a BatchNorm is an InstanceNorm."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_OUTSIDE_DISPATCH:
            self._recorder.peek(args[0], "reads a tensor's values in Python (.tolist() or .numpy())")
        self._recorder.per_sample = name == "instance_norm"
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._recorder.per_sample = False


def _without_unused_allocations(operations: list[Operation], outputs: Iterable[View]) -> tuple[Operation, ...]:
    used = {view.buffer for operation in operations for view in operation.views()}
    used.update(view.buffer for view in outputs)
    return tuple(op for op in operations if op.kind != "empty" or used.intersection(op.allocates))
