"""The default loss, and reading class scores or a loss out of whatever a network returns."""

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


def class_scores(output: Any, labels: Any) -> Tensor | None:
    """The main output with its classes in dimension 1, or None if it has no scores for each of these labels."""
    main = next(iter(output_tensors(output)), None)
    if isinstance(output, Mapping) and "loss" in output and not any(key in output for key in _MAIN_KEYS):
        return None
    if main is None or main.dim() < 2 or not isinstance(labels, Tensor) or labels.shape[:1] != main.shape[:1]:
        return None
    if main.shape[2:].numel() == 1:
        return main.flatten(1)
    if labels.is_floating_point():
        return None
    if main.dim() == 3 and labels.shape == main.shape[:2]:  # A label for each token.
        return main.transpose(1, 2)
    return main if labels.shape[1:] == main.shape[2:] else None  # A label for each pixel.


def own_loss(output: Any) -> Tensor | None:
    """A lone number; the one named `loss`; the sum of a dictionary of numbers; or the only number in a tuple."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named
    tensors = output_tensors(output)
    numbers = [tensor for tensor in tensors if tensor.dim() == 0 and tensor.is_floating_point()]
    if isinstance(output, Mapping) and len(numbers) == len(tensors) > 1:  # As torchvision's detectors give theirs.
        return sum(numbers[1:], numbers[0])
    return numbers[0] if len(numbers) == 1 else None


def classification_loss(output: Any, labels: Any) -> Tensor:
    """Cross-entropy. Any further output of the main one's shape counts as an auxiliary head."""
    tensors = output_tensors(output)
    if class_scores(output, labels) is None:
        found = f"shape {tuple(tensors[0].shape)}" if tensors else type(output).__name__
        wanted = f"class scores of shape ({len(labels)}, classes), or its own loss," if labels is not None else ""
        raise InputError(
            f"Expected {wanted or 'its own loss, as the data has no target,'} from the network, and got {found}. "
            "For another kind of output, return a Workload with its own loss and data."
        )
    main, *auxiliary = (_cross_entropy(head, labels) for head in tensors if head.shape == tensors[0].shape)
    return sum((AUXILIARY_WEIGHT * loss for loss in auxiliary), main)


def _cross_entropy(head: Tensor, labels: Tensor) -> Tensor:
    scores = class_scores(head, labels)
    assert scores is not None
    if scores.dim() == 3:  # Rows of classes are far faster than PyTorch's kernel for images.
        return functional.cross_entropy(scores.transpose(1, 2).flatten(0, 1), labels.flatten())
    return functional.cross_entropy(scores, labels)
