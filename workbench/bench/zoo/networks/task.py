"""What a builder returns, and the losses and data that several builders share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 100
TINY_VOCABULARY = 48


@dataclass(frozen=True)
class Task:
    """A model, and one batch for it: the model's inputs, and then the target."""

    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[[Any, Tensor], Tensor] = functional.cross_entropy

    def compute_loss(self, *batch: Tensor) -> Tensor:
        *inputs, target = batch
        return self.loss(self.model(*inputs), target)


class Logits(nn.Module):
    """Calls a transformers model with its inputs under these keywords, and returns only the logits."""

    def __init__(self, model: nn.Module, *keywords: str) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.keywords, inputs, strict=True))).logits


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(prediction.float(), target)


def random_tokens(vocabulary: int, batch: int, *lengths: int) -> tuple[Tensor, ...]:
    """Return a batch of random token ids for each length."""
    return tuple(torch.randint(vocabulary, (batch, length)) for length in lengths)
