"""Follows, through a perturbed run of the local check, the errors that its resets have removed."""

from collections import defaultdict

from ..tape.effects import accesses
from ..tape.tape import Operation, Tape, View
from .probes import probed_inputs


class InheritedErrors:
    """The errors that resets have hidden from tensors that are computed from reset ones alone.

    Examples are a transpose, and LoRA's fp32 copy of a layer's input. They have next to no error in a perturbed run.
    But a fused kernel may write one together with its source, before any reset, and it then has its source's error.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._errors: dict[int, float] = defaultdict(float)  # By buffer.
        self._downstream_of_product: set[int] = set()  # With no reset since, so they show an error of their own.

    def reset(self, view: View, error: float) -> float:
        """Note that a probe measured this error and removed it. Return the error, or the inherited one if greater."""
        if view.buffer not in self._downstream_of_product:
            error = max(error, self._errors[view.buffer])
        self._downstream_of_product.discard(view.buffer)
        self._errors[view.buffer] = error
        return error

    def follow(self, operation: Operation) -> None:
        inputs = {view.buffer for view in operation.views()}
        written = {access.buffer for access in accesses(operation, self._tape) if access.writes}
        if probed_inputs(operation) or inputs & self._downstream_of_product:
            self._downstream_of_product |= written
        else:
            self._errors |= dict.fromkeys(written, max((self._errors[buffer] for buffer in inputs), default=0.0))
