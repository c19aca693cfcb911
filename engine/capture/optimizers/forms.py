"""A parameter group's form, which a tape freezes, and its settings, which a replay reads anew from a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ...kernels.rule import kernel

KINDS = (SGD, Adam, AdamW)
ROW = 8  # Settings of a group. `updates_triton.py` has their order.
_NOT_COVERED = ("amsgrad", "maximize", "differentiable")
_NUMBERS = ("lr", "weight_decay", "momentum", "dampening", "eps")
Group = Mapping[str, Any]


@dataclass(frozen=True)
class Form:
    kind: type[Optimizer]
    decays: bool
    momentum: bool
    dampening: float
    nesterov: bool
    decoupled_weight_decay: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool

    @property
    def state_names(self) -> dict[str, str]:
        """What the optimizer calls each tensor that it keeps for a weight, by the kernels' name for it."""
        if self.kind is SGD:
            return {"velocities": "momentum_buffer"} if self.momentum else {}
        return {"averages": "exp_avg", "squares": "exp_avg_sq", "steps": "step"}

    @property
    def counts_on_host(self) -> bool:
        """Python then works out Adam's bias corrections, in double precision."""
        return self.kind is not SGD and not (self.fused or self.capturable)

    @property
    def for_kernel(self) -> dict[str, Any]:
        """Of the numbers that it reads from the row, the launch needs only whether the decay is zero."""
        numbers = dict.fromkeys(("momentum", "beta1", "beta2", "eps"), 0.0) | {"weight_decay": float(self.decays)}
        flags = {"nesterov": self.nesterov, "coupled": not self.decoupled_weight_decay, "foreach": self.counts_on_host}
        return numbers | flags | {"dampening": self.dampening, "live": True}


def form_of(optimizer: Optimizer, group: Group) -> Form | str:
    """Or why the group's update cannot be recorded."""
    if option := next(filter(group.get, _NOT_COVERED), None):
        return f"it has {option}"
    if not all(isinstance(x, float | int) for x in (*(group.get(n, 0) for n in _NUMBERS), *group.get("betas", ()))):
        return "one of its settings is a tensor, or otherwise no Python number"
    if group.get("nesterov") and group["foreach"] and not group["weight_decay"]:
        return "with nesterov and foreach, it changes the gradients"
    return Form(
        kind=type(optimizer),
        decays=bool(group["weight_decay"]),
        momentum=type(optimizer) is SGD and bool(group["momentum"]),
        dampening=group.get("dampening", 0.0),
        nesterov=group.get("nesterov", False),
        decoupled_weight_decay=group.get("decoupled_weight_decay", False),
        foreach=group["foreach"],
        fused=group["fused"],
        capturable=group.get("capturable", False),
    )


def row_of(form: Form, group: Group) -> list[float]:
    rate, decay = group["lr"], group["weight_decay"]
    first, second, epsilon = (group["momentum"], 0.0, 0.0) if form.kind is SGD else (*group["betas"], group["eps"])
    return [rate, decay, first, second, epsilon, 1 - rate * decay, 1 - first, 1 - second]


@kernel("weights", "velocities")
def sgd_step(
    weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor] | None, rate: Tensor, form: Form
) -> None:
    """On a CPU, an operation can read the row itself, and call PyTorch's own code."""
    lr, decay, momentum, *_ = rate.tolist()
    options: dict[str, Any] = {name: getattr(form, name) for name in ("foreach", "fused", "dampening", "nesterov")}
    options |= {"lr": lr, "weight_decay": decay, "momentum": momentum}
    sgd(weights, gradients, list(velocities or ()), maximize=False, **options)


@kernel("weights", "averages", "squares", "steps")
def adam_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    rate: Tensor,
    form: Form,
) -> None:
    options = dict(zip(("lr", "weight_decay", "beta1", "beta2", "eps"), rate.tolist(), strict=False))
    options |= {name: getattr(form, name) for name in ("foreach", "fused", "decoupled_weight_decay")}
    adam(weights, gradients, averages, squares, [], steps, amsgrad=False, maximize=False, **options)
