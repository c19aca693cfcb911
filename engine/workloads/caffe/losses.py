"""Caffe's loss layers in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .specs import LossSpec

_DEFAULT_IGNORE_INDEX = -100  # That of cross_entropy.


def compute_loss(spec: LossSpec, bottoms: Sequence[Tensor]) -> Tensor:
    """Return a loss layer's value, computed in fp32."""
    batch = len(bottoms[0])
    prediction = bottoms[0].float().reshape(batch, -1)
    target = bottoms[1].reshape(batch, -1)
    if spec.kind == "euclidean":
        return (prediction - target).square().sum() / (2 * batch)
    if spec.kind == "contrastive":
        return _contrastive(spec, prediction, target, similar=bottoms[2])
    if spec.kind == "hinge":
        return _hinge(spec, prediction, target)
    return _cross_entropy(spec, prediction, target)


def _contrastive(spec: LossSpec, first: Tensor, second: Tensor, similar: Tensor) -> Tensor:
    """Pull the embeddings of similar pairs together, and push the others at least the margin apart."""
    squared_distance = (first - second).square().sum(1)
    if spec.legacy:
        dissimilar_loss = (spec.margin - squared_distance).relu()
    else:
        distance = (squared_distance + 1e-12).sqrt()  # The square root has no finite gradient at 0.
        dissimilar_loss = (spec.margin - distance).relu().square()
    return torch.where(similar.flatten() != 0, squared_distance, dissimilar_loss).sum() / (2 * len(first))


def _hinge(spec: LossSpec, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the one-versus-all hinge loss."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    violations = (1 + torch.where(is_label, -logits, logits)).relu()
    if spec.squared:
        violations = violations.square()
    return violations.sum() / len(logits)


def _cross_entropy(spec: LossSpec, logits: Tensor, target: Tensor) -> Tensor:
    """Return the softmax or the sigmoid cross-entropy, normalised as the layer asks."""
    if spec.kind == "softmax":
        ignore_index = _DEFAULT_IGNORE_INDEX if spec.ignore_label is None else spec.ignore_label
        total = functional.cross_entropy(logits, target[:, 0].long(), ignore_index=ignore_index, reduction="sum")
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
        if spec.ignore_label is not None:
            losses = losses * (target != spec.ignore_label)
        total = losses.sum()

    if spec.normalization == "VALID" and spec.ignore_label is not None:
        return total / (target != spec.ignore_label).sum().clamp(min=1)
    divisors = {"FULL": target.numel(), "VALID": target.numel(), "BATCH_SIZE": len(logits), "NONE": 1}
    return total / divisors[spec.normalization]
