"""The Workload: a network, with its loss and data where the defaults do not suit it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..runs.run import LOSS
from ..spec.settings import Settings
from .data.samples import Data

UserData: TypeAlias = Dataset[Any] | DataLoader[Any] | Sequence[Any] | Mapping[str, Any] | Tensor


@dataclass(frozen=True)
class Workload:
    """What to train.

    model: called as `model(*inputs)`, or as `model(**sample)` if samples are dictionaries.
    loss: `loss(output, target)`, a mean over the batch; with no target, `loss(output)`. If it is a module, its own
        parameters train too. Default: the loss that the model returns, else cross-entropy.
    data: a Dataset or DataLoader of samples, or tensors with one row per sample. A sample is
        `(*inputs, target)`, a single input, or a dictionary, whose target is named labels, label, targets, target or y.
        Default: the data that the settings name.
    held_out: data in the same form, for accuracy and held-out loss. Default: a fifth of `data`, not trained on.
    input_shape: one sample's shape, to which the data that the settings name is resized.
    turns: for a step with several optimizers, such as a GAN's, `(submodule, loss)` pairs in place of `loss`.
        In each turn, `loss(*inputs, target)` is computed, and that submodule alone is updated.
    """

    model: nn.Module
    _: KW_ONLY
    loss: Callable[..., Tensor] | None = None
    data: UserData | None = None
    held_out: UserData | None = None
    input_shape: tuple[int, ...] | None = None
    turns: Sequence[tuple[nn.Module, Callable[..., Tensor]]] = ()


@dataclass(frozen=True, kw_only=True)
class DetailedWorkload(Workload):
    """A Workload with the further settings that Lanework's own loaders need. It is not public."""

    adapt_data: Callable[[Data], Data] = lambda data: data  # Applied to the data that `load_data` returns.
    read_data: Callable[[Settings], Data] | None = None  # Replaces `load_data`, for text and for masks.
    call: Callable[..., Any] | None = None  # `call(model, *batch)` replaces `model(*inputs)`.
    pretrained: bool = False  # The model already has its published weights.
    lr: float | None = None  # Replaces the optimizer's default learning rate.
    lr_multiplier: Callable[[nn.Parameter], float] = lambda parameter: 1.0
    label_limit: int | None = None  # Labels must be less than this.
    blob_shapes: dict[str, tuple[int, ...]] | None = None  # Of a Caffe network.
    notes: tuple[str, ...] = ()  # For the user.

    def modules(self) -> dict[str, nn.Module]:
        """Return the model, and each loss that is a separate module, keyed by the prefix of their tensors' names."""
        losses = {LOSS: self.loss}
        for number, (_, loss) in enumerate(self.turns, 1):
            losses[f"(loss {number})"] = loss
        submodules = set(self.model.modules())
        modules = {"": self.model}
        for prefix, function in losses.items():
            owner = getattr(function, "__self__", function)  # A loss may be a method of a module.
            if isinstance(owner, nn.Module) and owner not in submodules:
                modules[prefix] = owner
        return modules


def detailed(workload: Workload) -> DetailedWorkload:
    """Return the workload as a DetailedWorkload, with defaults for what it lacks."""
    return workload if isinstance(workload, DetailedWorkload) else DetailedWorkload(**vars(workload))
