"""What a tape freezes about a parameter group, and the hyperparameters that each replay reads from a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from ...kernels.optimizers.updates import UpdateSettings

SUPPORTED_OPTIMIZERS = (SGD, Adam, AdamW)
ROW_LENGTH = 8  # The hyperparameters of one group. kernels/optimizers/updates_triton.py lists them.
_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable")
_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "dampening", "eps")

ParamGroup = Mapping[str, Any]


@dataclass(frozen=True)
class GroupConfig:
    """The options of a parameter group that decide which operations update it."""

    optimizer_class: type[Optimizer]
    has_weight_decay: bool
    has_momentum: bool
    dampening: float
    nesterov: bool
    decoupled_weight_decay: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool

    @classmethod
    def of(cls, optimizer: Optimizer, group: ParamGroup) -> "GroupConfig":
        return cls(
            optimizer_class=type(optimizer),
            has_weight_decay=bool(group["weight_decay"]),
            has_momentum=type(optimizer) is SGD and bool(group["momentum"]),
            dampening=group.get("dampening", 0.0),
            nesterov=group.get("nesterov", False),
            decoupled_weight_decay=group.get("decoupled_weight_decay", False),
            foreach=group["foreach"],
            fused=group["fused"],
            capturable=group.get("capturable", False),
        )

    @property
    def is_sgd(self) -> bool:
        return self.optimizer_class is SGD

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The keys of each parameter's entry in `optimizer.state`."""
        if self.is_sgd:
            return ("momentum_buffer",) if self.has_momentum else ()
        return "exp_avg", "exp_avg_sq", "step"

    @property
    def counts_steps_on_host(self) -> bool:
        """Whether Adam's step counts are CPU tensors. Python then computes the bias corrections in float64."""
        return not (self.is_sgd or self.fused or self.capturable)

    @property
    def kernel_settings(self) -> UpdateSettings:
        return UpdateSettings(
            dynamic=True,
            weight_decay=float(self.has_weight_decay),
            dampening=self.dampening,
            nesterov=self.nesterov,
            coupled_decay=not self.decoupled_weight_decay,
            foreach_arithmetic=not (self.fused or self.capturable),
        )

    def hyperparameter_row(self, group: ParamGroup) -> list[float]:
        """Return the group's current hyperparameters, in the order that the kernels read them."""
        lr, weight_decay = group["lr"], group["weight_decay"]
        beta1, beta2 = (group["momentum"], 0.0) if self.is_sgd else group["betas"]
        eps = 0.0 if self.is_sgd else group["eps"]
        return [lr, weight_decay, beta1, beta2, eps, 1 - lr * weight_decay, 1 - beta1, 1 - beta2]


def why_unsupported(group: ParamGroup) -> str | None:
    """Return why this group's update cannot be recorded, or None if it can."""
    for option in _UNSUPPORTED_OPTIONS:
        if group.get(option):
            return f"it has {option}"
    values = [*(group.get(name, 0) for name in _HYPERPARAMETERS), *group.get("betas", ())]
    if not all(isinstance(value, float | int) for value in values):
        return "one of its hyperparameters is a tensor, or something else that is not a Python number"
    if group.get("nesterov") and group["foreach"] and not group["weight_decay"]:
        return "with nesterov and foreach, it changes the gradients"
    return None
