"""A network, with whatever it needs beyond the defaults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..runs.run import LOSS
from ..spec.settings import Settings
from .data.samples import Data

OwnData: TypeAlias = Dataset[Any] | DataLoader[Any] | Sequence[Any] | Mapping[str, Any] | Tensor


@dataclass(frozen=True)
class Workload:
    """What to train.

    model: called as `model(*inputs)`, or as `model(**sample)` if samples are dictionaries.
    loss: `loss(output, target)`, a mean over the batch; with no target, `loss(output)`. If it is a module, its own
        parameters train too. Default: the loss that the model returns, else cross-entropy.
    data: a Dataset or DataLoader of samples, or those as tensors with one row a sample. A sample is
        `(*inputs, target)`, a lone input, or a dictionary, whose target is named labels, label, targets, target or y.
        Default: the data that the settings name.
    held_out: more of the same, for accuracy and held-out loss. Default: the fifth of `data` that training leaves out.
    input_shape: one sample's shape, for fitting named data to the model.
    turns: for a step with several optimizers, such as a GAN's, `(submodule, loss)` pairs in place of `loss`.
        In each turn, `loss(*inputs, target)` is computed, and that submodule alone is updated.
    """

    model: nn.Module
    _: KW_ONLY
    loss: Callable[..., Tensor] | None = None
    data: OwnData | None = None
    held_out: OwnData | None = None
    input_shape: tuple[int, ...] | None = None
    turns: Sequence[tuple[nn.Module, Callable[..., Tensor]]] = ()


@dataclass(frozen=True, kw_only=True)
class DetailedWorkload(Workload):
    """What a network file can say beyond a Workload. It is not public."""

    adapt_data: Callable[[Data], Data] = lambda data: data
    read_data: Callable[[Settings], Data] | None = None  # For a network that takes no labelled images.
    call: Callable[..., Any] | None = None  # `call(model, *batch)`, for a model that needs its own kind of call.
    pretrained: bool = False
    lr: float | None = None  # In place of the optimizer's default.
    lr_multiplier: Callable[[nn.Parameter], float] = lambda parameter: 1.0
    label_limit: int | None = None
    blob_shapes: dict[str, tuple[int, ...]] | None = None
    notes: tuple[str, ...] = ()

    def modules(self) -> dict[str, nn.Module]:
        """The model, and each loss that is a module or a method of one, by the prefix of their tensors' names."""
        losses = {LOSS: self.loss} | {f"(loss {n})": loss for n, (_, loss) in enumerate(self.turns, 1)}
        owners = {name: getattr(loss, "__self__", loss) for name, loss in losses.items()}
        parts = set(self.model.modules())
        return {"": self.model} | {
            n: one for n, one in owners.items() if isinstance(one, nn.Module) and one not in parts
        }


def detailed(workload: Workload) -> DetailedWorkload:
    return workload if isinstance(workload, DetailedWorkload) else DetailedWorkload(**vars(workload))
