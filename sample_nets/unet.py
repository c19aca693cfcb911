"""A U-Net that classifies each pixel as background or as one of the ten digits.

Its skip connections do no work, so it is nearly a chain. What can overlap is the weight gradients.
"""

from functools import partial

import torch
from torch import Tensor, nn

from lanework.engine import Workload
from lanework.engine.workloads.data.digit_masks import digit_masks
from lanework.engine.workloads.workload import DetailedWorkload

from .blocks import ConvUnit

SHAPE = (1, 16, 16)
WIDTH = 16
CLASSES = 11


def double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(ConvUnit(in_channels, out_channels, 3), ConvUnit(out_channels, out_channels, 3))


class UNet(nn.Module):
    """Two downsampling levels and two upsampling levels, joined by skip connections."""

    def __init__(self) -> None:
        super().__init__()
        widths = (WIDTH, 2 * WIDTH)
        self.down = nn.ModuleList([double_conv(SHAPE[0], WIDTH), double_conv(WIDTH, 2 * WIDTH)])
        self.pool = nn.MaxPool2d(2)
        self.bottom = double_conv(2 * WIDTH, 4 * WIDTH)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in reversed(widths))
        self.up = nn.ModuleList(double_conv(2 * width, width) for width in reversed(widths))
        self.classifier = nn.Conv2d(WIDTH, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = images
        skips = []
        for down in self.down:
            skips.append(down(features))
            features = self.pool(skips[-1])
        features = self.bottom(features)
        for grow, up in zip(self.grow, self.up, strict=True):
            features = up(torch.cat([grow(features), skips.pop()], 1))
        return self.classifier(features)


def unet() -> Workload:
    """Return the model with digit masks as data. For your own, use `Workload(UNet(), data=(images, masks))`."""
    return DetailedWorkload(UNet(), read_data=partial(digit_masks, default_shape=SHAPE))
