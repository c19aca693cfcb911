"""What an operation reads, writes and draws, including what its schema leaves out, and the resulting dependencies."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from ..planning.graph import Access, Graph, Task, build_graph, random_order
from ..runs.run import ALL_REDUCE, Bound
from .passes import boundary_of
from .tape import Operation, Tape, View, leaves, tensor_over

# Operators that only raise an error for some values.
ASSERTION = "_assert_async"
LINALG_CHECK = "_linalg_check_errors"

# Every collective "writes" this imaginary buffer, which keeps them in the recorded order on every rank.
_COMMUNICATOR_BUFFER = -1
_RUNNING_STATISTICS = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_BATCH_NORM_BACKWARDS = {f"{name}_backward" for name in _BATCH_NORMS}
# Parameters that these operators write although their schemas do not say so.
_UNDECLARED_WRITES = {
    "batch_norm_update_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats_with_counts": _RUNNING_STATISTICS,
    "_cudnn_rnn": {"dropout_state"},
    "_cudnn_rnn_backward": {"dropout_state", "reserve"},
}


def _is_training_batch_norm(operation: Operation) -> bool:
    return operation.kind in _BATCH_NORMS and bool(operation.argument("training"))


def normalises_over_batch(operation: Operation) -> bool:
    """Return whether the operation computes statistics across the samples of a batch.

    InstanceNorm does not, although it calls the same operator: it passes the batch as the channels of one sample.
    """
    if operation.kind == "batch_norm":  # Lanework's own kernel, which is used only in training mode.
        return True
    return _is_training_batch_norm(operation) and not operation.per_sample


def is_training_batch_norm_backward(operation: Operation) -> bool:
    """Return whether this is the backward of a BatchNorm in training mode, which subtracts the gradient's mean."""
    return operation.kind in _BATCH_NORM_BACKWARDS and operation.argument("train") is not False


def draws_random(operation: Operation) -> bool:
    """Return whether the operation advances a random generator."""
    # Attention and RNN operators carry the tag whatever their dropout rate, and so do their backwards.
    return (
        torch.Tag.nondeterministic_seeded in operation.tags
        and not operation.kind.endswith("_backward")
        and 0 not in (operation.argument("dropout_p"), operation.argument("dropout"))
    )


def effects_of_splitting(tape: Tape, piece: str) -> list[str]:
    """Return the operations' reasons why a batch in pieces gives another result. `piece` is what to call one."""
    reasons = []
    if any(map(normalises_over_batch, tape.operations)):
        reasons.append(f"BatchNorm normalises each {piece} by its own statistics")
    if any(map(draws_random, tape.operations)):
        reasons.append(f"each {piece} draws different random numbers, such as dropout masks, from a whole batch")
    return reasons


def is_error_check(operation: Operation) -> bool:
    return operation.kind in (ASSERTION, LINALG_CHECK)


def written_parameters(operation: Operation) -> frozenset[str]:
    """Return the names of the parameters that the operation writes, whether or not its schema declares them."""
    if _is_training_batch_norm(operation):
        return operation.declared_writes | _RUNNING_STATISTICS
    return operation.declared_writes | _UNDECLARED_WRITES.get(operation.kind, set())


def _unread_parameters(operation: Operation) -> set[str]:
    """Return the parameters that are passed but never read.

    Counting the running statistics as read would make one fragment's forward wait for another's backward.
    """
    return _RUNNING_STATISTICS if is_training_batch_norm_backward(operation) else set()


def accesses(operation: Operation, tape: Tape) -> tuple[Access, ...]:
    """Return the byte ranges that the operation reads and writes. Allocating a buffer counts as writing all of it."""
    taken_from_tape = tuple(map(tape.buffer_bytes.__getitem__, operation.allocates))
    if operation.kind in _BATCH_NORM_BACKWARDS:
        taken_from_tape += tuple(view.buffer in tape.persistent for view in operation.views())
    if taken_from_tape not in operation.known_accesses:
        operation.known_accesses[taken_from_tape] = _find_accesses(operation, tape)
    return operation.known_accesses[taken_from_tape]


def _find_accesses(operation: Operation, tape: Tape) -> tuple[Access, ...]:
    written = written_parameters(operation)
    unread = _unread_parameters(operation)
    found = [Access(buffer, 0, max(tape.buffer_bytes[buffer], 1), writes=True) for buffer in operation.allocates]
    for name, value in operation.named_arguments().items():
        for view in leaves(value, View):
            # An unread argument still counts if the step allocated it, or it could be freed too early.
            if name not in unread or view.buffer not in tape.persistent:
                found.append(_access_to(view, writes=name in written))
    # An `out=` argument or the target of `resize_` may have grown, and only the result shows its final extent.
    written_in_place = {access.buffer for access in found if access.writes}.difference(operation.allocates)
    found += [_access_to(view, writes=True) for view in operation.results if view and view.buffer in written_in_place]
    if operation.kind in ("all_reduce", "broadcast"):
        found.append(Access(_COMMUNICATOR_BUFFER, 0, 1, writes=True))
    return tuple(dict.fromkeys(found))


def _access_to(view: View, *, writes: bool) -> Access:
    start, stop = view.byte_range
    return Access(view.buffer, start, stop, writes, view.stripe)


def operation_graph(
    tape: Tape, costs_us: Sequence[float] | None = None, bounds: Sequence[Bound] | None = None
) -> Graph:
    """Return the dependency graph of the tape's operations, for planning. Without `costs_us`, each costs 1 µs."""
    tasks = [
        Task(
            label=operation.label,
            cost_us=costs_us[index] if costs_us else 1.0,
            accesses=accesses(operation, tape),
            allocates=operation.allocates,
            draws_random=draws_random(operation),
            site=operation.origin.site,
            fragment=operation.origin.fragment,
            part=operation.part,
            bound=bounds[index] if bounds else None,
            communicates=operation.origin.layer == ALL_REDUCE,
        )
        for index, operation in enumerate(tape.operations)
    ]
    graph = build_graph(tasks, kept=tape.kept)
    if tape.device.type == "cpu":
        # A CUDA kernel gets its random offset when it is issued, but a CPU kernel draws while it runs.
        graph.add_edges_from(random_order(graph))
        graph.add_edges_from(_error_check_order(tape, tasks))
    if (boundary := boundary_of(tape)) is not None:
        graph.add_edges_from(_pass_order(graph, boundary))
    return graph


def _pass_order(graph: Graph, boundary: int) -> list[tuple[int, int]]:
    """Return edges that make the whole forward pass end before the boundary, and the backward pass begin after it."""
    ends = [index for index in range(boundary) if all(later > boundary for later in graph.succ[index])]
    after = range(boundary + 1, len(graph))
    starts = [index for index in after if all(earlier < boundary for earlier in graph.pred[index])]
    return [*((index, boundary) for index in ends), *((boundary, index) for index in starts)]


def _error_check_order(tape: Tape, tasks: Sequence[Task]) -> list[tuple[int, int]]:
    """Return edges that keep every change of state on its side of each check, so that an error leaves eager's state."""
    checks = [index for index, operation in enumerate(tape.operations) if is_error_check(operation)]
    if not checks:
        return []
    ordered = [
        index
        for index, task in enumerate(tasks)
        if task.draws_random or any(access.writes and access.buffer in tape.persistent for access in task.accesses)
    ]
    return [*pairwise(checks), *((min(check, index), max(check, index)) for check in checks for index in ordered)]


def persistent_writes(tape: Tape) -> list[torch.Tensor]:
    """Return the tensors that existed before the step and that it changes."""
    views: dict[View, None] = {}  # An ordered set.
    for operation in tape.operations:
        written = {access.buffer for access in accesses(operation, tape) if access.writes} & tape.persistent.keys()
        views |= dict.fromkeys(view for view in operation.views() if view.buffer in written)
    # A broadcast view, which repeats its elements, can only have been read.
    writable = [view for view in views if 0 not in view.strides or view.is_dense]
    return [tensor_over(tape.persistent[view.buffer], view) for view in writable]
