"""Norms of the tensors that a step leaves behind, and distances between two sets of them."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..runtime.chunks import chunks_of
from ..tape.tape import Key
from .digests import Digests

T = TypeVar("T")

# A tensor that is zero but for rounding is measured against this share of a typical tensor of its kind.
_SCALE_FLOOR = 1e-3


def of_kinds(outcome: dict[Key, T], *kinds: str) -> dict[Key, T]:
    return {key: value for key, value in outcome.items() if key.kind in kinds}


def whole_gradient_norm(outcome: Digests) -> float:
    """Return the norm of all gradients taken as one vector."""
    return math.hypot(*(digest.norm for digest in of_kinds(outcome, "gradient").values()))


def whole_gradient_error(actual: Digests, expected: Digests) -> float:
    """Return the distance between all gradients taken as one vector, relative to the expected one's norm."""
    distances = distances_between(of_kinds(actual, "gradient"), of_kinds(expected, "gradient"))
    return math.hypot(*distances.values()) / (whole_gradient_norm(expected) or 1.0)


def distances_between(actual: Digests, expected: Digests) -> dict[Key, float]:
    """Return the norm of each difference. It is infinite for a tensor that one side lacks, or another random state."""
    distances = dict.fromkeys(actual | expected, math.inf)
    distances |= {key: digest.distance_to(expected[key]) for key, digest in actual.items() if key in expected}
    return {key: math.inf if key.kind == "random state" and value else value for key, value in distances.items()}


def exact_distance(tensor: Tensor, other: Tensor) -> float:
    """Return the norm of the difference of two floating-point tensors of one shape."""

    def distance_by(subtract: Callable[[Tensor, Tensor], Tensor]) -> float:
        pairs = zip(chunks_of(tensor), chunks_of(other), strict=True)
        norms = [torch.linalg.vector_norm(subtract(one.float(), two), dtype=torch.float64) for one, two in pairs]
        return math.hypot(*torch.stack(norms).tolist())

    distance = distance_by(torch.sub)
    return distance if math.isfinite(distance) else distance_by(difference)


def difference(tensor: Tensor, other: Tensor) -> Tensor:
    """Return `tensor - other`, but zero where both hold the same infinity or both hold NaN."""
    if tensor.dtype == torch.bool:
        return tensor != other
    return torch.where((tensor == other) | (tensor.isnan() & other.isnan()), 0, tensor - other)


def scales_of(expected: Digests) -> dict[Key, float]:
    """Return what each tensor's error is measured against: its norm, with a floor set by the others of its kind."""
    typical_values = {}
    for kind in {key.kind for key in expected}:
        digests = [digest for digest in of_kinds(expected, kind).values() if digest.is_floating_point]
        count = sum(digest.shape.numel() for digest in digests)
        typical_values[kind] = math.hypot(*(digest.norm for digest in digests)) / math.sqrt(count or 1)
    return {
        key: max(digest.norm, _SCALE_FLOOR * typical_values[key.kind] * math.sqrt(digest.shape.numel()), 1e-30)
        for key, digest in expected.items()
    }
