"""A binary tree over an image's rows. Each node reads only its two children, so subtrees are independent."""

import torch
from torch import Tensor, nn

WIDTH = 64


class TreeNode(nn.Module):
    """Encodes some rows of an image: directly if there is one row, or else by combining the two halves."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.halves = nn.ModuleList()
        if rows > 1:
            self.halves.extend([TreeNode(rows // 2, columns), TreeNode(rows // 2, columns)])
        self.combine = nn.Linear(2 * WIDTH if self.halves else columns, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, rows: Tensor) -> Tensor:
        if self.halves:
            encoded = [half(part) for half, part in zip(self.halves, rows.chunk(2, dim=1), strict=True)]
            features = torch.cat(encoded, dim=1)
        else:
            features = rows[:, 0]
        return self.norm(self.combine(features)).tanh()


class TreeNet(nn.Sequential):
    """A tree of encoders and a linear classifier."""

    input_shape = (8, 8)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.root = TreeNode(*self.input_shape)
        self.classifier = nn.Linear(WIDTH, classes)
