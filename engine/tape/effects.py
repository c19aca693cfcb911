"""What an operation reads, writes and draws, including what its schema does not admit."""

from collections.abc import Sequence

import torch

from ..planning.graph import Access, Graph, Task, build_graph, random_order
from ..runs.run import ALL_REDUCE, Bound
from .tape import Operation, Tape, View, leaves, tensor_over

_COMMUNICATOR = -1  # Stands in as a buffer, so that every rank's all-reduces keep the recorded order.
_STATISTICS = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_BATCH_NORM_BACKWARDS = {f"{name}_backward" for name in _BATCH_NORMS}
_UNDECLARED_WRITES = {
    "batch_norm_update_stats": _STATISTICS,
    "batch_norm_gather_stats": _STATISTICS,
    "batch_norm_gather_stats_with_counts": _STATISTICS,
    "_cudnn_rnn": {"dropout_state"},
    "_cudnn_rnn_backward": {"dropout_state", "reserve"},
}


def _measures_statistics(operation: Operation) -> bool:
    return operation.kind in _BATCH_NORMS and bool(operation.argument("training"))


def normalises_over_batch(operation: Operation) -> bool:
    """InstanceNorm calls the same operator, with each sample's channels as further channels of one sample."""
    own = operation.kind == "batch_norm"  # Lanework's kernel, which is only for training.
    return own or (_measures_statistics(operation) and not operation.per_sample)


def centres_gradient(operation: Operation) -> bool:
    """It is the backward of a BatchNorm that measured its statistics."""
    return operation.kind in _BATCH_NORM_BACKWARDS and operation.argument("train") is not False


def draws_random(operation: Operation) -> bool:
    # Attention and RNN operators carry the tag whatever their dropout rate, and so do their backwards.
    return (
        torch.Tag.nondeterministic_seeded in operation.tags
        and not operation.kind.endswith("_backward")
        and 0 not in (operation.argument("dropout_p"), operation.argument("dropout"))
    )


def written_parameters(operation: Operation) -> frozenset[str]:
    hidden = _UNDECLARED_WRITES.get(operation.kind, set())
    return operation.declared_writes | (_STATISTICS if _measures_statistics(operation) else hidden)


def _unread_parameters(operation: Operation) -> set[str]:
    # Counting these as reads would make one fragment's forward wait for another's backward.
    return _STATISTICS if centres_gradient(operation) else set()


def accesses(operation: Operation, tape: Tape) -> tuple[Access, ...]:
    written, unread = written_parameters(operation), _unread_parameters(operation)
    found = [Access(buffer, 0, max(tape.buffer_bytes[buffer], 1), True) for buffer in operation.allocates]
    for name, value in operation.named_arguments().items():
        found += [
            Access(view.buffer, *view.byte_range, name in written, view.stripe)
            for view in leaves(value, View)
            if name not in unread or view.buffer not in tape.persistent
        ]
    # An `out=` argument or a `resize_` may have grown: the result shows its final extent.
    grown = {access.buffer for access in found if access.writes}.difference(operation.allocates)
    found += [Access(v.buffer, *v.byte_range, True, v.stripe) for v in operation.results if v and v.buffer in grown]
    if operation.kind in ("all_reduce", "broadcast"):
        found.append(Access(_COMMUNICATOR, 0, 1, True))
    return tuple(dict.fromkeys(found))


def operation_graph(
    tape: Tape, costs_us: Sequence[float] | None = None, bounds: Sequence[Bound] | None = None
) -> Graph:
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
        # A CUDA kernel gets its random offset when it is issued; a CPU one draws while it runs.
        graph.add_edges_from(random_order(graph))
    return graph


def persistent_writes(tape: Tape) -> list[torch.Tensor]:
    """The tensors that were there before the step, and that it changes."""
    views: dict[View, None] = {}
    for operation in tape.operations:
        written = {access.buffer for access in accesses(operation, tape) if access.writes} & tape.persistent.keys()
        views |= dict.fromkeys(view for view in operation.views() if view.buffer in written)
    # One that repeats its elements is only read.
    return [tensor_over(tape.persistent[v.buffer], v) for v in views if 0 not in v.strides or v.is_dense]
