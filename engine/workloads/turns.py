"""The turns of a step: each is a loss, the parameters that it trains, and their optimizer. A GAN's step has two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..spec.settings import Settings
from .data_parallel import DataParallelLoss
from .workload import DetailedWorkload

MOMENTUM = 0.9


@dataclass(frozen=True, eq=False)
class Turn:
    loss: Callable[..., Tensor]  # Called with the batch's tensors.
    parameters: list[nn.Parameter]
    optimizer: torch.optim.Optimizer
    data_parallel: DataParallelLoss | None = None


def make_turns(workload: DetailedWorkload, settings: Settings, losses: Sequence[Callable[..., Tensor]]) -> list[Turn]:
    """Return a Turn for each of `losses`. If a loss is a module, its own parameters train in its turn."""
    if workload.turns and workload.loss:
        raise InputError("A Workload takes either a loss or turns, not both.")
    for name, layer in workload.model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise InputError(f"Layer '{name}' has a sparse gradient, which cannot be replayed. Pass sparse=False.")
    unclaimed = {id(parameter) for parameter in workload.model.parameters()}
    known = set(unclaimed)
    turns = []
    single_turn: list[tuple[nn.Module, object]] = [(workload.model, workload.loss)]
    for (module, user_loss), loss in zip(workload.turns or single_turn, losses, strict=True):
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not unclaimed.issuperset(map(id, parameters)):
            raise InputError("Each turn must train a part of the Workload's model that no other turn trains.")
        unclaimed.difference_update(map(id, parameters))
        loss_module = getattr(user_loss, "__self__", user_loss)
        if isinstance(loss_module, nn.Module):
            parameters += [p for p in loss_module.parameters() if p.requires_grad and id(p) not in known]
            known.update(map(id, parameters))
        if not parameters:
            raise InputError("The network has no parameter to train.")
        turns.append(Turn(loss, parameters, _make_optimizer(parameters, workload, settings)))
    return turns


def _make_optimizer(
    parameters: list[nn.Parameter], workload: DetailedWorkload, settings: Settings
) -> torch.optim.Optimizer:
    by_learning_rate: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        learning_rate = (workload.lr or settings.learning_rate) * workload.lr_multiplier(parameter)
        by_learning_rate.setdefault(learning_rate, []).append(parameter)
    decay = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    groups = [{"params": members, "lr": learning_rate, **decay} for learning_rate, members in by_learning_rate.items()]
    is_real = not any(parameter.is_complex() for parameter in parameters)  # Only such weights have a fused update.
    if settings.precision == "fp16" and not is_real:
        raise InputError(
            "The network has complex weights, whose gradients GradScaler cannot unscale. Use bf16 or fp32."
        )
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, fused=is_real or None)
    return torch.optim.AdamW(groups, fused=is_real or None, capturable=is_real and parameters[0].is_cuda)
