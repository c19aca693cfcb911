"""Data as the trainer sees it: numbered samples, from which any batch can be taken."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

Batch = tuple[Tensor, ...]  # The inputs, then the target, unless `Data.nested` says otherwise.
IGNORED_LABEL = -100  # cross_entropy skips it.
_HELD_OUT_SHARE = 0.2


class Samples(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Batch: ...


@dataclass(frozen=True)
class TensorSamples:
    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, indices: Tensor) -> Batch:
        return tuple(tensor[indices] for tensor in self.tensors)


@dataclass(frozen=True)
class Subset:
    whole: Samples
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Tensor) -> Batch:
        return self.whole.take(self.indices[indices])


@dataclass(frozen=True)
class Data:
    name: str
    train: Samples
    held_out: Samples
    classes: int | None = None
    synthetic: bool = False
    fit_to: tuple[int, ...] | None = None  # If set, the input is images to be fitted to this shape.
    value_range: tuple[float, float] = (-1.0, 1.0)  # Of those images, once they are floats.
    zero: float = 0.0  # The network gets (image - zero) × gain.
    gain: float = 1.0
    reading: str | None = None  # What was read, and how: classes, splits and values.
    warnings: tuple[str, ...] = ()
    nested: Callable[[tuple[Any, ...]], Any] = tuple  # A batch in the form of its samples, such as a dictionary.
    in_rows: bool = True  # Each tensor of a batch has a row a sample, so the batch can be cut.
    one_shape: bool = True  # All batches are known to have the same shapes.


def split(samples: Samples) -> tuple[Samples, Samples]:
    """Training and held-out samples. The split ignores the run's seed, so that accuracies compare."""
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    held_out = int(len(samples) * _HELD_OUT_SHARE)
    return Subset(samples, order[held_out:]), Subset(samples, order[:held_out])


def fit_images(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Turn (N, C, H, W) images, bytes or floats, into floats of shape (N, *shape)."""
    images = images / 127.5 - 1 if images.dtype == torch.uint8 else images.float()
    count = len(images)
    if images.shape[1:] == shape or (images[0].numel() == math.prod(shape) and (len(shape) != 3 or images.dim() != 4)):
        return images.reshape(count, *shape)
    if len(shape) < 3 or images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True)
    if len(shape) == 1:
        side = math.isqrt(shape[0] - 1) + 1
        return functional.interpolate(images, (side, side), mode="bilinear").flatten(1)[:, : shape[0]]
    images = functional.interpolate(images, shape[-2:], mode="bilinear", antialias=images.shape[-1] > shape[-1])
    if len(shape) == 2:
        return images[:, 0]
    return images.reshape(count, -1, *[1] * (len(shape) - 3), *shape[-2:]).expand(count, *shape)
