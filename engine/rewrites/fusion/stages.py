"""Compiles a tape's stages, and runs them in turn. A part that Inductor fails on runs as it was recorded."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from ...capture.origins import attributed_by
from ...capture.recorder import run_extern_kernel
from ...device.hardware import is_device_failure
from ...device.torch_private import with_lazy_bits
from ...errors import UnavailableError
from ...tape.tape import ExternKernel, Operation, Tape, Tensors, View, flatten_results, map_leaves, tensor_over
from .division import Stage, allocated_views, divide_into_stages, views_in
from .opaque_ops import make_opaque
from .stand_ins import fill_with_placeholder_values, is_compiled_as_opaque
from .views import derive_view

_MAX_FAILING_OPERATIONS = 8  # A stage that fails and has no more than this is not halved again.
_MAX_HALVINGS = 16  # For a whole tape, since each costs a compilation.
_INDEX_DTYPES = (torch.int32, torch.int64)

# By buffer: first the tensors that operations allocated in it, and then the views taken of those.
_LiveTensors = dict[int, dict[View, Tensor]]


@dataclass(frozen=True)
class CompiledStage:
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    traced_inputs: Sequence[Tensor]  # What the stage read while it was traced, in the order that `run` takes.


_StageCompiler = Callable[[Callable[[], list[Tensor]]], CompiledStage]


@dataclass(frozen=True)
class _StageCall:
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    inputs: list[Tensor | View]  # A view stands for a result of an earlier stage.
    outputs: list[View]


class Stages:
    def __init__(self, tape: Tape, *, passes_apart: bool = False) -> None:
        """Raises UnavailableError if no stage is worth compiling."""
        self._tape = tape
        self._allocated = allocated_views(tape)
        views = {*views_in(tape.operations), *tape.outputs.values()}
        self._persistent = {
            view: tensor_over(tape.persistent[view.buffer], view) for view in views if view.buffer in tape.persistent
        }
        self._stages = [
            part
            for stage in divide_into_stages(tape, passes_apart=passes_apart)
            for part in _without_foreign_seeds(stage)
        ]
        if not any(stage.is_compiled for stage in self._stages):
            raise UnavailableError("the step has no forward or backward pass to compile")
        self._compiled: dict[Stage, _StageCall] = {}
        self._running = self._stages[0]
        self._errors: list[Exception] = []
        self.failures: list[tuple[Stage, Exception]] = []  # The parts that stay as recorded, though they were not to.

    def compile(self, compile_stage: _StageCompiler) -> None:
        """Compile each stage from a function that runs it, and returns what later stages need from it.

        A stage that fails is halved, until the part at fault is small. If nothing compiles, the first error is raised.
        """
        index = 0
        while index < len(self._stages):
            stage = self._stages[index]
            try:
                if stage.is_compiled and stage not in self._compiled:
                    self._compile(index, compile_stage)
                index += 1
            except Exception as error:  # noqa: BLE001 - Inductor and Triton fail in many ways.
                self._halve_or_give_up(stage, error)
        if not self._compiled:
            raise self._errors[0]

    def compile_and_run(self, compile_stage: _StageCompiler) -> None:
        """Compile, and take the step once, in which each kernel tunes itself.

        Compiled code may fail only now, as when an operator's result has other strides than its meta function says.
        """
        while True:
            self.compile(compile_stage)
            try:
                self.run()
                return
            except Exception as error:
                if not self._compiled.pop(self._running, None):
                    raise
                self._halve_or_give_up(self._running, error)

    def run(self) -> Tensors:
        """Take the whole step, after `compile`. Return the tape's outputs."""
        live: _LiveTensors = defaultdict(dict)
        for index, stage in enumerate(self._stages):
            self._running = stage
            needed_later = self._needed_after(index)
            if call := self._compiled.get(stage):
                inputs = [live[item.buffer][item] if isinstance(item, View) else item for item in call.inputs]
                for view, tensor in zip(call.outputs, call.run(inputs), strict=True):
                    with _attributed_to(stage.operations[-1]):
                        live[view.buffer][view] = self._with_recorded_layout(tensor, view)
            else:
                self._run_operations(stage.operations, live, kept=needed_later)
            for buffer in live.keys() - needed_later:
                del live[buffer]
        return {key: self._tensor(view, live) for key, view in self._tape.outputs.items()}

    def _halve_or_give_up(self, stage: Stage, error: Exception) -> None:
        if is_device_failure(error):
            raise error
        traceback.clear_frames(error.__traceback__)
        self._errors.append(error)
        if len(stage.operations) > _MAX_FAILING_OPERATIONS and len(self._errors) <= _MAX_HALVINGS:
            parts = [part for half in stage.halves() for part in _without_foreign_seeds(half)]
        else:
            parts = [Stage(stage.operations, is_compiled=False)]
            self.failures.append((stage, error))
        index = self._stages.index(stage)
        self._stages[index : index + 1] = parts

    def _compile(self, index: int, compile_stage: _StageCompiler) -> None:
        stage = self._stages[index]
        allocated_here = dict.fromkeys(buffer for operation in stage.operations for buffer in operation.allocates)
        used = dict.fromkeys(view.buffer for view in views_in(stage.operations) if view.buffer not in allocated_here)
        earlier_results = [view for buffer in used for view in self._allocated.get(buffer, ())]
        placeholders = {view: self._placeholder(view) for view in earlier_results}
        needed_later = self._needed_after(index)
        outputs = [view for buffer in allocated_here if buffer in needed_later for view in self._allocated[buffer]]

        def run_on_placeholders() -> list[Tensor]:
            live: _LiveTensors = defaultdict(dict)
            for view, placeholder in placeholders.items():
                live[view.buffer][view] = placeholder
            self._run_operations(stage.operations, live, kept=needed_later)
            return [live[view.buffer][view] for view in outputs]

        compiled = compile_stage(run_on_placeholders)
        by_address = {placeholder.data_ptr(): view for view, placeholder in placeholders.items() if view.count}
        inputs = [by_address.get(tensor.data_ptr(), tensor) for tensor in compiled.traced_inputs]
        self._compiled[stage] = _StageCall(compiled.run, inputs, outputs)

    def _placeholder(self, view: View) -> Tensor:
        if view.dtype in _INDEX_DTYPES and view.is_dense and view in self._real_indices:
            return self._empty(view).copy_(self._real_indices[view])
        return fill_with_placeholder_values(self._empty(view), view)

    @cached_property
    def _real_indices(self) -> dict[View, Tensor]:
        """Take the recorded step, and return its integer results, on the host.

        Zeros are no permutation, so a stage could compute an index from them that is out of bounds. On a GPU that
        would end the process.
        """
        views = [view for views in self._allocated.values() for view in views if view.dtype in _INDEX_DTYPES]
        live: _LiveTensors = defaultdict(dict)
        self._run_operations(list(self._tape.operations), live, kept={view.buffer for view in views})
        return {view: live[view.buffer][view].cpu() for view in views if view in live[view.buffer]}

    def _needed_after(self, index: int) -> set[int]:
        return self._tape.kept.union(*(stage.buffers for stage in self._stages[index + 1 :]))

    def _run_operations(self, operations: list[Operation], live: _LiveTensors, kept: Collection[int]) -> None:
        last_users = {view.buffer: operation for operation in operations for view in views_in([operation])}
        for operation in operations:
            with _attributed_to(operation):
                self._run_operation(operation, live)
            for view in views_in([operation]):
                if last_users[view.buffer] is operation and view.buffer not in kept:
                    live.pop(view.buffer, None)

    def _run_operation(self, operation: Operation, live: _LiveTensors) -> None:
        if is_compiled_as_opaque(operation):
            name, call = make_opaque(operation, self._tape.device)
            results = call.operator(name, [self._tensor(view, live) for view in call.read])
            live |= {view.buffer: {view: tensor} for view, tensor in zip(call.results, results, strict=True)}
            return
        for view in operation.creates:
            live[view.buffer] = {view: self._empty(view)}
        arguments = operation.args, tuple(operation.kwargs.values())
        args, keyword_values = map_leaves(arguments, View, lambda view: self._tensor(view, live))
        if isinstance(operation.operator, ExternKernel):
            run_extern_kernel(operation.operator, args)
            return
        result = operation.operator(*args, **dict(zip(operation.kwargs, keyword_values, strict=True)))
        for result_view, tensor in zip(operation.results, flatten_results(result), strict=bool(operation.results)):
            if result_view and tensor is not None and result_view.buffer in operation.allocates:
                live[result_view.buffer][result_view] = self._with_recorded_layout(tensor, result_view)

    def _tensor(self, view: View, live: _LiveTensors) -> Tensor:
        if view in self._persistent:
            return self._persistent[view]
        tensors = live[view.buffer]
        if view not in tensors:
            bases = [base for base in self._allocated[view.buffer] if base in tensors]
            candidates = (derive_view(tensors[base], base, view) for base in bases)
            derived = next((tensor for tensor in candidates if tensor is not None), None)
            tensors[view] = _as_strided(view, {base: tensors[base] for base in bases}) if derived is None else derived
        return tensors[view]

    def _with_recorded_layout(self, tensor: Tensor, view: View) -> Tensor:
        """Copy a result whose strides are not the recorded ones. Its views and the updates depend on memory order."""
        if not view.count or view.laid_out_like(replace(view, strides=tensor.stride())):
            return tensor
        return self._empty(view).copy_(tensor)

    def _empty(self, view: View) -> Tensor:
        return torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=self._tape.device)


def _as_strided(view: View, bases: Mapping[View, Tensor]) -> Tensor:
    """Return a view of the buffer that holds `bases`, each in its recorded layout. This is for uncompiled stages."""
    starts = {tensor.data_ptr() - base.offset * base.dtype.itemsize for base, tensor in bases.items()}
    if len(starts) > 1:
        raise UnavailableError("the step reads several results of one operator as one tensor")
    base, tensor = next(iter(bases.items()))
    start_bytes = (int(tensor.storage_offset()) - base.offset) * base.dtype.itemsize + view.offset * view.dtype.itemsize
    memory = with_lazy_bits(tensor, conjugate=base.conjugate, negative=base.negative)  # This clears them.
    if view.dtype != base.dtype:
        stop_bytes = start_bytes + view.byte_range[1] - view.byte_range[0]
        memory = memory.as_strided([math.ceil(stop_bytes / base.dtype.itemsize)], [1], 0)
        memory = memory.view(torch.uint8)[:stop_bytes].view(view.dtype)
    memory = memory.as_strided(view.sizes, view.strides, start_bytes // view.dtype.itemsize)
    return with_lazy_bits(memory, conjugate=view.conjugate, negative=view.negative)


def _attributed_to(operation: Operation) -> AbstractContextManager[None]:
    return attributed_by(lambda fused: operation.origin)


def _without_foreign_seeds(stage: Stage) -> list[Stage]:
    """Split a compiled stage around each attention backward that takes its dropout seed from an earlier stage.

    Outside a CUDA graph, memory-efficient attention keeps that seed on the host, so no placeholder can stand for it.
    """
    allocated_here = {buffer for operation in stage.operations for buffer in operation.allocates}

    def can_compile(operation: Operation) -> bool:
        if operation.kind != "_scaled_dot_product_efficient_attention_backward" or not operation.argument("dropout_p"):
            return True
        return operation.argument("philox_seed").buffer in allocated_here

    if not stage.is_compiled or all(map(can_compile, stage.operations)):
        return [stage]
    parts = [Stage(list(operations), compilable) for compilable, operations in groupby(stage.operations, can_compile)]
    return [piece for part in parts for piece in _without_foreign_seeds(part)]
