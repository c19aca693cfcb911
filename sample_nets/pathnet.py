"""A PathNet: each layer holds many modules, and a path sums a few of them.

The path is fixed here, not evolved. Modules off the path get no gradient and no update.
"""

from torch import Tensor, nn

from .blocks import ConvUnit

PATH = ((0, 2, 3, 5), (1, 2, 4, 5), (0, 1, 3, 4))  # The active modules of each layer.
MODULES_PER_LAYER = 6


class PathLayer(nn.Module):
    """Holds several convolutions, and sums the outputs of the `active` ones."""

    def __init__(self, in_channels: int, out_channels: int, active: tuple[int, ...]) -> None:
        super().__init__()
        self.choices = nn.ModuleList(ConvUnit(in_channels, out_channels, 3, stride=2) for _ in range(MODULES_PER_LAYER))
        self.active = active

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (self.choices[index](x) for index in self.active)
        return sum(others, first)


class PathNet(nn.Sequential):
    """Three path layers and a linear classifier."""

    input_shape = (3, 32, 32)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.layer1 = PathLayer(3, 16, PATH[0])
        self.layer2 = PathLayer(16, 32, PATH[1])
        self.layer3 = PathLayer(32, 32, PATH[2])
        self.flatten = nn.Flatten()
        self.classifier = nn.Linear(32 * 4 * 4, classes)
