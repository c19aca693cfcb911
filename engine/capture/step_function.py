"""The input of capture: an ordinary Python function that takes one training step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..spec.settings import Precision
from .state_tensors import StateTensors


@dataclass(frozen=True, eq=False)
class StepFunction:
    """A step function and its optimizers. Capture works out the optional fields by itself where they are left out."""

    function: Callable[..., Any]
    optimizers: Sequence[Optimizer]
    description: str = "the real call"  # What a check's message calls the function.
    model: nn.Module | None = None  # Its submodules give the layers their names.
    parameter_names: Mapping[Tensor, str] = field(default_factory=dict)
    precision: Precision | None = None
    # Objects that the function uses, and that guards could not reach from it, by the label that messages give them.
    roots: Mapping[str, object] = field(default_factory=dict)
    static_inputs: Sequence[Tensor] = ()  # The buffers that replays read the tensor arguments from.
    # Guard the optimizers' hyperparameters as constants. Optimizers with `fused=True` can then be recorded like any
    # other line of the function. Otherwise a replay reads the hyperparameters from a tensor, so that they may change.
    constant_hyperparameters: bool = False
    exact_updates: bool = True  # Record an optimizer only if the replay gives the very same bits.
    may_skip_output: bool = True  # Whether a replay may leave out what the function prints, and what its hooks log.
    state: StateTensors = field(default_factory=StateTensors)  # What captures have found so far.

    def __post_init__(self) -> None:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        self.state.add_trained(parameter for group in groups for parameter in group["params"])
