"""The default loss, and reading class scores out of whatever a network returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..errors import InputError

AUXILIARY_WEIGHT = 0.3  # As GoogLeNet was trained.
_MAIN_KEYS = ("logits", "out", "output", "scores", "pred")


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors in a tensor, tuple or dictionary, with the main one first."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = [output[key] for key in sorted(output, key=lambda key: key not in _MAIN_KEYS)]
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in output_tensors(item)]
    return []


def class_scores(output: Any) -> Tensor | None:
    """The main output as (batch, classes), or None if it has another form."""
    main = next(iter(output_tensors(output)), None)
    if main is None or main.dim() < 2 or main.shape[2:].numel() != 1:
        return None
    return main.flatten(1)


def classification_loss(output: Any, labels: Tensor) -> Tensor:
    """Cross-entropy. Any further output of the main one's shape counts as an auxiliary head."""
    scores = class_scores(output)
    tensors = output_tensors(output)
    if scores is None or len(scores) != len(labels):
        found = f"shape {tuple(tensors[0].shape)}" if tensors else type(output).__name__
        raise InputError(
            f"Expected class scores of shape ({len(labels)}, classes) from the network, and got {found}. "
            "For another kind of output, return a Workload with its own loss and data."
        )
    loss = functional.cross_entropy(scores, labels)
    for head in tensors[1:]:
        if head.shape == tensors[0].shape:
            loss = loss + AUXILIARY_WEIGHT * functional.cross_entropy(head.flatten(1), labels)
    return loss
