"""A small transformer whose tokens are an image's rows. It is a chain, so only weight gradients can overlap."""

import torch
from torch import Tensor, nn

WIDTH = 64
HEADS = 4
DEPTH = 2


class MiniTransformer(nn.Module):
    """Encoder layers, mean pooling over the tokens, and a linear classifier."""

    input_shape = (16, 16)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        tokens, features = self.input_shape
        self.embed = nn.Linear(features, WIDTH)
        self.positions = nn.Parameter(torch.randn(tokens, WIDTH) / 2)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0.0, batch_first=True) for _ in range(DEPTH))
        )
        self.classifier = nn.Linear(WIDTH, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.blocks(self.embed(images) + self.positions).mean(1))
