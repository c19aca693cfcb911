"""Find the activations that Lanework's kernels can absorb, in the forward and the backward pass."""

from dataclasses import dataclass
from typing import Literal

from ...tape.tape import View
from ..flow import Flow, Position
from ..layouts import are_channel_rows

ActivationName = Literal["relu", "silu"]
# By the kind of the operation.
_FORWARD: dict[str, ActivationName] = {"relu": "relu", "relu_": "relu", "silu": "silu", "silu_": "silu"}
_BACKWARD: dict[str, ActivationName] = {"threshold_backward": "relu", "silu_backward": "silu"}


@dataclass(frozen=True)
class ActivationForward:
    position: Position
    name: ActivationName
    result: View


@dataclass(frozen=True)
class ActivationBackward:
    position: Position
    name: ActivationName
    grad_output: View
    saved: View  # What autograd saved in the forward pass: a ReLU's output, or a SiLU's input.


def match_activation(flow: Flow, position: Position, value: View) -> ActivationForward | None:
    """Match the operation at `position` as a supported activation of `value`."""
    operation = flow[position]
    if flow.kind(position) not in _FORWARD or operation.args != (value,) or operation.kwargs:
        return None
    result = operation.results[0]
    if not result or not are_channel_rows(value, result):
        return None
    return ActivationForward(position, _FORWARD[operation.kind], result)


def match_activation_backward(flow: Flow, gradient: View, before: Position) -> ActivationBackward | None:
    """Match the operation that produced `gradient` as the backward of a supported activation."""
    position = flow.producer(gradient, before, _BACKWARD)
    if not position:
        return None
    operation = flow[position]
    grad_output, saved = operation.args[:2]
    if not operation.allocates or operation.argument("threshold") or not are_channel_rows(gradient, grad_output, saved):
        return None
    return ActivationBackward(position, _BACKWARD[operation.kind], grad_output, saved)
