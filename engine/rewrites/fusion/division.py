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
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from ...planning.graph import random_order
from ...tape.effects import accesses, draws_random, is_error_check, operation_graph, written_parameters
from ...tape.passes import boundary_of
from ...tape.tape import ExternKernel, Operation, Tape, View, leaves
from .stand_ins import is_compiled_as_opaque
from .views import can_derive

_UNCOMPILED_PHASES = ("merge", "update")
_UNCOMPILED_PREFIXES = (
    *("_foreach_", "_amp_"),  # Multi-tensor calls.
    "_cudnn_rnn",  # Its meta functions are wrong or missing, and its schemas do not say what it writes.
    "_linalg_",  # Some factorise the transpose of a contiguous matrix, and the recorded backward pass counts on that.
    *("linalg_lu_solve", "linalg_ldl_solve", "lu_unpack"),  # A stage is traced on placeholders, not on pivots.
)
# A stage is worth compiling if it has this share of the operations that Inductor may see, or this many.
_MIN_COMPILED_SHARE = 0.05
_MIN_COMPILED_OPERATIONS = 32


@dataclass(frozen=True, eq=False)
class Stage:
    operations: list[Operation]
    is_compiled: bool

    @cached_property
    def buffers(self) -> set[int]:
        return {view.buffer for view in views_in(self.operations)}

    def halves(self) -> tuple["Stage", "Stage"]:
        middle = len(self.operations) // 2
        return Stage(self.operations[:middle], self.is_compiled), Stage(self.operations[middle:], self.is_compiled)


def divide_into_stages(tape: Tape, *, passes_apart: bool = False) -> list[Stage]:
    """Return the stages in order. Those that Inductor may see alternate with the rest.

    With `passes_apart`, a module's forward and backward passes are in different stages.
    """
    graph = operation_graph(tape)
    graph.add_edges_from(random_order(graph))
    excluded = _excluded_from_inductor(tape)
    if passes_apart and (boundary := boundary_of(tape)) is not None:
        excluded[boundary] = True
    stage_numbers: list[int] = []
    groups: dict[int, list[Operation]] = defaultdict(list)
    earliest = 0
    for position, operation in enumerate(tape.operations):
        number = max([earliest, *(stage_numbers[earlier] for earlier in graph.pred[position])])
        if bool(number % 2) != excluded[position]:
            number += 1
        if isinstance(operation.operator, ExternKernel) and operation.operator.draws_random:
            earliest = number  # Checkpointing rewinds the generator here. Recomputing any sooner would cost memory.
        stage_numbers.append(number)
        groups[number].append(operation)

    min_operations = min(_MIN_COMPILED_SHARE * excluded.count(False), _MIN_COMPILED_OPERATIONS)
    stages = []
    for number, group in sorted(groups.items()):
        has_layers = any(operation.origin.phase in ("forward", "backward") for operation in group)
        stages.append(Stage(group, is_compiled=number % 2 == 0 and has_layers and len(group) >= min_operations))
    return stages


def allocated_views(tape: Tape) -> dict[int, list[View]]:
    """Return, by buffer, the results that allocated it."""
    allocated: dict[int, list[View]] = defaultdict(list)
    for operation in tape.operations:
        for view in filter(None, dict.fromkeys(operation.results)):
            if view.buffer in operation.allocates:
                allocated[view.buffer].append(view)
    return allocated


def views_in(operations: Iterable[Operation]) -> list[View]:
    return [view for operation in operations for view in (*operation.views(), *operation.results) if view]


def _excluded_from_inductor(tape: Tape) -> list[bool]:
    """Return, for each operation, whether it must run as it was recorded."""
    allocated = allocated_views(tape)
    views = {*views_in(tape.operations), *tape.outputs.values()}
    view_counts = Counter(view.buffer for view in views if view.buffer in tape.persistent)
    sent_at: dict[int, int] = {}  # From which position each buffer holds what a collective brought.
    for position, operation in enumerate(tape.operations):
        for view in operation.views() if operation.origin.phase == "merge" else ():
            sent_at.setdefault(view.buffer, 0 if view.buffer in tape.persistent else position)

    def is_excluded(position: int, operation: Operation) -> bool:
        if operation.origin.phase in _UNCOMPILED_PHASES or operation.kind.startswith(_UNCOMPILED_PREFIXES):
            return True
        if operation.origin.keeps_kernel:
            return True
        if isinstance(operation.operator, ExternKernel):
            return not is_compiled_as_opaque(operation)
        if is_error_check(operation):  # Inductor may drop it, since nothing uses its result.
            return True
        if draws_random(operation) and operation.declared_writes - {"self"}:  # As RReLU does. It cannot be pinned.
            return True
        if any(leaves((operation.args, tuple(operation.kwargs.values())), torch.Generator)):
            return True
        if _needs_as_strided(operation, allocated):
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


def _needs_as_strided(operation: Operation, allocated: Mapping[int, list[View]]) -> bool:
    """Return whether the operation uses a view that `derive_view` cannot give for that use."""
    arguments = operation.named_arguments()
    written = set(leaves([arguments.get(name) for name in written_parameters(operation)], View))
    return not all(
        any(can_derive(base, view, writable=view in written) for base in allocated[view.buffer])
        for view in views_in([operation])
        if view.buffer in allocated
    )
