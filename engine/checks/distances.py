"""Norms of the tensors that a step leaves behind, and distances between two sets of them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..tape.tape import Key, Tensors

# A tensor that is zero but for rounding is measured against this share of a typical tensor of its kind.
_SCALE_FLOOR = 1e-3


def of_kinds(outcome: Tensors, *kinds: str) -> Tensors:
    return {key: tensor for key, tensor in outcome.items() if key.kind in kinds}


def whole_gradient_error(actual: Tensors, expected: Tensors) -> float:
    """Return the distance between all gradients taken as one vector, relative to the expected one's norm."""
    actual, expected = of_kinds(actual, "gradient"), of_kinds(expected, "gradient")
    distance = math.hypot(*distances_between(actual, expected).values())
    return distance / (math.hypot(*norms_of(expected).values()) or 1.0)


def norms_of(tensors: Tensors) -> dict[Key, float]:
    """Return each tensor's norm over its finite values, since the -inf of a mask says nothing about its size."""
    return _norms((key, torch.where(tensor.isfinite(), tensor, 0)) for key, tensor in tensors.items())


def distances_between(actual: Tensors, expected: Tensors) -> dict[Key, float]:
    """Return the norm of each difference. It is infinite for a tensor that one side lacks, or another random state."""
    shared = [key for key in actual if key in expected and actual[key].shape == expected[key].shape]
    distances = dict.fromkeys(actual | expected, math.inf)
    distances |= _norms((key, difference(actual[key].to(expected[key].device), expected[key])) for key in shared)
    return {key: math.inf if key.kind == "random state" and value else value for key, value in distances.items()}


def difference(tensor: Tensor, other: Tensor) -> Tensor:
    """Return `tensor - other`, but zero where both hold the same infinity or both hold NaN."""
    if tensor.dtype == torch.bool:
        return tensor != other
    return torch.where((tensor == other) | (tensor.isnan() & other.isnan()), 0, tensor - other)


def scales_of(expected: Tensors) -> dict[Key, float]:
    """Return what each tensor's error is measured against: its norm, with a floor set by the others of its kind."""
    norms = norms_of(expected)
    typical_values = {}
    for kind in {key.kind for key in expected}:
        keys = [key for key, tensor in expected.items() if key.kind == kind and tensor.is_floating_point()]
        count = sum(expected[key].numel() for key in keys)
        typical_values[kind] = math.hypot(*(norms[key] for key in keys)) / math.sqrt(count or 1)
    return {
        key: max(norm, _SCALE_FLOOR * typical_values[key.kind] * math.sqrt(expected[key].numel()), 1e-30)
        for key, norm in norms.items()
    }


def _norms(tensors: Iterable[tuple[Key, Tensor]]) -> dict[Key, float]:
    """Return norms in double precision. Each tensor is dropped before the next is made."""
    norms = {
        key: torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float64)))
        for key, tensor in tensors
    }
    return {key: norm.item() for key, norm in norms.items()}
