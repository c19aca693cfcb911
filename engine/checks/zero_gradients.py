"""Gradients that are zero by the maths, so that all that eager has for them is rounding.

    convolution + bias ─ BatchNorm        the BatchNorm takes the mean away, and the bias with it

Its backward's result sums to zero in each channel, and that sum is the bias's gradient. Eager sums the rounded values.
A fused kernel sums them unrounded, and so is off by all of eager's.
"""

from ..capture.step import Step
from ..tape.effects import accesses, centres_gradient
from ..tape.tape import Key, Operation, Tape, View


def zero_gradients(step: Step, tape: Tape) -> set[Key]:
    """The tape's outputs that are such a gradient, and the tensors of the state to which it is added."""
    channels: dict[int, int] = {}  # Of each buffer that holds what a BatchNorm's backward gave.
    zeros: set[tuple[int, int, int]] = set()  # Each a buffer and a range of its bytes.
    for operation in tape.operations:
        if bias := _bias_gradient(operation, channels):
            zeros.add(_place(bias))
        for result, sources in _passed_on(operation):
            if sources and zeros.issuperset(map(_place, sources)):
                zeros.add(_place(result))
        for access in accesses(operation, tape):
            if access.writes:
                channels.pop(access.buffer, None)
        if centres_gradient(operation) and (gradient := operation.results[0]):
            channels[gradient.buffer] = gradient.sizes[1]
    lasting = {
        (tape.persistent[b].data_ptr() + start, stop - start) for b, start, stop in zeros if b in tape.persistent
    }
    added_to = {key for key, tensor in step.state().items() if (tensor.data_ptr(), tensor.nbytes) in lasting}
    return added_to | {key for key, view in tape.outputs.items() if _place(view) in zeros}


def _bias_gradient(operation: Operation, channels: dict[int, int]) -> View | None:
    source = next(operation.views(), None)
    if source is None or source.buffer not in channels:
        return None
    if operation.kind == "convolution_backward":
        return next(iter(operation.results[2:]), None)
    total = operation.results[0] if operation.kind == "sum" else None
    return total if total and total.count == channels[source.buffer] else None


def _passed_on(operation: Operation) -> list[tuple[View, list[View]]]:
    """What a cast, a copy or an add makes, and of what. Lanework's updates cast their gradients too."""
    if operation.origin.phase == "update":
        pairs = zip(operation.argument("cast") or (), operation.argument("gradients") or (), strict=False)
        return [(wide, [narrow]) for wide, narrow in pairs if wide]
    made = list(filter(None, operation.results))
    return [
        (one, [v for v in operation.views() if v != one and v.count == one.count]) for one in made if len(made) == 1
    ]


def _place(view: View) -> tuple[int, int, int]:
    return view.buffer, *view.byte_range
