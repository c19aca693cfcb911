"""Finding the activations that Lanework's kernels can take in, in either pass."""

from dataclasses import dataclass
from typing import Literal

from ..tape.tape import View
from .channels import are_rows
from .flow import Flow, Position

Name = Literal["relu", "silu"]
FORWARD: dict[str, Name] = {"relu": "relu", "relu_": "relu", "silu": "silu", "silu_": "silu"}
_BACKWARD: dict[str, Name] = {"threshold_backward": "relu", "silu_backward": "silu"}


@dataclass(frozen=True)
class Activation:
    at: Position
    name: Name
    result: View


@dataclass(frozen=True)
class ActivationBackward:
    at: Position
    name: Name
    gradient: View  # The one that it is given.
    saved: View  # What autograd kept of the forward pass: a ReLU's result, or a SiLU's input.


def activation_of(flow: Flow, at: Position, value: View) -> Activation | None:
    """If the operation at `at` is an activation of `value`."""
    operation = flow[at]
    if flow.kind(at) in FORWARD and operation.args == (value,) and not operation.kwargs:
        result = operation.results[0]
        return Activation(at, FORWARD[operation.kind], result) if result and are_rows(value, result) else None
    return None


def activation_behind(flow: Flow, gradient: View, before: Position) -> ActivationBackward | None:
    """If `gradient` has just come back through an activation."""
    if (
        not (at := flow.producer(gradient, before, _BACKWARD))
        or not flow[at].allocates
        or flow[at].argument("threshold")
    ):
        return None
    given, saved = flow[at].args[:2]
    return ActivationBackward(at, _BACKWARD[flow[at].kind], given, saved) if are_rows(gradient, given, saved) else None
