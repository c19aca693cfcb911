"""A network to experiment with: `depth` blocks in a row, each of `branches` independent branches."""

from torch import Tensor, nn

WIDTH = 32


class BranchBlock(nn.ModuleList):
    """Runs several convolutions on the same input, and averages their outputs."""

    def __init__(self, branches: int) -> None:
        super().__init__(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU()) for _ in range(branches))

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first) / len(self)


class Branchy(nn.Sequential):
    """A stem, `depth` blocks of parallel branches, and a linear classifier."""

    input_shape = (3, 32, 32)

    def __init__(self, depth: int = 2, branches: int = 3, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 4, stride=4)
        for number in range(1, depth + 1):
            self.add_module(f"block{number}", BranchBlock(branches))
        self.flatten = nn.Flatten()
        self.classifier = nn.Linear(WIDTH * 8 * 8, classes)
