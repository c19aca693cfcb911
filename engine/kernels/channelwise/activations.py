"""Find the activations that Lanework's kernels can absorb, in the forward and the backward pass."""

from dataclasses import dataclass
from typing import Literal

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import are_channel_rows

Activation = Literal["relu", "relu6", "silu", "hardswish"] | float  # A number is a leaky ReLU's negative slope.

_FUNCTIONS = ("hardtanh", "silu", "hardswish", "leaky_relu")
_FORWARD_KINDS = {kind for function in ("relu", *_FUNCTIONS) for kind in (function, f"{function}_")}
_BACKWARD_KINDS = {f"{function}_backward" for function in ("threshold", *_FUNCTIONS)}


@dataclass(frozen=True)
class ActivationForward:
    position: Position
    function: Activation
    result: View


@dataclass(frozen=True)
class ActivationBackward:
    position: Position
    function: Activation
    grad_output: View
    saved: View  # What autograd saved in the forward pass: the activation's input, or a tensor that stands for it.

    @property
    def stand_in_kinds(self) -> set[str]:
        """The operations that make such a tensor from the input. A ReLU needs only the sign, which its output has."""
        if self.function == "relu":
            return {"relu", "relu_"}
        return {"leaky_relu_"} if isinstance(self.function, float) else {"clone"}


def match_activation(flow: Flow, position: Position, value: View) -> ActivationForward | None:
    """Match the operation at `position` as a supported activation of `value`."""
    operation = flow[position]
    if flow.kind(position) not in _FORWARD_KINDS or list(operation.views()) != [value]:
        return None
    function, result = _function_of(operation), operation.results[0]
    if not function or not result or not are_channel_rows(value, result):
        return None
    return ActivationForward(position, function, result)


def match_activation_backward(flow: Flow, gradient: View, before: Position) -> ActivationBackward | None:
    """Match the operation that produced `gradient` as the backward of a supported activation."""
    position = flow.producer(gradient, before, _BACKWARD_KINDS)
    if not position:
        return None
    operation = flow[position]
    function = _function_of(operation)
    grad_output, saved = operation.args[:2]
    if not function or not operation.allocates or not are_channel_rows(gradient, grad_output, saved):
        return None
    return ActivationBackward(position, function, grad_output, saved)


def _function_of(operation: Operation) -> Activation | None:
    """Return the activation that an operation of either pass belongs to, if the kernels support its parameters."""
    match operation.kind.removesuffix("_backward").removesuffix("_"):
        case "relu" | "threshold" if not operation.argument("threshold"):
            return "relu"
        case "hardtanh" if (operation.argument("min_val"), operation.argument("max_val")) == (0, 6):
            return "relu6"
        case "silu":
            return "silu"
        case "hardswish":
            return "hardswish"
        case "leaky_relu" if 0 < operation.argument("negative_slope") < 1:
            return float(operation.argument("negative_slope"))
    return None
