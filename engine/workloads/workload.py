"""A network, with whatever it needs beyond the defaults."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from .data.samples import Data


@dataclass(frozen=True)
class Workload:
    """What to train.

    model: called as `model(*inputs)`.
    loss: `loss(output, target)`, a mean over the batch. Default: cross-entropy.
    data: a Dataset of `(*inputs, target)` samples, or those as tensors with one row a sample.
        Default: the data that the settings name.
    held_out: more of the same, for accuracy. Default: the fifth of `data` that training leaves out.
    input_shape: one sample's shape, for fitting named data to the model.
    turns: for a step with several optimizers, such as a GAN's, `(submodule, loss)` pairs in place of `loss`.
        In each turn, `loss(*inputs, target)` is computed, and that submodule alone is updated.
    """

    model: nn.Module
    _: KW_ONLY
    loss: Callable[[Any, Tensor], Tensor] | None = None
    data: Dataset[Any] | Sequence[Tensor] | None = None
    held_out: Dataset[Any] | Sequence[Tensor] | None = None
    input_shape: tuple[int, ...] | None = None
    turns: Sequence[tuple[nn.Module, Callable[..., Tensor]]] = ()


@dataclass(frozen=True, kw_only=True)
class DetailedWorkload(Workload):
    """What a network file can say beyond a Workload. It is not public."""

    adapt_data: Callable[[Data], Data] = lambda data: data
    lr: float | None = None  # In place of the optimizer's default.
    lr_multiplier: Callable[[nn.Parameter], float] = lambda parameter: 1.0
    label_limit: int | None = None
    blob_shapes: dict[str, tuple[int, ...]] | None = None
    notes: tuple[str, ...] = ()


def detailed(workload: Workload) -> DetailedWorkload:
    return workload if isinstance(workload, DetailedWorkload) else DetailedWorkload(**vars(workload))
