"""Records the operators that a real step dispatches into a Tape. The step runs normally, on its real tensors.

The recorder is a TorchDispatchMode. That sits below autograd and autocast, so it sees the ATen operators of the forward
pass, the backward pass and the optimizer alike. For each one it:

1. Describes every tensor argument as a View of a numbered buffer (`buffer_table.py`).
2. Runs the operator.
3. Notes a data-dependent read if Python can see values through the result, as with `.item()` (`operator_reads.py`).
4. Appends an Operation if the operator allocated or wrote memory. View operators do neither and are left out, since
   the Views of later arguments already hold their effect. `error_checks.py` deals with the others that do neither.

Some things bypass the dispatcher, and are caught elsewhere: `.tolist()` by `FunctionWatcher`, Triton launches by
`intercepting_triton`, changes to a generator's state by `RandomDraws`, and Python's random numbers by `PythonDraws`.
Draws on the host are recorded like all else, and `draws/hoisting.py` takes them off the tape at the end.

What cannot be recorded raises no error, and nor does a failure of the recorder's own. The step runs to its end, and the
Recording lists the graph breaks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..device.patches import SharedContext
from ..device.torch_private import (
    EagerDispatchMode,
    Operator,
    disable_dispatch_modes,
    disable_function_modes,
    has_own_dispatch,
    operator_name,
    parameter_names,
    storage_identity,
)
from ..errors import GraphBreak, type_and_message
from ..runs.run import ALL_REDUCE
from ..runtime.generators import GLOBAL_GENERATORS, GlobalGenerator
from ..runtime.snapshot import HOST
from ..tape.effects import ASSERTION, accesses, written_parameters
from ..tape.passes import boundary
from ..tape.tape import (
    ExternKernel,
    Operation,
    Origin,
    Tape,
    Tensors,
    View,
    bytes_over,
    flatten_results,
    leaves,
    map_leaves,
)
from ..tape.triton_launches import intercepting_triton
from .buffer_table import BufferTable
from .collectives import collective_kernel
from .data_dependent_reads import CHECKS_FOR_ERRORS, DataDependentRead, exact_value, whole_tensor_read
from .draws.hoisting import RecordedDraws, hoist_draws
from .draws.host_draws import DrawnBuffers, HostDraws
from .draws.host_tensors import CHANGES_HOST_STATE, HostTensors
from .draws.python_draws import PYTHON_DRAW, UNRECORDED_DRAW, PythonDraws
from .error_checks import CONDITIONS, can_stay_on_tape, is_known_to_be_pure, may_raise_into_handler
from .function_watcher import FunctionWatcher
from .guards.code_tracer import CodeTracer
from .operator_call import OperatorCall
from .operator_reads import COPY_OPERATORS, buffers_read_by_python, describe_read
from .origins import OriginTracker
from .random_draws import RandomDraws
from .segments import HOST_CALL
from .source_lines import call_step, current_source_lines
from .watchers import Watcher

_CAUGHT_ERROR = "it catches the error that {} raises for some values, and a replay would not. Test them with an if"
_SPARSE_TENSOR = "it uses a sparse or nested tensor. Use a dense one"
_SPARSE_GRADIENT = "it computes a sparse gradient. Make the embedding with sparse=False, and use a dense optimizer"
_READ_SCALAR = torch.ops.aten._local_scalar_dense.default

_active_recorder: ContextVar["Recorder | None"] = ContextVar("active_recorder", default=None)
_force_eager = SharedContext(lambda: torch.compiler.set_stance("force_eager"))  # The stance is process-wide.


@dataclass(frozen=True)
class Recording:
    """One recorded run of a step."""

    tape: Tape
    reads: tuple[DataDependentRead, ...]
    input_buffers: frozenset[int]  # The buffers that hold the batch.
    graph_breaks: tuple[GraphBreak, ...]  # Those that showed while the step ran. `replayable.py` finds the rest.
    omissions: tuple[GraphBreak, ...] = ()  # Those of the graph breaks that left some of the step's work off the tape.
    draws: HostDraws | None = None  # What must be drawn on the host before the tape runs.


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
    """Run and record `step`, which reads its batch from `inputs`. The tensors it returns become the tape's outputs.

    `model` names the layers. `generators` are the non-default ones that an earlier recording found. `watchers` are
    called around each operation. With `code`, the step's Python is traced too, and graph breaks get more exact lines.
    """
    with recording(model, inputs, device, generators=generators, watchers=watchers, code=code) as finish:
        outputs = call_step(step)
    return finish(outputs)


@contextmanager
def recording(
    model: nn.Module,
    inputs: Sequence[Tensor],
    device: torch.device | None = None,
    *,
    generators: Iterable[torch.Generator] = (),
    watchers: Sequence[Watcher] = (),
    code: CodeTracer | None = None,
    drawn_buffers: DrawnBuffers | None = None,
    locate_python_random: bool = True,
) -> Iterator[Callable[[Tensors], Recording]]:
    """Record the block, as `record_once` records a function.

    Yields a function to call after the block, which takes the tape's outputs and returns the Recording. A draw from
    Python or NumPy that cannot be recorded is always found, but its line only with the slow `locate_python_random`.
    """
    recorder = Recorder(
        model, inputs, device, generators=generators, watchers=watchers, code=code, drawn_buffers=drawn_buffers
    )
    with recorder.active(locate_python_random=locate_python_random):
        yield recorder.finish


def uncompiled() -> AbstractContextManager[None]:
    """Return a context in which code under torch.compile runs eagerly, so that its operators can be recorded."""
    return _force_eager if "torch._dynamo" in sys.modules else nullcontext()  # Importing that takes seconds.


def run_extern_kernel(kernel: ExternKernel, args: tuple[Any, ...]) -> Any:
    """Run a kernel that the dispatcher does not see, and add it to the tape if one is being recorded."""
    recorder = _active_recorder.get()
    if recorder is None or not recorder.is_recording:
        return kernel(*args)
    return recorder.run_extern_kernel(kernel, args)


def mark_host_call(names: list[str], tensors: list[Tensor | None], setup: object) -> None:
    """Add a host call's marker to the tape, if one is being recorded."""
    recorder = _active_recorder.get()
    if recorder and recorder.is_recording:
        recorder.run_extern_kernel(HOST_CALL, (names, tensors), notes={"setup": setup})


def is_state(tensor: Tensor) -> bool:
    """Return whether the tensor's memory existed before the step that is being recorded, and is not the batch's."""
    recorder = _active_recorder.get()
    return bool(recorder and recorder.is_state(tensor))


def has_begun_backward() -> bool:
    """Return whether the step that is being recorded has begun a backward pass or an update."""
    recorder = _active_recorder.get()
    return recorder is None or recorder.has_begun_backward()


def own_failure(error: Exception) -> GraphBreak:
    """Return the graph break for an error in Lanework's own code, such as running out of memory for a copy."""
    return GraphBreak(f"recording it failed with {type_and_message(error)}")


def set_paused(paused: bool) -> None:
    """Pause or resume the active recording, if there is one. What runs during a pause is left off the tape."""
    if recorder := _active_recorder.get():
        recorder.set_paused(paused)


class Recorder(EagerDispatchMode):
    """The dispatch mode that builds a tape. The numbers in its comments are the steps in the module's docstring."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Tensor],
        device: torch.device | None = None,
        *,
        generators: Iterable[torch.Generator] = (),
        watchers: Sequence[Watcher] = (),
        code: CodeTracer | None = None,
        drawn_buffers: DrawnBuffers | None = None,
    ) -> None:
        """The arguments are those of `record_once`. `drawn_buffers` are shared with the step's other recordings."""
        super().__init__()
        device = device or inputs[0].device
        self.in_instance_norm = False  # Set by `FunctionWatcher`.
        self.operators_seen = 0
        self._device = device
        self._tracker = OriginTracker(model)
        self._watchers = watchers
        self._code = code
        self._drawn_buffers = drawn_buffers or DrawnBuffers()
        self._paused = False
        self._failed = False
        self._inside_operation = False
        self._python_draws = PythonDraws(self)
        self._global_states = {generator: generator.get_state() for generator in GLOBAL_GENERATORS}
        self._operations: list[Operation] = []
        self._reads: list[DataDependentRead] = []
        self._graph_breaks: list[GraphBreak] = []
        self._omissions: list[GraphBreak] = []
        self._draws = RandomDraws(device, generators, self._operations)
        self._buffers = BufferTable()
        self._host_tensors = HostTensors(self._buffers)
        self._numpy_buffers: set[int] = set()  # Those that share their memory with an array.
        self.input_buffers = frozenset(self.view(tensor).buffer for tensor in inputs)

    @contextmanager
    def active(self, *, locate_python_random: bool = False, calls_layers: bool = True) -> Iterator[None]:
        """Record the block. One that only runs the backward pass of an earlier block needs no `calls_layers`."""
        token = _active_recorder.set(self)
        has_drawn = self._python_draws.has_missed_draw if locate_python_random else None
        try:
            with (
                self._tracker.following(has_drawn) if calls_layers else nullcontext(),
                intercepting_triton(run_extern_kernel),
                self._python_draws.intercepting(find_imported_names=locate_python_random),
                uncompiled(),
                FunctionWatcher(self).watching(),
                self,
                self._code.watching(has_drawn) if self._code else nullcontext(),
            ):
                yield
        finally:
            _active_recorder.reset(token)

    def start_backward(self, results: list[View], gradients: Sequence[Tensor]) -> None:
        """Resume after `finish`, with the boundary that reads a forward pass's results and makes their gradients."""
        self._paused = False
        self._python_draws.resume()
        self._draws.resume()
        for watcher in self._watchers:
            watcher.begin_segment()
        allocates = tuple(map(self._buffers.add, gradients))
        operation = boundary(results, list(map(self.view, gradients)), allocates)
        self._operations.append(operation)
        self._notify_after(operation, gradients, ())

    @property
    def is_recording(self) -> bool:
        return not (self._paused or self._inside_operation or self._failed)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operators_seen += 1
        if not self.is_recording:
            return func(*args, **kwargs)
        if func.namespace.startswith(("c10d", "_c10d")):
            if func.namespace == "c10d" and (kernel := collective_kernel(func, args, kwargs)):
                return self.run_extern_kernel(kernel, args[:1], Origin(ALL_REDUCE, "merge"))
            self._add_graph_break(
                f"it calls torch.distributed's {operator_name(func)}. "
                "Only all_reduce and broadcast can be recorded, and on a GPU only over NCCL"
            )
        call = OperatorCall(func, args, kwargs)
        self._set_hidden(True)  # As `_hidden_from_recording` does, but before the tracer sees any further call.
        try:
            with disable_function_modes():  # In a backward pass they are still on, and would see the recorder's calls.
                self._run_operator(call)
        except Exception as error:  # noqa: BLE001 - it is raised again, or becomes a graph break.
            self._on_error(error, call)
        finally:
            self._set_hidden(False)
        return call.outcome()

    def run_extern_kernel(
        self,
        kernel: ExternKernel,
        args: tuple[Any, ...],
        origin: Origin | None = None,
        notes: dict[str, Any] | None = None,
    ) -> Any:
        """Run and record a kernel that works in place on its arguments. The operation keeps `notes` as keywords."""
        call = OperatorCall(kernel, args, {})
        with self._hidden_from_recording(call), disable_dispatch_modes():
            if kernel is HOST_CALL:
                self._draws.end_segment()
            if any(isinstance(getattr(argument, "base", None), Tensor) for argument in args):
                self._add_graph_break(f"it gives {kernel.name} a tensor inside a descriptor. Pass the tensor itself")
            if not self._check_recordable(leaves(args, Tensor)):
                self._failed = True  # A host call's marker would be missing, so the rest cannot be followed.
                return call.outcome()
            operation = Operation(
                kernel,
                args=map_leaves(args, Tensor, self.view),
                kwargs=notes or {},
                results=(),
                allocates=(),
                origin=origin or self._tracker.current(fused=True),
                lines=current_source_lines(),
            )
            written = self._notify_before(operation, args, {})
            call.outcome()
            self._operations.append(operation)
            self._notify_after(operation, (), written)
        return call.outcome()

    def record_python_draw(
        self, arguments: tuple[GlobalGenerator, object], draw: Callable[[], Tensor | None]
    ) -> Tensor | None:
        """Call `draw`. If it returns a tensor, record that as the result of PYTHON_DRAW, and return it."""
        call = OperatorCall(draw, (), {})
        with self._hidden_from_recording(call), disable_dispatch_modes(), disable_function_modes():
            origin = self._tracker.current()
            operation = Operation(PYTHON_DRAW, arguments, {}, (), (), origin, lines=current_source_lines())
            self._notify_before(operation, (), {})
            if (tensor := call.outcome()) is not None:
                self._record_result(operation, tensor, [], [], on_host=self._device != HOST)
        return call.outcome()

    def set_paused(self, paused: bool) -> None:
        """Pausing ends a segment of the tape, and resuming begins the next."""
        if paused == self._paused or self._failed:
            return
        self._paused = paused
        listeners: list[RandomDraws | Watcher] = [self._draws, *self._watchers]
        with self._hidden_from_recording(), disable_dispatch_modes():
            for listener in listeners:
                if paused:
                    listener.end_segment()
                else:
                    listener.begin_segment()

    def note_python_read(self, tensor: Tensor, how: str) -> None:
        """Note that Python reads all of a tensor's values without calling an operator."""
        if not self.is_recording:
            return
        with self._hidden_from_recording(), disable_dispatch_modes():
            if not self._is_followed(tensor) or not self._check_recordable([tensor]):
                return
            view = self.view(tensor)
            origin = self._tracker.current()
            read = DataDependentRead((view.buffer,), origin, how, current_source_lines(), self._last_operation())
            if view.count == 1:  # As a scalar, a yes or no can be speculated on.
                self._add_read(read, Operation(_READ_SCALAR, (view,), {}, (), (), origin), tensor.item())
            else:
                self._add_read(read, whole_tensor_read(view, origin), tensor)

    def has_begun_backward(self) -> bool:
        return any(op.operator is HOST_CALL or op.origin.phase in ("backward", "update") for op in self._operations)

    def is_state(self, tensor: Tensor) -> bool:
        buffer = self._buffers.number_of(tensor)
        return buffer is None or (buffer in self._buffers.persistent and buffer not in self.input_buffers)

    def view(self, tensor: Tensor) -> View:
        return self._buffers.view(tensor)

    def finish(self, outputs: Tensors) -> Recording:
        """End the last segment, and return all that was recorded."""
        self.set_paused(True)
        self._graph_breaks += self._python_random_breaks()
        views = {key: self.view(tensor) for key, tensor in outputs.items() if self._check_recordable([tensor])}
        tape = Tape(
            device=self._device,
            operations=_without_unused_allocations(self._draws.with_rewinds(), views.values()),
            buffer_bytes=self._buffers.sizes_bytes,
            persistent=self._buffers.persistent,
            constants=self._buffers.constants,
            outputs=views,
            layers=self._tracker.layers(),
            generators=tuple(self._draws.other_generators),
        )
        start_states = self._draws.first_states | self._global_states
        recorded = RecordedDraws(
            self._host_tensors.buffers,
            start_states,
            self._draws.used_by_host_calls,
            self._draws.idle_draws,
            self._drawn_buffers,
        )
        rest = hoist_draws(tape, self._reads, self.input_buffers, recorded)
        graph_breaks = (*self._graph_breaks, *self._draws.graph_breaks, *self._numpy_writes(tape), *rest.graph_breaks)
        omissions = tuple(self._omissions)
        return Recording(rest.tape, tuple(rest.reads), self.input_buffers, graph_breaks, omissions, rest.draws)

    @contextmanager
    def _hidden_from_recording(self, call: OperatorCall | None = None) -> Iterator[None]:
        self._set_hidden(True)
        try:
            yield
        except Exception as error:  # noqa: BLE001 - it is raised again, or becomes a graph break.
            self._on_error(error, call)
        finally:
            self._set_hidden(False)

    def _set_hidden(self, hidden: bool) -> None:
        """Keep what runs off the tape and out of the trace: a custom operator may call others, and so do watchers."""
        self._inside_operation = hidden
        if self._code:
            self._code.ignore(hidden)

    def _on_error(self, error: Exception, call: OperatorCall | None) -> None:
        """Raise the operator's own error. Any other ends the recording with a graph break, and the step goes on."""
        if call and call.has_raised:
            if isinstance(error, IndexError) and not getattr(call.operator, "is_view", False):
                self._add_graph_break(_CAUGHT_ERROR.format("an index"))  # It counts only if the step goes on.
            raise error
        self._failed = True
        self._graph_breaks.append(replace(own_failure(error), lines=current_source_lines()))

    def _run_operator(self, call: OperatorCall) -> None:
        """Run and record one operator."""
        func, args, kwargs = call.operator, call.args, call.kwargs
        assert isinstance(func, Operator)
        arguments = (tuple(args), tuple(kwargs.values()))
        tensors = list(leaves(arguments, Tensor))
        name = operator_name(func)
        if not self._check_recordable(tensors):
            call.outcome()
        elif name == "lift_fresh":
            call.result = self._record_literal(call.outcome())
        elif func.is_view and self._are_views_of(call.outcome(), tensors):
            pass  # This is half of all calls. In inference mode, `reshape` and `to` arrive here too, and may copy.
        elif not self._runs_on_device(tensors, arguments):
            self._run_on_host(call, func, tensors)
        elif name in CONDITIONS:
            self._run_check(call, self._describe_call(func, args, kwargs), tensors[0])
        else:
            # `set_` makes a view of existing memory, as cuDNN's RNNs do of their weights. It must not look allocated.
            for storage in leaves(arguments, torch.UntypedStorage) if name == "set_" else ():
                with disable_dispatch_modes():
                    self.view(bytes_over(storage))
            if self._device.type == "cpu" and may_raise_into_handler(name):
                self._add_graph_break(_CAUGHT_ERROR.format(name))
            self._run_and_record(call, self._describe_call(func, args, kwargs), tensors)  # Step 1.

    def _run_and_record(
        self, call: OperatorCall, operation: Operation, inputs: list[Tensor], *, on_host: bool = False
    ) -> None:
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        with self._draws.drawing(operation, on_host=on_host) if is_random else nullcontext():
            written = self._notify_before(operation, call.args, call.kwargs)
            result = call.outcome()  # Step 2.
            self._record_result(operation, result, inputs, written, on_host=on_host)  # Steps 3 and 4.

    def _are_views_of(self, result: Any, inputs: list[Tensor]) -> bool:
        outputs = list(leaves(result, Tensor))
        if not (inputs and self._check_recordable(outputs)):
            return bool(inputs)
        base = storage_identity(inputs[0])
        return all(storage_identity(tensor) == base for tensor in outputs)

    def _run_check(self, call: OperatorCall, check: Operation, tensor: Tensor) -> None:
        """Record an error check, and a read of whether it passes. A GPU's own assert needs none, and must not wait."""
        needs_read = not (check.kind == ASSERTION and tensor.is_cuda)
        if needs_read:
            condition = OperatorCall(CONDITIONS[check.kind], (tensor,), {})
            self._run_operator(condition)
            self._run_operator(OperatorCall(_READ_SCALAR, (condition.outcome(),), {}))
            self._reads[-1] = replace(self._reads[-1], how=CHECKS_FOR_ERRORS)
        call.outcome()
        if tensor not in self._host_tensors and can_stay_on_tape(check, self._device):
            self._operations.append(check)
            if needs_read:
                self._reads[-1] = replace(self._reads[-1], check=check)

    def _describe_call(self, func: Operator, args: Any, kwargs: dict[str, Any], *, on_host: bool = False) -> Operation:
        """Return the call as an Operation that has no results yet."""

        def describe_tensor(tensor: Tensor) -> View:
            if on_host:
                return self._host_tensors.view(tensor)
            if tensor.device == self._device or tensor in self._buffers:
                return self.view(tensor)
            # A CUDA graph cannot copy from the host, but it can take a host scalar as a kernel argument.
            needs_moving = tensor.dim() > 0 or operator_name(func) in COPY_OPERATORS
            return self._buffers.add_constant(tensor.to(self._device) if needs_moving else tensor)

        described = map_leaves((tuple(args), tuple(kwargs.values())), Tensor, describe_tensor)
        if "generator" in parameter_names(func) or func.namespace != "aten":
            described = map_leaves(described, torch.Generator, self._draws.canonical)
        positional, keyword_values = described
        return Operation(
            func,
            positional,
            dict(zip(kwargs, keyword_values, strict=True)),
            results=(),
            allocates=(),
            origin=self._tracker.current(),
            per_sample=self.in_instance_norm,
            lines=current_source_lines(),
        )

    def _record_result(
        self, operation: Operation, result: Any, inputs: list[Tensor], written: list[Tensor], *, on_host: bool
    ) -> None:
        """Note what the operation showed to Python, and add it to the tape if it allocated or wrote memory."""
        returned = flatten_results(result)
        outputs = [tensor for tensor in returned if tensor is not None]
        if not self._check_recordable(outputs):
            return
        device = HOST if on_host else self._device
        if how := describe_read(operation, result, outputs, device):
            buffers = buffers_read_by_python(operation)
            read = DataDependentRead(buffers, operation.origin, how, operation.lines, self._last_operation())
            if operation.kind in COPY_OPERATORS:
                source = inputs[-1]
                self._add_read(read, whole_tensor_read(self.view(source), operation.origin), source)
            elif outputs:  # The values decided a tensor's shape, so there is no one value to remember.
                self._reads.append(read)
            else:
                self._add_read(read, operation, result)
            if any(tensor.device != device and tensor not in self._host_tensors for tensor in outputs):
                return
        new_tensors = [tensor for tensor in outputs if tensor not in self._buffers]
        # Checked again one by one, because several new tensors may share a storage.
        allocates = tuple(self._buffers.add(tensor) for tensor in new_tensors if tensor not in self._buffers)
        if on_host:
            self._host_tensors.buffers.update(allocates)
        # Operators such as `t_` count as writes, but change only the sizes and strides.
        is_inplace_view = torch.Tag.inplace_view in operation.tags and not operation.kind.startswith("resize")
        writes = bool(written_parameters(operation))
        if allocates or (writes and not is_inplace_view):
            results = tuple(None if tensor is None else self.view(tensor) for tensor in returned)
            self._operations.append(replace(operation, results=results, allocates=allocates))
            self._notify_after(operation, new_tensors, written)
        elif not (writes or how or is_known_to_be_pure(operation, returns_tensors=bool(outputs))):
            self._add_graph_break(
                f"it calls {operation.kind}, which neither returns a new tensor nor changes one, and so "
                "cannot be recorded. Name what it changes in mutates_args, or check values with torch._assert_async"
            )

    def _record_literal(self, tensor: Tensor) -> Tensor:
        """Record `torch.tensor(...)` as a clone of a constant, because the step may go on to change it in place."""
        if tensor.device != self._device:
            self._host_tensors.note_made([tensor])
            return tensor
        constant = self._buffers.add_constant(tensor)
        is_new = tensor not in self._buffers and tensor.storage_offset() == 0
        clone = tensor if is_new and tensor.stride() == constant.strides else tensor.clone()
        buffer = self._buffers.add(clone)
        if not tensor.untyped_storage().resizable():
            self._numpy_buffers.add(buffer)
        operation = Operation(
            torch.ops.aten.clone.default,
            args=(constant,),
            kwargs={},
            results=(self.view(clone),),
            allocates=(buffer,),
            origin=self._tracker.current(),
            lines=current_source_lines(),
        )
        self._operations.append(operation)
        self._notify_after(operation, [clone], ())
        return clone

    def _runs_on_device(self, tensors: list[Tensor], arguments: tuple[Any, ...]) -> bool:
        if any(tensor.device == self._device for tensor in tensors):
            return True
        # All arguments are searched, since a custom operator may take its device by position, and no tensor at all.
        return next(leaves(arguments, torch.device), torch.device("cpu")).type == self._device.type

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor.device == self._device or tensor in self._host_tensors

    def _run_on_host(self, call: OperatorCall, func: Operator, tensors: list[Tensor]) -> None:
        """Run a CPU operator of a GPU step. It is recorded only if its result depends on random numbers."""
        if torch.Tag.nondeterministic_seeded not in func.tags and not any(map(self._is_followed, tensors)):
            self._host_tensors.note_made(leaves(call.outcome(), Tensor), tensors)  # On the GPU they become constants.
            return
        with_tensors = Operation(func, call.args, call.kwargs, (), (), self._tracker.current())
        written = _written_by(with_tensors)
        if any(map(self._host_tensors.is_state, written)):
            self._add_graph_break(CHANGES_HOST_STATE)
        self._operations += self._host_tensors.adopt(with_tensors.kind, written, with_tensors.origin)
        operation = self._describe_call(func, call.args, call.kwargs, on_host=True)
        if operation.kind in CONDITIONS:
            self._run_check(call, operation, tensors[0])
        else:
            self._run_and_record(call, operation, tensors, on_host=True)

    def _notify_before(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Tell the watchers that the operation is about to run, and return the tensors that it will write."""
        if not self._watchers:
            return []
        written = _written_by(replace(operation, args=args, kwargs=kwargs)) if written_parameters(operation) else []
        touched = list(leaves((args, tuple(kwargs.values())), Tensor))
        for watcher in self._watchers:
            watcher.before(operation, touched, written)
        return written

    def _notify_after(self, operation: Operation, new_tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for watcher in self._watchers:
            watcher.after(operation, new_tensors, written)

    def _add_read(self, read: DataDependentRead, operation: Operation, value: Any) -> None:
        """Add a read, with the value that Python saw and the operation that gives it, for a value guard to repeat."""
        with disable_dispatch_modes():
            self._reads.append(replace(read, operation=operation, value=exact_value(value)))

    def _last_operation(self) -> Operation | None:
        """Return the latest operation that is sure to stay on the tape. An unused `empty` is dropped at the end."""
        return next((operation for operation in reversed(self._operations) if operation.kind != "empty"), None)

    def _check_recordable(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether Views can describe all these tensors. If not, add a graph break."""
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_nested:
                self._add_omission(_SPARSE_GRADIENT if self._is_sparse_gradient(tensor) else _SPARSE_TENSOR)
                return False
            if has_own_dispatch(tensor):
                subclass = type(tensor).__name__
                self._add_omission(f"it uses a {subclass}, whose operators cannot be recorded. Use a plain tensor")
                return False
        return True

    def _is_sparse_gradient(self, tensor: Tensor) -> bool:
        return tensor.is_sparse and self._tracker.current().phase in ("backward", "update")

    def _numpy_writes(self, tape: Tape) -> Iterator[GraphBreak]:
        for operation in tape.operations if self._numpy_buffers else ():
            written = {access.buffer for access in accesses(operation, tape) if access.writes}
            if self._numpy_buffers & written.difference(operation.allocates):
                cause = "it changes a NumPy array through a tensor that it makes. Call torch.from_numpy before the step"
                yield GraphBreak(cause, str(operation.origin), operation.lines)

    def _add_omission(self, cause: str) -> None:
        self._add_graph_break(cause)
        self._omissions.append(self._graph_breaks[-1])

    def _add_graph_break(self, cause: str) -> None:
        self._graph_breaks.append(GraphBreak(cause, str(self._tracker.current()), current_source_lines()))

    def _python_random_breaks(self) -> list[GraphBreak]:
        """Return the graph breaks for random numbers that did not come from PyTorch."""
        graph_breaks = []
        origin = self._tracker.python_random_in
        if self._python_draws.has_missed_draw():
            lines = self._python_draws.missed_at or (self._code.python_random_at if self._code else ())
            graph_breaks.append(GraphBreak(UNRECORDED_DRAW, str(origin or "the step"), lines))
        if self._code:
            graph_breaks += self._code.unseeded
        return graph_breaks


def _written_by(call: Operation) -> list[Tensor]:
    """Return the tensors that a call changes. Its arguments are real tensors, and not Views."""
    arguments = call.named_arguments()
    return list(leaves([arguments.get(name) for name in written_parameters(call)], Tensor))


def _without_unused_allocations(operations: list[Operation], outputs: Iterable[View]) -> tuple[Operation, ...]:
    """Drop each `empty` whose tensor is neither used nor returned."""
    used = {view.buffer for operation in operations for view in operation.views()}
    used.update(view.buffer for view in outputs)
    return tuple(
        operation for operation in operations if operation.kind != "empty" or used.intersection(operation.allocates)
    )
