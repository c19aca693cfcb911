"""Data as the trainer sees it: numbered samples, from which any batch can be taken."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .normalization import ImageNormalization

Batch = tuple[Tensor, ...]  # The inputs and then the target, unless `Data.nested` arranges them differently.
IGNORED_LABEL = -100  # cross_entropy's ignore_index.
_HELD_OUT_FRACTION = 0.2


class Samples(Protocol):
    """A data set that is indexed by whole batches."""

    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Batch:
        """Return the batch of the samples with these indices."""


@dataclass(frozen=True)
class TensorSamples:
    """Samples held in memory, as tensors with one row for each."""

    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, indices: Tensor) -> Batch:
        return tuple(tensor[indices] for tensor in self.tensors)


@dataclass(frozen=True)
class SampleSubset:
    """The samples of `source` that have these indices."""

    source: Samples
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Tensor) -> Batch:
        return self.source.take(self.indices[indices])


@dataclass(frozen=True)
class Data:
    """Training and held-out samples, and how to turn them into the network's inputs."""

    name: str
    train: Samples
    held_out: Samples
    classes: int | None = None
    synthetic: bool = False
    fit_to: tuple[int, ...] | None = None  # If set, the inputs are images, and `fit_images` gives them this shape.
    value_range: tuple[float, float] = (-1.0, 1.0)  # Of those images, once they are floats.
    pixel_range: tuple[float, float] | None = (-1.0, 1.0)  # The floats that mean black and white, if that is known.
    zero: float = 0.0  # The network gets (image - zero) × gain.
    gain: float = 1.0
    normalization: ImageNormalization | None = None  # What the network's weights expect. It needs `pixel_range`.
    reading: str | None = None  # For the user: which classes, splits and values were read.
    warnings: tuple[str, ...] = ()
    nested: Callable[[tuple[Any, ...]], Any] = tuple  # Gives a batch the structure of a sample, such as a dictionary.
    splittable: bool = True  # Each tensor of a batch has one row per sample, so the batch can be split.
    fixed_shapes: bool = True  # All batches are known to have the same shapes.


def split(samples: Samples) -> tuple[Samples, Samples]:
    """Return training and held-out samples. The split ignores the run's seed, so that accuracies can be compared."""
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    held_out_count = int(len(samples) * _HELD_OUT_FRACTION)
    return SampleSubset(samples, order[held_out_count:]), SampleSubset(samples, order[:held_out_count])


def fit_images(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize (N, C, H, W) images to floats of shape (N, *shape). Bytes are scaled to lie from -1 to 1."""
    images = images / 127.5 - 1 if images.dtype == torch.uint8 else images.float()
    count = len(images)
    same_size = images[0].numel() == math.prod(shape)
    both_are_images = len(shape) == 3 and images.dim() == 4
    if images.shape[1:] == shape or (same_size and not both_are_images):
        return images.reshape(count, *shape)
    if len(shape) < 3 or images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True)
    if len(shape) == 1:  # The smallest square that has enough pixels, flattened.
        side = math.isqrt(shape[0] - 1) + 1
        return functional.interpolate(images, (side, side), mode="bilinear").flatten(1)[:, : shape[0]]
    images = functional.interpolate(images, shape[-2:], mode="bilinear", antialias=images.shape[-1] > shape[-1])
    if len(shape) == 2:
        return images[:, 0]
    frame_dims = [1] * (len(shape) - 3)  # A video repeats the image in each frame.
    return images.reshape(count, -1, *frame_dims, *shape[-2:]).expand(count, *shape)
