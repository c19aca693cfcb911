"""Find the shape of one input sample for a network that does not declare it."""

import math

import torch
from torch import nn

from ..errors import InputError
from .as_given import evaluating
from .user_code import describe
from .workload import Workload

_COMMON_IMAGE_SIDES = (32, 28, 64, 224, 227, 299)
_COMMON_SIGNAL_LENGTHS = (64, 128, 784)
_SEQUENCE_LENGTH = 16
_LAZY_LINEAR_WIDTH = 64


def input_shape_of(workload: Workload, preferred: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Return the declared shape, or else the first that the network accepts, of `preferred` and some common ones."""
    model = workload.model
    declared = workload.input_shape or getattr(model, "input_shape", None)
    if declared:
        return tuple(declared)
    shapes = _common_shapes(model)
    if preferred:
        shapes.insert(0, preferred)
    first_failure = ""
    for shape in shapes:
        try:
            with evaluating(model), torch.no_grad():
                model(torch.zeros(2, *shape, device=next(model.parameters()).device))
        except Exception as error:  # noqa: BLE001 - any error means "not this shape", and the first is shown.
            if not first_failure:
                first_failure = f" With {','.join(map(str, shape))}: {describe(error)}"
        else:
            return shape
    raise InputError(f"Cannot tell the network's input shape. Give one, as in --input-shape 3,32,32.{first_failure}")


def _common_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    """Return shapes that suit the model's first layer. A lazy layer has 0 as its input size."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            return [(module.in_channels or 3, side, side) for side in _COMMON_IMAGE_SIDES]
        if isinstance(module, nn.Conv1d):
            return [(module.in_channels or 1, length) for length in _COMMON_SIGNAL_LENGTHS]
        if isinstance(module, nn.RNNBase):
            return [(_SEQUENCE_LENGTH, module.input_size)]
        if isinstance(module, nn.Linear):
            width = module.in_features or _LAZY_LINEAR_WIDTH
            side = math.isqrt(width)
            return [(width,), (1, side, side), (_SEQUENCE_LENGTH, width)]
    return []
