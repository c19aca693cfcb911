"""A tape as the passes that fusion compiles, so that the user's Python need not run again.

Inductor is to see no update, collective or multi-tensor call. Each operation goes in the earliest stage that it can:

    stage 0, compiled    forward, backward ─┬──────┬──────┐
    stage 1, as it is                       all-reduce ··· all-reduce, clipping's norms
    stage 2, too small                                    the clipping factor
    stage 3, as it is                                     scaling, updates

The stages only order the recording. What overlaps is planned afterwards, from what the operations read and write.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..capture.origins import attributed_by
from ..capture.recorder import run_extern_kernel
from ..capture.step import Pass
from ..errors import UnavailableError
from ..planning.graph import random_order
from ..runs.run import Phase
from ..tape.effects import accesses, operation_graph
from ..tape.tape import ExternKernel, Operation, Tape, Tensors, View, flatten_results, leaves, map_leaves, tensor_over
from .views import derive

BESIDE_PASSES: tuple[Phase, ...] = ("merge", "update")
_WORTH_COMPILING = 0.05  # Of the operations that Inductor may see.
_MULTI_TENSOR = ("_foreach_", "_amp_")

# By buffer: the tensors that operations made in it, first, and then the views taken of those.
_Live = dict[int, dict[View, Tensor]]


@dataclass(frozen=True)
class _Stage:
    operations: list[Operation]
    compiled: bool
    takes: list[View]  # What earlier stages made,
    gives: list[View]  # and what later ones need of its own.


class Stages:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._made = tape, defaultdict[int, dict[View, None]](dict)
        for operation in tape.operations:
            for view in filter(None, operation.results):
                if view.buffer in operation.allocates:
                    self._made[view.buffer][view] = None
        used = {*_views_in(tape.operations), *tape.outputs.values()}
        self._lasting = {v: tensor_over(tape.persistent[v.buffer], v) for v in used if v.buffer in tape.persistent}
        self._stages = self._cut(used)
        compiled = [stage for stage in self._stages if stage.compiled]
        if not compiled:
            raise UnavailableError("the step has no forward or backward pass to compile")
        # A pass is traced on these, and is later given the real ones.
        self._stand_ins = {view: self._empty(view).zero_() for stage in compiled for view in stage.takes}

    def passes(self) -> list[Pass]:
        return [partial(self._trace, stage) for stage in self._stages if stage.compiled]

    def run(self, passes: Sequence[Pass]) -> Tensors:
        live, waiting = _Live(), iter(passes)
        for stage in self._stages:
            if not stage.compiled:
                self._run_all(stage.operations, live, self._made)
                continue
            instead = {self._stand_ins[view].data_ptr(): live[view.buffer][view] for view in stage.takes if view.count}
            for view, tensor in zip(stage.gives, next(waiting)(instead), strict=True):
                assert tensor is not None
                with attributed_by(lambda fused, stage=stage: stage.operations[-1].origin):  # type: ignore[misc]
                    live.setdefault(view.buffer, {})[view] = self._laid_out(tensor, view)
        return {key: self._tensor(view, live) for key, view in self._tape.outputs.items()}

    def _cut(self, used: Collection[View]) -> list[_Stage]:
        tape, graph = self._tape, operation_graph(self._tape)
        graph.add_edges_from(random_order(graph))
        apart, numbers = self._kept_apart(used), list[int]()
        for at, odd in enumerate(apart):
            earliest = max((numbers[before] for before in graph.pred[at]), default=0)
            numbers.append(earliest + (earliest % 2 != odd))
        groups: list[list[Operation]] = [[] for _ in range(max(numbers) + 1)]
        for number, operation in zip(numbers, tape.operations, strict=True):
            groups[number].append(operation)
        stages = []
        for number, group in enumerate(groups):
            own = dict.fromkeys(buffer for operation in group for buffer in operation.allocates)
            later = tape.kept.union(view.buffer for other in groups[number + 1 :] for view in _views_in(other))
            taken = dict.fromkeys(view.buffer for view in _views_in(group) if view.buffer not in own)
            in_layers = any(operation.origin.phase in ("forward", "backward") for operation in group)
            compiled = number % 2 == 0 and in_layers and len(group) >= _WORTH_COMPILING * apart.count(False)
            takes = [view for buffer in taken for view in self._made.get(buffer, ())]
            gives = [view for buffer in own if buffer in later for view in self._made[buffer]]
            stages.append(_Stage(group, compiled, takes, gives))
        return stages

    def _kept_apart(self, used: Collection[View]) -> list[bool]:
        """Each view of lasting memory is an input of its own, so Inductor must not write memory that has several.

        Nor may it unpack what a collective brought: in torch 2.11, a running variance that is copied from a slice, and
        then changed by Lanework's kernel, comes out wrong.
        """
        tape, views = self._tape, defaultdict[int, int](int)
        for view in used:
            views[view.buffer] += view.buffer in tape.persistent
        merges = [(at, operation) for at, operation in enumerate(tape.operations) if operation.origin.phase == "merge"]
        sent_at = {v.buffer: 0 if v.buffer in tape.persistent else at for at, op in merges[::-1] for v in op.views()}
        return [
            operation.origin.phase in BESIDE_PASSES
            or operation.kind.startswith(_MULTI_TENSOR)
            or any(leaves((operation.args, tuple(operation.kwargs.values())), torch.Generator))
            or any(
                sent_at.get(one.buffer, math.inf) <= at or (one.writes and views[one.buffer] > 1)
                for one in accesses(operation, tape)
            )
            for at, operation in enumerate(tape.operations)
        ]

    def _trace(self, stage: _Stage, *_: object) -> list[Tensor]:
        live = _Live()
        for view in stage.takes:
            live.setdefault(view.buffer, {})[view] = self._stand_ins[view]
        self._run_all(stage.operations, live, {view.buffer for view in stage.gives})
        return [live[view.buffer][view] for view in stage.gives]

    def _run_all(self, operations: list[Operation], live: _Live, kept: Collection[int]) -> None:
        last_use = {view.buffer: operation for operation in operations for view in _views_in([operation])}
        for operation in operations:
            with attributed_by(lambda fused, operation=operation: operation.origin):  # type: ignore[misc]
                self._run(operation, live)
            for view in _views_in([operation]):
                if last_use[view.buffer] is operation and view.buffer not in kept:
                    live.pop(view.buffer, None)

    def _run(self, operation: Operation, live: _Live) -> None:
        for view in operation.creates:
            live[view.buffer] = {view: self._empty(view)}
        given = operation.args, tuple(operation.kwargs.values())
        args, values = map_leaves(given, View, lambda view: self._tensor(view, live))
        if isinstance(operation.operator, ExternKernel):
            run_extern_kernel(operation.operator, args)
            return
        result = operation.operator(*args, **dict(zip(operation.kwargs, values, strict=True)))
        for made, tensor in zip(operation.results, flatten_results(result), strict=bool(operation.results)):
            if made and tensor is not None and made.buffer in operation.allocates:
                live.setdefault(made.buffer, {})[made] = tensor

    def _tensor(self, view: View, live: _Live) -> Tensor:
        if view in self._lasting:
            return self._lasting[view]
        known = live[view.buffer]
        if view not in known:
            bases = [made for made in self._made[view.buffer] if made in known]
            derived = (derive(known[base], base, view) for base in bases)
            found = next((tensor for tensor in derived if tensor is not None), None)
            if found is None:
                offset = known[bases[0]].storage_offset() + view.offset - bases[0].offset
                found = known[bases[0]].as_strided(view.sizes, view.strides, offset)
            known[view] = found
        return known[view]

    def _laid_out(self, tensor: Tensor, view: View) -> Tensor:
        """An update walks through its tensors in the order of memory."""
        if not view.is_dense or view.laid_out_like(replace(view, strides=tensor.stride())):
            return tensor
        return self._empty(view).copy_(tensor)

    def _empty(self, view: View) -> Tensor:
        return torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=self._tape.device)


def _views_in(operations: Iterable[Operation]) -> list[View]:
    return [view for operation in operations for view in (*operation.views(), *operation.results) if view]
