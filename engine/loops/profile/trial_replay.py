"""Replays a script's tape once, operation by operation, to fix its shapes and to find what cannot be replayed.

The schedules repeat one step with every value that Python read held fixed. Values that decide a shape are held fixed
too, since they could otherwise change between replays, and a GPU would have to send them to the host:

    x[mask]                          ─▶  x[indices], with the mask's recorded indices as constants
    mask.nonzero()                   ─▶  a copy of its recorded result
    pack_padded_sequence(x, lengths) ─▶  the same, after the recorded lengths are written back
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ...capture.optimizers.persistent_views import PersistentViews
from ...capture.passes.module_arguments import PACKED_SEQUENCES
from ...capture.segments import HOST_CALL
from ...device.hardware import is_device_failure
from ...errors import GraphBreak, TapeError, UnreplayableError, first_line
from ...planning.placement import one_lane
from ...runtime.buffers import Buffers
from ...tape.effects import operation_graph
from ...tape.tape import Operation, Tape, View, leaves, tensor_over

_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MASK_TYPES = (torch.bool, torch.uint8)
_UNTAGGED_DYNAMIC_SHAPES = {"_pack_padded_sequence"}
_SYNCHRONIZATION_ERROR = "called a synchronizing CUDA operation"


def with_fixed_shapes(tape: Tape) -> Tape:
    """Return the tape with no shape that depends on values. The step really runs, from the state that it began in."""
    if not any(map(_has_dynamic_shape, tape.operations)):
        return tape
    constants = PersistentViews(tape)
    replacements: dict[int, list[Operation]] = {}
    for position, operation, buffers in _replaying(tape):
        if not _has_dynamic_shape(operation):
            _run(operation, buffers)
        elif operation.kind in _INDEXING_OPERATORS:
            replacements[position] = [_with_integer_indices(operation, buffers, constants)]
            _run(operation, buffers)
        else:
            _run(operation, buffers)
            replacements[position] = _held_fixed(operation, buffers, constants)
    operations = [new for position, old in enumerate(tape.operations) for new in replacements.get(position, [old])]
    fixed = constants.tape
    added = {buffer: storage for buffer, storage in fixed.persistent.items() if buffer not in tape.persistent}
    as_bytes = {
        buffer: tensor_over(storage, View(buffer, 0, (storage.nbytes(),), (1,), torch.uint8))
        for buffer, storage in added.items()
    }
    return replace(fixed, operations=tuple(operations), constants={**tape.constants, **as_bytes})


def host_exchanges(tape: Tape) -> tuple[GraphBreak, ...]:
    """Return the operations that make the host wait for the GPU. The step really runs.

    Raises UnreplayableError, with the lines, if an operation fails.
    """
    graph_breaks = []
    for _, operation, buffers in _replaying(tape):
        if _runs_without_waiting(operation, buffers, tape.device):
            continue
        cause = f"it calls {operation.name}, which exchanges values with the host, and a CUDA graph cannot do that"
        graph_breaks.append(GraphBreak(cause, str(operation.origin), operation.lines))
        _run(operation, buffers)
    return tuple(graph_breaks)


def _replaying(tape: Tape) -> Iterator[tuple[int, Operation, Buffers]]:
    """Yield each operation with its position, for the caller to run. Memory is freed as soon as it can be."""
    buffers = Buffers(tape)
    for launch in one_lane(operation_graph(tape)).launches:
        buffers.free(launch.frees)
        if (operation := tape.operations[launch.operation]).operator is not HOST_CALL:
            yield launch.operation, operation, buffers


def _run(operation: Operation, buffers: Buffers) -> None:
    try:
        buffers.run(operation)
    except (RuntimeError, TapeError, IndexError, ValueError) as error:
        if is_device_failure(error):
            raise
        cause = f'it calls {operation.name}, which fails in a replay with "{first_line(error).rstrip(".")}"'
        if operation.kind == "_pack_padded_sequence":  # It needs its lengths on the host.
            cause = PACKED_SEQUENCES
        raise UnreplayableError([GraphBreak(cause, str(operation.origin), operation.lines)]) from error
    for view in filter(None, operation.results) if _has_dynamic_shape(operation) else ():
        if tuple(buffers.tensor(view).shape) != view.sizes:
            cause = f"the shape of {operation.name}'s result depends on values that differ in a replay"
            raise UnreplayableError([GraphBreak(cause, str(operation.origin), operation.lines)])


def _runs_without_waiting(operation: Operation, buffers: Buffers, device: torch.device) -> bool:
    """Run the operation, unless it would make the host wait for the GPU."""
    if device.type != "cuda":
        _run(operation, buffers)
        return True
    try:
        with _forbidding_synchronization():
            _run(operation, buffers)
    except UnreplayableError as error:
        if _SYNCHRONIZATION_ERROR not in str(error.__cause__):  # PyTorch has no exception class for this.
            raise
        return False
    return True


@contextmanager
def _forbidding_synchronization() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _has_dynamic_shape(operation: Operation) -> bool:
    if operation.kind in _INDEXING_OPERATORS:
        return any(view.dtype in _MASK_TYPES for view in leaves(operation.argument("indices"), View))
    if operation.argument("output_size") is not None:  # The caller gave the shape, as repeat_interleave allows.
        return False
    return torch.Tag.dynamic_output_shape in operation.tags or operation.kind in _UNTAGGED_DYNAMIC_SHAPES


def _with_integer_indices(operation: Operation, buffers: Buffers, constants: PersistentViews) -> Operation:
    source, indices, *rest = operation.args
    integer_indices: list[View | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASK_TYPES or not index.sizes:
            integer_indices.append(index)
        else:
            integer_indices += [_constant(column, constants) for column in buffers.tensor(index).nonzero().unbind(1)]
    return replace(operation, args=(source, integer_indices, *rest))


def _held_fixed(operation: Operation, buffers: Buffers, constants: PersistentViews) -> list[Operation]:
    """Return operations that copy the recorded results if all are integers, or else restore the integer inputs."""
    results = [view for view in operation.results if view]
    if all(_is_integer(view) and view.buffer in operation.allocates for view in results):
        return [
            replace(
                operation,
                operator=torch.ops.aten.clone.default,
                args=(_constant(buffers.tensor(view), constants),),
                kwargs={},
                results=(view,),
                allocates=(view.buffer,),
            )
            for view in results
        ]
    restores = [
        replace(
            operation,
            operator=torch.ops.aten.copy_.default,
            args=(view, _constant(buffers.tensor(view), constants)),
            kwargs={},
            results=(),
            allocates=(),
        )
        for view in operation.views()
        if _is_integer(view) and view.is_dense and view.buffer not in constants.tape.persistent
    ]
    return [*restores, operation]


def _is_integer(view: View) -> bool:
    return not (view.dtype.is_floating_point or view.dtype.is_complex)


def _constant(tensor: Tensor, constants: PersistentViews) -> View:
    """Return a view of a copy of the tensor. Even an empty copy gets memory, since its address identifies it."""
    memory = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    strides = torch.empty_like(tensor, device="meta").stride()
    return constants.view(memory.as_strided(tensor.shape, strides).copy_(tensor))
