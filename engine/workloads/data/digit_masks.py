"""Make targets for segmentation and detection from the ink of handwritten digits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...spec.settings import Settings
from ..workload import Workload
from .datasets import load_data
from .samples import Batch, Data, Samples, fit_images

_SUPPORTED_DATA = (None, "digits", "mnist", "synthetic")


@dataclass(frozen=True)
class _MaskedDigits:
    """Images with a label for each pixel: 0 for the background, and the digit plus one for ink."""

    samples: Samples
    size: tuple[int, ...]
    ink_threshold: float

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Tensor) -> Batch:
        images, labels = self.samples.take(indices)
        is_ink = fit_images(images, (1, *self.size))[:, 0] > self.ink_threshold
        return images, is_ink * (labels + 1)[:, None, None]


def digit_masks(settings: Settings, default_shape: tuple[int, ...]) -> Data:
    """Return digits with segmentation masks, of `default_shape` unless the settings give a shape."""
    shape = settings.input_shape or default_shape
    if settings.data not in _SUPPORTED_DATA:
        raise InputError(
            f"This network needs a label for each pixel, which {settings.data} lacks. Use digits, mnist or synthetic, "
            "whose masks are drawn from the ink, or a Workload with your own images and masks."
        )
    if len(shape) != 3:
        raise InputError("For this network, --input-shape is channels, height and width, such as 3,224,224.")
    data = load_data(Workload(nn.Identity(), input_shape=shape), settings)
    ink_threshold = sum(data.value_range) / 2
    return replace(
        data,
        train=_MaskedDigits(data.train, shape[1:], ink_threshold),
        held_out=_MaskedDigits(data.held_out, shape[1:], ink_threshold),
        classes=(data.classes or 0) + 1,
        reading=f"{data.reading} Each pixel is labelled: 0 for the background, and the class plus one for ink.",
    )


def detection_target(mask: Tensor) -> dict[str, Tensor]:
    """Return one image's target for a torchvision detector: a box around the ink, its class and its mask."""
    is_ink = mask > 0
    height, width = mask.shape
    inked_columns = is_ink.any(0).byte()
    inked_rows = is_ink.any(1).byte()
    # argmax finds the first 1. Unlike nonzero, it gives a shape that does not depend on the values.
    left = inked_columns.argmax()
    top = inked_rows.argmax()
    right = width - inked_columns.flip(0).argmax()
    bottom = height - inked_rows.flip(0).argmax()
    box = torch.stack([left, top, right, bottom]).float()
    return {"boxes": box[None], "labels": mask.max()[None].clamp(min=1), "masks": is_ink[None].byte()}
