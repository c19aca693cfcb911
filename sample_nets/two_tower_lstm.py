"""Two independent LSTMs: one reads an image's rows, the other its columns."""

import torch
from torch import Tensor, nn


class Tower(nn.Module):
    """Encodes a sequence as the mean of an LSTM's outputs."""

    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(in_features, width, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, sequence: Tensor) -> Tensor:
        outputs, _ = self.lstm(sequence)
        return self.norm(outputs.mean(1))


class TwoTowerLstm(nn.Module):
    """Classifies an image from the concatenated outputs of two towers."""

    input_shape = (16, 16)

    def __init__(self, width: int = 128, classes: int = 10) -> None:
        super().__init__()
        self.rows = Tower(16, width)
        self.columns = Tower(16, width)
        self.classifier = nn.Linear(2 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(torch.cat([self.rows(images), self.columns(images.transpose(1, 2))], dim=1))
