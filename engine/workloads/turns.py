"""A step's turns: each a loss, the parameters that it trains, and their optimizer. Most steps have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..spec.settings import Settings
from .workload import DetailedWorkload

MOMENTUM = 0.9


@dataclass(frozen=True, eq=False)
class Turn:
    loss: Callable[..., Tensor]  # Of the batch's tensors.
    parameters: list[nn.Parameter]
    optimizer: torch.optim.Optimizer


def make_turns(workload: DetailedWorkload, settings: Settings, losses: Sequence[Callable[..., Tensor]]) -> list[Turn]:
    """`losses` has each turn's as a function of the batch. A loss's own parameters train in its turn."""
    if workload.turns and workload.loss:
        raise InputError("A Workload takes either a loss or turns, not both.")
    unclaimed = {id(parameter) for parameter in workload.model.parameters()}
    seen, turns = set(unclaimed), []
    whole: list[tuple[nn.Module, object]] = [(workload.model, workload.loss)]
    for (module, given), loss in zip(workload.turns or whole, losses, strict=True):
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not unclaimed.issuperset(map(id, parameters)):
            raise InputError("Each turn must train a part of the Workload's model that no other turn trains.")
        unclaimed.difference_update(map(id, parameters))
        if isinstance(owner := getattr(given, "__self__", given), nn.Module):
            parameters += [one for one in owner.parameters() if one.requires_grad and id(one) not in seen]
            seen.update(map(id, parameters))
        if not parameters:
            raise InputError("The network has no parameter to train.")
        turns.append(Turn(loss, parameters, _optimizer(parameters, workload, settings)))
    return turns


def _optimizer(parameters: list[nn.Parameter], workload: DetailedWorkload, settings: Settings) -> torch.optim.Optimizer:
    by_rate: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        rate = (workload.lr or settings.learning_rate) * workload.lr_multiplier(parameter)
        by_rate.setdefault(rate, []).append(parameter)
    decay = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    groups = [{"params": members, "lr": rate, **decay} for rate, members in by_rate.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, fused=True)
    return torch.optim.AdamW(groups, fused=True, capturable=parameters[0].is_cuda)
