"""The rewrite that gives channels-last pooling to Lanework's own kernels."""

from collections import defaultdict
from dataclasses import replace

import torch

from ..kernels import pooling, pooling_fault
from ..tape.tape import Operation, Tape, View

_own = torch.ops.lanework


def use_own_pooling(tape: Tape) -> Tape:
    readers: dict[int, list[Operation]] = defaultdict(list)
    for operation in tape.operations:
        for view in operation.views():
            readers[view.buffer].append(operation)
    kept = {view.buffer for view in tape.outputs if view}
    winners: dict[int, View] = {}  # In place of the indices that only a backward pass reads.
    operations = []
    for operation in tape.operations:
        window = _window(operation)
        result = operation.results[0] if window else None
        # Where PyTorch's own result is wrong, a right one would be another step than the user's.
        if window is None or result is None or pooling_fault.strikes_at(operation, tape.device):
            operations.append(operation)
            continue
        source, rest = operation.args[0], (list(result.sizes), window)
        if operation.operator == pooling.MAX_POOL and (indices := operation.results[1]):
            others = readers[indices.buffer]
            if indices.buffer not in kept and all(
                o.operator == pooling.MAX_POOL_BACKWARD and _window(o) for o in others
            ):
                winners[indices.buffer] = replace(result, buffer=indices.buffer, dtype=torch.uint8)
                results = (result, winners[indices.buffer])
                operation = replace(operation, operator=_own.max_pool.default, args=(source, *rest), results=results)
        elif operation.operator == pooling.MAX_POOL_BACKWARD:
            if own := winners.get(operation.argument("indices").buffer):
                operation = replace(operation, operator=_own.max_pool_backward.default, args=(source, own, *rest))
        else:
            average = _own.average_pool if operation.operator == pooling.AVERAGE_POOL else _own.average_pool_backward
            operation = replace(operation, operator=average.default, args=(source, *rest))
        operations.append(operation)
    if operations != list(tape.operations):
        pooling.require_triton(tape.device)
    buffer_bytes = {**tape.buffer_bytes, **{buffer: view.count for buffer, view in winners.items()}}
    return replace(tape, operations=tuple(operations), buffer_bytes=buffer_bytes)


def _window(operation: Operation) -> list[int] | None:
    if operation.operator not in pooling.REPLACEABLE or operation.kwargs or not (result := operation.results[0]):
        return None
    images = operation.argument("self")
    window = pooling.window_of(operation.named_arguments(), images.sizes, images.strides, images.dtype)
    return window if window and result.strides[1] == 1 else None
