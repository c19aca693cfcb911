"""Measure the trained network's accuracy and loss on the held-out samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import InputError
from .data.samples import IGNORED_LABEL, Batch
from .forms import Objective
from .objective import find_logits
from .user_code import as_input_error


@dataclass(frozen=True)
class Evaluation:
    """The held-out results. Each is None if it cannot be computed for this network."""

    accuracy: float | None = None  # Over samples, or over pixels for segmentation.
    loss: float | None = None


def evaluate(objective: Objective, batches: Iterable[Batch], outputs: int | None) -> Evaluation:
    """Return the accuracy and the mean loss over `batches`. The caller puts the network in eval mode.

    `outputs` is the network's number of classes, if known. With a label outside that range, there is no loss.
    """
    correct = 0
    classified = 0
    loss_sum = 0.0
    loss_weight = 0
    has_loss = True
    for batch in batches:
        output = objective.output(batch)
        target = objective.call(batch).target
        weight = len(batch[0])
        if isinstance(target, Tensor) and not target.is_floating_point():
            labels = target[target != IGNORED_LABEL]
            weight = len(labels)
            logits = find_logits(output, target)
            # Rows of tokens get no accuracy, because only the network knows whether their labels are shifted by one.
            if logits is not None and logits.dim() == target.dim() + 1 and logits.dim() != 3:
                correct += int((logits.argmax(1) == target).sum())
                classified += len(labels)
            if outputs and bool(((labels < 0) | (labels >= outputs)).any()):
                has_loss = False
        if has_loss and weight:
            loss = _loss_or_none(objective, output, batch)
            if loss is None:
                has_loss = False
            else:
                loss_sum += weight * loss
                loss_weight += weight
        if not has_loss and not classified:
            break
    return Evaluation(
        accuracy=correct / classified if classified else None,
        loss=loss_sum / loss_weight if has_loss and loss_weight and math.isfinite(loss_sum) else None,
    )


def _loss_or_none(objective: Objective, output: Any, batch: Batch) -> float | None:
    """Return the batch's loss, or None if it exists only in training mode, as a detector's does."""
    try:
        with as_input_error("The loss fails in eval mode"):
            return float(objective.loss_of(output, batch))
    except InputError:
        return None
