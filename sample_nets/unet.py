"""A U-Net that gives each pixel a class: paper, or one of the ten digits.

Its skip connections carry no work, so it is nearly a chain. Weight gradients are what can overlap.
"""

from functools import partial

import torch
from torch import Tensor, nn

from lanework.engine import Workload
from lanework.engine.workloads.data.outlined import digit_masks
from lanework.engine.workloads.workload import DetailedWorkload

from .blocks import ConvUnit

SHAPE, WIDTH, CLASSES = (1, 16, 16), 16, 11


def level(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(ConvUnit(inputs, outputs, 3), ConvUnit(outputs, outputs, 3))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (WIDTH, 2 * WIDTH)
        self.down = nn.ModuleList([level(SHAPE[0], WIDTH), level(WIDTH, 2 * WIDTH)])
        self.pool = nn.MaxPool2d(2)
        self.bottom = level(2 * WIDTH, 4 * WIDTH)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in reversed(widths))
        self.up = nn.ModuleList(level(2 * width, width) for width in reversed(widths))
        self.classifier = nn.Conv2d(WIDTH, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = images, []
        for down in self.down:
            skips.append(down(features))
            features = self.pool(skips[-1])
        features = self.bottom(features)
        for grow, up in zip(self.grow, self.up, strict=True):
            features = up(torch.cat([grow(features), skips.pop()], 1))
        return self.classifier(features)


def unet() -> Workload:
    """With images and masks of your own, this is `Workload(UNet(), data=(images, masks))`."""
    return DetailedWorkload(UNet(), read_data=partial(digit_masks, usual_shape=SHAPE))
