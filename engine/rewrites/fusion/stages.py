"""Divides a tape into the stages that Inductor compiles, and those that run as they were recorded.

Inductor must see no update, collective or multi-tensor call. Each operation goes in the earliest stage that it can:

    stage 0, compiled       forward, backward ─┬──────┬──────┐
    stage 1, as recorded                       all-reduce ··· all-reduce, clipping's norms
    stage 2, too small                                       the clipping factor
    stage 3, as recorded                                     scaling, updates

The stages only order the fused recording. What overlaps is planned afterwards, from what operations read and write.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...capture.origins import attributed_by
from ...capture.recorder import run_extern_kernel
from ...errors import UnavailableError
from ...planning.graph import random_order
from ...tape.effects import accesses, is_error_check, operation_graph, written_parameters
from ...tape.tape import ExternKernel, Operation, Tape, Tensors, View, flatten_results, leaves, map_leaves, tensor_over
from .views import can_derive, derive_view

UNCOMPILED_PHASES = ("merge", "update")

# It is given the tensors that earlier stages made, by the addresses of the placeholders that it was traced with.
CompiledStage = Callable[[Mapping[int, Tensor]], Sequence[Tensor]]

_MIN_COMPILED_SHARE = 0.05  # Of the operations that Inductor may see.
_MULTI_TENSOR_PREFIXES = ("_foreach_", "_amp_")

# By buffer: first the tensors that operations allocated in it, and then the views taken of those.
_LiveTensors = dict[int, dict[View, Tensor]]


@dataclass(frozen=True)
class _Stage:
    operations: list[Operation]
    compiled: bool
    inputs: list[View]  # What it needs from earlier stages.
    outputs: list[View]  # What later stages need from it.


class Stages:
    def __init__(self, tape: Tape) -> None:
        """Raises UnavailableError if no stage is worth compiling."""
        self._tape = tape
        self._allocated: dict[int, list[View]] = defaultdict(list)  # By buffer, the results that allocated it.
        for operation in tape.operations:
            for view in filter(None, dict.fromkeys(operation.results)):
                if view.buffer in operation.allocates:
                    self._allocated[view.buffer].append(view)
        views = {*_views_in(tape.operations), *tape.outputs.values()}
        self._persistent = {
            view: tensor_over(tape.persistent[view.buffer], view) for view in views if view.buffer in tape.persistent
        }
        self._stages = self._divide()
        compiled = [stage for stage in self._stages if stage.compiled]
        if not compiled:
            raise UnavailableError("the step has no forward or backward pass to compile")
        self._placeholders = {view: self._empty(view).zero_() for stage in compiled for view in stage.inputs}

    def functions(self) -> list[Callable[[], list[Tensor]]]:
        """Return a function to trace for each stage that is to be compiled. It returns the stage's outputs."""
        return [partial(self._run_on_placeholders, stage) for stage in self._stages if stage.compiled]

    def run(self, compiled_stages: Sequence[CompiledStage]) -> Tensors:
        """Take the whole step, with the compiled form of each of `functions()`. Return the tape's outputs."""
        live: _LiveTensors = defaultdict(dict)
        remaining = iter(compiled_stages)
        for stage in self._stages:
            if not stage.compiled:
                self._run_operations(stage.operations, live, kept=self._allocated)
                continue
            inputs = {
                self._placeholders[view].data_ptr(): live[view.buffer][view] for view in stage.inputs if view.count
            }
            for view, tensor in zip(stage.outputs, next(remaining)(inputs), strict=True):
                with _attributed_to(stage.operations[-1]):
                    live[view.buffer][view] = self._with_recorded_layout(tensor, view)
        return {key: self._tensor(view, live) for key, view in self._tape.outputs.items()}

    def _divide(self) -> list[_Stage]:
        """Even stages hold what Inductor may see, and odd stages the rest."""
        tape = self._tape
        graph = operation_graph(tape)
        graph.add_edges_from(random_order(graph))
        excluded = self._excluded_from_inductor()
        stage_numbers: list[int] = []
        groups: list[list[Operation]] = []
        for position, operation in enumerate(tape.operations):
            number = max((stage_numbers[earlier] for earlier in graph.pred[position]), default=0)
            if bool(number % 2) != excluded[position]:
                number += 1
            stage_numbers.append(number)
            groups += [[] for _ in range(number + 1 - len(groups))]
            groups[number].append(operation)

        stages = []
        for number, group in enumerate(groups):
            allocated_here = dict.fromkeys(buffer for operation in group for buffer in operation.allocates)
            needed_later = tape.kept.union(view.buffer for later in groups[number + 1 :] for view in _views_in(later))
            from_earlier = dict.fromkeys(view.buffer for view in _views_in(group) if view.buffer not in allocated_here)
            has_layers = any(operation.origin.phase in ("forward", "backward") for operation in group)
            is_large = len(group) >= _MIN_COMPILED_SHARE * excluded.count(False)
            stage = _Stage(
                group,
                compiled=number % 2 == 0 and has_layers and is_large,
                inputs=[view for buffer in from_earlier for view in self._allocated.get(buffer, ())],
                outputs=[
                    view for buffer in allocated_here if buffer in needed_later for view in self._allocated[buffer]
                ],
            )
            stages.append(stage)
        return stages

    def _excluded_from_inductor(self) -> list[bool]:
        """Return, for each operation, whether it must run as it was recorded."""
        tape = self._tape
        view_counts = Counter(view.buffer for view in self._persistent)
        sent_at: dict[int, int] = {}  # From which position each buffer holds what a collective brought.
        for position, operation in enumerate(tape.operations):
            for view in operation.views() if operation.origin.phase == "merge" else ():
                sent_at.setdefault(view.buffer, 0 if view.buffer in tape.persistent else position)

        def is_excluded(position: int, operation: Operation) -> bool:
            if operation.origin.phase in UNCOMPILED_PHASES or operation.kind.startswith(_MULTI_TENSOR_PREFIXES):
                return True
            if is_error_check(operation):  # Inductor may drop it, since nothing uses its result.
                return True
            if any(leaves((operation.args, tuple(operation.kwargs.values())), torch.Generator)):
                return True
            if self._needs_as_strided(operation):
                return True
            for access in accesses(operation, tape):
                # In torch 2.11, a running variance comes out wrong if Inductor copies it from a slice of what a
                # collective brought, and one of Lanework's kernels then changes it.
                if sent_at.get(access.buffer, math.inf) <= position:
                    return True
                # Each view of a persistent buffer is a separate graph input, so Inductor would not know they alias.
                if access.writes and view_counts[access.buffer] > 1:
                    return True
            return False

        return [is_excluded(position, operation) for position, operation in enumerate(tape.operations)]

    def _needs_as_strided(self, operation: Operation) -> bool:
        """Return whether the operation uses a view that `derive_view` cannot give for that use."""
        arguments = operation.named_arguments()
        written = set(leaves([arguments.get(name) for name in written_parameters(operation)], View))
        return not all(
            any(can_derive(base, view, writable=view in written) for base in self._allocated[view.buffer])
            for view in _views_in([operation])
            if view.buffer in self._allocated
        )

    def _run_on_placeholders(self, stage: _Stage) -> list[Tensor]:
        live: _LiveTensors = defaultdict(dict)
        for view in stage.inputs:
            live[view.buffer][view] = self._placeholders[view]
        self._run_operations(stage.operations, live, kept={view.buffer for view in stage.outputs})
        return [live[view.buffer][view] for view in stage.outputs]

    def _run_operations(self, operations: list[Operation], live: _LiveTensors, kept: Collection[int]) -> None:
        last_users = {view.buffer: operation for operation in operations for view in _views_in([operation])}
        for operation in operations:
            with _attributed_to(operation):
                self._run_operation(operation, live)
            for view in _views_in([operation]):
                if last_users[view.buffer] is operation and view.buffer not in kept:
                    live.pop(view.buffer, None)

    def _run_operation(self, operation: Operation, live: _LiveTensors) -> None:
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
    return tensor.as_strided(view.sizes, view.strides, tensor.storage_offset() + view.offset - base.offset)


def _attributed_to(operation: Operation) -> AbstractContextManager[None]:
    return attributed_by(lambda fused: operation.origin)


def _views_in(operations: Iterable[Operation]) -> list[View]:
    return [view for operation in operations for view in (*operation.views(), *operation.results) if view]
