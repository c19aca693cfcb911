"""Finds gradients that are mathematically zero, so that eager's values for them are nothing but rounding.

    convolution + bias ─ BatchNorm        the BatchNorm subtracts the mean, and the bias with it

The result of the BatchNorm's backward sums to zero in each channel, and that sum is the bias's gradient. Eager sums the
rounded values. A fused kernel sums them unrounded, and so differs from eager by all of eager's value.
"""

from ..runtime.step import StepState
from ..tape.effects import accesses, is_training_batch_norm_backward
from ..tape.tape import Key, Operation, Tape, View

_Region = tuple[int, int, int]  # A buffer, and the start and end of a range of its bytes.


def zero_gradients(step: StepState, tape: Tape) -> set[Key]:
    """Return the tape's outputs that are such a gradient, and the tensors of the state to which one is added."""
    channel_counts: dict[int, int] = {}  # For each buffer that holds the result of a BatchNorm's backward.
    zeros: set[_Region] = set()
    for operation in tape.operations:
        if bias_gradient := _bias_gradient(operation, channel_counts):
            zeros.add(_region(bias_gradient))
        for result, sources in _elementwise_results(operation):
            if sources and zeros.issuperset(map(_region, sources)):
                zeros.add(_region(result))
        for access in accesses(operation, tape):
            if access.writes:
                channel_counts.pop(access.buffer, None)
        if is_training_batch_norm_backward(operation) and (gradient := operation.results[0]):
            channel_counts[gradient.buffer] = gradient.sizes[1]
    persistent_zeros = {
        (tape.persistent[buffer].data_ptr() + start, end - start)
        for buffer, start, end in zeros
        if buffer in tape.persistent
    }
    accumulated = {
        key for key, tensor in step.state().items() if (tensor.data_ptr(), tensor.nbytes) in persistent_zeros
    }
    return accumulated | {key for key, view in tape.outputs.items() if _region(view) in zeros}


def _bias_gradient(operation: Operation, channel_counts: dict[int, int]) -> View | None:
    """Return the operation's result that sums a BatchNorm's gradient over all but the channels, if it has one."""
    source = next(operation.views(), None)
    if source is None or source.buffer not in channel_counts:
        return None
    if operation.kind == "convolution_backward":
        return next(iter(operation.results[2:]), None)
    total = operation.results[0] if operation.kind == "sum" else None
    return total if total and total.count == channel_counts[source.buffer] else None


def _elementwise_results(operation: Operation) -> list[tuple[View, list[View]]]:
    """Return what a cast, a copy or an add produces, each with its sources. Lanework's updates cast gradients too."""
    if operation.origin.phase == "update":
        casts = zip(operation.argument("cast") or (), operation.argument("gradients") or (), strict=False)
        return [(fp32, [source]) for fp32, source in casts if fp32]
    results = list(filter(None, operation.results))
    if len(results) != 1:
        return []
    result = results[0]
    return [(result, [view for view in operation.views() if view != result and view.count == result.count])]


def _region(view: View) -> _Region:
    return view.buffer, *view.byte_range
