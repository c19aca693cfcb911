"""Finding the shape of one sample for a network that does not say."""

import math

import torch
from torch import nn

from ..errors import InputError
from .as_given import evaluating
from .user_code import describe
from .workload import Workload

_COMMON_SIDES = (32, 28, 64, 224, 227, 299)


def input_shape_of(workload: Workload, preferred: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """The declared shape; else the first that works, of `preferred` and some common ones."""
    model = workload.model
    if declared := workload.input_shape or getattr(model, "input_shape", None):
        return tuple(declared)
    failure = ""
    for shape in filter(None, [preferred, *_candidates(model)]):
        try:
            with evaluating(model), torch.no_grad():
                model(torch.zeros(2, *shape, device=next(model.parameters()).device))
        except Exception as error:  # noqa: BLE001 - any refusal means "not this shape"; the first is shown.
            failure = failure or f" With {','.join(map(str, shape))}: {describe(error)}"
        else:
            return shape
    raise InputError(f"Cannot tell the network's input shape. Give one, as in --input-shape 3,32,32.{failure}")


def _candidates(model: nn.Module) -> list[tuple[int, ...]]:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            return [(module.in_channels or 3, side, side) for side in _COMMON_SIDES]
        if isinstance(module, nn.Conv1d):
            return [(module.in_channels or 1, length) for length in (64, 128, 784)]
        if isinstance(module, nn.RNNBase):
            return [(16, module.input_size)]
        if isinstance(module, nn.Linear):
            width = module.in_features or 64
            side = math.isqrt(width)
            return [(width,), (1, side, side), (16, width)]
    return []
