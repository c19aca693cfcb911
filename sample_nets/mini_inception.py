"""A small Inception network. The four branches of a block are independent of each other."""

import torch
from torch import Tensor, nn

from .blocks import ConvUnit


class InceptionBlock(nn.Module):
    """Concatenates a 1×1, a 3×3, a 5×5 and a pooling branch."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.point = ConvUnit(in_channels, width, 1)
        self.small = nn.Sequential(ConvUnit(in_channels, width, 1), ConvUnit(width, width, 3))
        self.large = nn.Sequential(ConvUnit(in_channels, width // 2, 1), ConvUnit(width // 2, width, 5))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, padding=1), ConvUnit(in_channels, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.point(x), self.small(x), self.large(x), self.pooled(x)], dim=1)


class MiniInception(nn.Sequential):
    """A stem, three Inception blocks and a linear classifier."""

    input_shape = (3, 32, 32)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = ConvUnit(3, 32, 3, stride=2)
        self.block1 = InceptionBlock(32, 16)
        self.pool = nn.MaxPool2d(2)
        self.block2 = InceptionBlock(64, 16)
        self.block3 = InceptionBlock(64, 32)
        self.average = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.classifier = nn.Linear(128, classes)
