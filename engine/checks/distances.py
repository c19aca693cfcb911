"""Norms of, and distances between, the tensors that a step leaves behind."""

import math

import torch
from torch import Tensor

from ..tape.tape import Key, Tensors

# A gradient that is zero but for rounding is measured against this share of a typical one.
_FLOOR = 1e-3


def of_kinds(outcome: Tensors, *kinds: str) -> Tensors:
    return {key: tensor for key, tensor in outcome.items() if key.kind in kinds}


def whole_gradient_error(actual: Tensors, expected: Tensors) -> float:
    """The distance between all gradients taken as one vector, relative to its norm."""
    ours, theirs = of_kinds(actual, "gradient"), of_kinds(expected, "gradient")
    return math.hypot(*distances_between(ours, theirs).values()) / (math.hypot(*norms_of(theirs).values()) or 1.0)


def norms_of(tensors: Tensors) -> dict[Key, float]:
    """Of the finite values alone, since a mask's -inf says nothing of a tensor's size."""
    return _norms({key: torch.where(tensor.isfinite(), tensor, 0) for key, tensor in tensors.items()})


def distances_between(actual: Tensors, expected: Tensors) -> dict[Key, float]:
    """A tensor that only one side has is infinitely far, and so is another random state."""
    shared = [key for key in actual if key in expected and actual[key].shape == expected[key].shape]
    distances = dict.fromkeys(actual | expected, math.inf) | _norms({k: minus(actual[k], expected[k]) for k in shared})
    return {key: math.inf if key.kind == "random state" and far else far for key, far in distances.items()}


def minus(tensor: Tensor, other: Tensor) -> Tensor:
    """It is zero where both hold the same infinity, or both NaN."""
    if tensor.dtype == torch.bool:
        return tensor != other
    return torch.where((tensor == other) | (tensor.isnan() & other.isnan()), 0, tensor - other)


def _norms(tensors: Tensors) -> dict[Key, float]:
    norms = [torch.linalg.vector_norm(t.to(torch.promote_types(t.dtype, torch.float64))) for t in tensors.values()]
    return dict(zip(tensors, torch.stack(norms).tolist() if norms else [], strict=True))


def scales_of(expected: Tensors) -> dict[Key, float]:
    """Each tensor's norm, but no less than a floor set by the other tensors of its kind."""
    norms = norms_of(expected)
    typical = {}
    for kind in {key.kind for key in expected}:
        keys = [key for key, tensor in expected.items() if key.kind == kind and tensor.is_floating_point()]
        values = sum(expected[key].numel() for key in keys)
        typical[kind] = math.hypot(*(norms[key] for key in keys)) / math.sqrt(values or 1)
    floors = {key: _FLOOR * typical[key.kind] * math.sqrt(tensor.numel()) for key, tensor in expected.items()}
    return {key: max(norm, floors[key], 1e-30) for key, norm in norms.items()}
