"""How the trained network does on the samples that were held out."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ..errors import InputError
from .data.samples import IGNORED_LABEL, Batch
from .forms import Objective
from .objective import class_scores
from .user_code import blaming_user


@dataclass(frozen=True)
class Evaluation:
    accuracy: float | None = None  # Of samples or of pixels. None if the task is not to classify those.
    loss: float | None = None
    no_loss_because: str | None = None


def evaluate(objective: Objective, batches: Iterable[Batch], outputs: int | None) -> Evaluation:
    """Call it in eval mode. If `outputs` is given, the loss cannot take a label beyond it."""
    right = classified = weight = 0
    total, no_loss_because = 0.0, None
    for batch in batches:
        output, labels = objective.output(batch), objective.call(batch).target
        counted = labels != IGNORED_LABEL if isinstance(labels, Tensor) and not labels.is_floating_point() else None
        scores = class_scores(output, labels)
        # A row of tokens has no accuracy: only the network knows whether its labels are shifted by one.
        if counted is not None and scores is not None and scores.dim() == labels.dim() + 1 != 3:
            right += int((scores.argmax(1) == labels).sum())
            classified += int(counted.sum())
        if counted is not None and outputs and bool((counted & ((labels < 0) | (labels >= outputs))).any()):
            no_loss_because = f"a held-out label lies beyond the network's {outputs} outputs"
        share = len(batch[0]) if counted is None else int(counted.sum())
        if share and no_loss_because is None:
            try:
                with blaming_user("in eval mode, the loss fails"):
                    total += share * float(objective.loss_of(output, batch))
                weight += share
            except InputError as error:
                no_loss_because = str(error) if error.__cause__ else "in eval mode, the network gives none"
        if no_loss_because and not classified:
            break
    loss = total / weight if weight and not no_loss_because and abs(total) < float("inf") else None
    return Evaluation(right / classified if classified else None, loss, no_loss_because)
