"""The default loss, and how to find the logits or a loss in whatever a network returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..errors import InputError

AUXILIARY_LOSS_WEIGHT = 0.3  # The weight that GoogLeNet was trained with.
_LOGITS_KEYS = ("logits", "out", "output", "scores", "pred")


def output_tensors(output: Any) -> list[Tensor]:
    """Return the tensors in a tensor, tuple or dictionary. Those under a usual key for logits come first."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = [output[key] for key in sorted(output, key=lambda key: key not in _LOGITS_KEYS)]
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in output_tensors(item)]
    return []


def find_logits(output: Any, labels: Any) -> Tensor | None:
    """Return the output's logits with the classes in dimension 1, or None if it has none that fit these labels."""
    if isinstance(output, Mapping) and "loss" in output and not any(key in output for key in _LOGITS_KEYS):
        return None
    tensors = output_tensors(output)
    if not tensors or not isinstance(labels, Tensor):
        return None
    logits = tensors[0]
    if logits.dim() < 2 or labels.shape[:1] != logits.shape[:1]:
        return None
    if logits.shape[2:].numel() == 1:  # A label for each sample.
        return logits.flatten(1)
    if labels.is_floating_point():
        return None
    if logits.dim() == 3 and labels.shape == logits.shape[:2]:  # A label for each token.
        return logits.transpose(1, 2)
    if labels.shape[1:] == logits.shape[2:]:  # A label for each pixel.
        return logits
    return None


def find_returned_loss(output: Any) -> Tensor | None:
    """Return the loss that the network computed itself, or None.

    That is the entry or attribute named `loss`, or the sum of a dictionary of scalars, or the output's only scalar.
    """
    named_loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named_loss, Tensor):
        return named_loss
    tensors = output_tensors(output)
    scalars = [tensor for tensor in tensors if tensor.dim() == 0 and tensor.is_floating_point()]
    if len(scalars) == 1:
        return scalars[0]
    if isinstance(output, Mapping) and scalars and len(scalars) == len(tensors):  # As torchvision's detectors return.
        return sum(scalars[1:], scalars[0])
    return None


def classification_loss(output: Any, labels: Any) -> Tensor:
    """Return the cross-entropy of the logits, plus that of each auxiliary head: any other output of their shape."""
    tensors = output_tensors(output)
    if find_logits(output, labels) is None:
        actual = f"shape {tuple(tensors[0].shape)}" if tensors else type(output).__name__
        if labels is None:
            expected = "its own loss, as the data has no target,"
        else:
            expected = f"logits of shape ({len(labels)}, classes), or its own loss,"
        raise InputError(
            f"Expected {expected} from the network, and got {actual}. "
            "For another kind of output, return a Workload with its own loss and data."
        )
    main_loss, *auxiliary_losses = (_cross_entropy(head, labels) for head in tensors if head.shape == tensors[0].shape)
    return sum((AUXILIARY_LOSS_WEIGHT * loss for loss in auxiliary_losses), main_loss)


def _cross_entropy(head: Tensor, labels: Tensor) -> Tensor:
    logits = find_logits(head, labels)
    assert logits is not None
    if logits.dim() == 3:  # For tokens, PyTorch's kernel for (N, classes) is far faster than its kernel for images.
        return functional.cross_entropy(logits.transpose(1, 2).flatten(0, 1), labels.flatten())
    return functional.cross_entropy(logits, labels)
