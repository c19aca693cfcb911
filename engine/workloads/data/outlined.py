"""Targets for segmentation and detection, drawn from the ink of handwritten digits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...spec.settings import Settings
from ..workload import Workload
from .datasets import load_data
from .samples import Batch, Data, Samples, fit_images

_INKED = (None, "digits", "mnist", "synthetic")


@dataclass(frozen=True)
class _Masks:
    """A pixel's label is 0 for paper, and its digit plus one for ink."""

    samples: Samples
    size: tuple[int, ...]
    ink_above: float

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Tensor) -> Batch:
        images, labels = self.samples.take(indices)
        ink = fit_images(images, (1, *self.size))[:, 0] > self.ink_above
        return images, ink * (labels + 1)[:, None, None]


def digit_masks(settings: Settings, usual_shape: tuple[int, ...]) -> Data:
    shape = settings.input_shape or usual_shape
    if settings.data not in _INKED:
        raise InputError(
            f"This network needs a label for each pixel, which {settings.data} lacks. Use digits, mnist or synthetic, "
            "whose masks are drawn from the ink, or a Workload with your own images and masks."
        )
    if len(shape) != 3:
        raise InputError("For this network, --input-shape is channels, height and width, such as 3,224,224.")
    data = load_data(Workload(nn.Identity(), input_shape=shape), settings)
    train, held_out = (_Masks(one, shape[1:], sum(data.value_range) / 2) for one in (data.train, data.held_out))
    reading = f"{data.reading or ''} Each pixel is labelled: 0 for paper, and the class plus one for ink.".lstrip()
    return replace(data, reading=reading, train=train, held_out=held_out, classes=(data.classes or 0) + 1)


def detection_target(mask: Tensor) -> dict[str, Tensor]:
    """One image's mask as torchvision's detectors take it: a box around the ink, with its class."""
    ink = mask > 0
    height, width = mask.shape
    left, top = ink.any(0).byte().argmax(), ink.any(1).byte().argmax()
    right, bottom = width - ink.any(0).flip(0).byte().argmax(), height - ink.any(1).flip(0).byte().argmax()
    box = torch.stack([left, top, right, bottom]).float()
    return {"boxes": box[None], "labels": mask.max()[None].clamp(min=1), "masks": ink[None].byte()}
