"""Networks that spend their time on gathering and scattering rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import own_networks
from .task import Task

_DENSE_FEATURES = 13


class ClickPredictor(nn.Module):
    """DLRM: the top MLP sees the dense features' embedding, and the dot products of all the embeddings."""

    def __init__(self, tables: int, rows: int, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.bottom = own_networks.mlp(_DENSE_FEATURES, *hidden, width).append(nn.ReLU())
        self.top = own_networks.mlp(width + (tables + 1) ** 2, *hidden, 1)

    def forward(self, dense: Tensor, categories: Tensor) -> Tensor:
        embeddings = [self.bottom(dense)]
        for table, column in zip(self.tables, categories.unbind(1), strict=True):
            embeddings.append(table(column).to(embeddings[0].dtype))
        stacked = torch.stack(embeddings, 1)
        return self.top(torch.cat([embeddings[0], (stacked @ stacked.mT).flatten(1)], 1)).squeeze(1)


def recommender(batch: int, tiny: bool) -> Task:
    tables, rows, width, hidden = (2, 10, 8, [8]) if tiny else (26, 20_000, 64, [512, 256])
    data = torch.randn(batch, _DENSE_FEATURES), torch.randint(rows, (batch, tables)), torch.rand(batch).round()
    return Task(ClickPredictor(tables, rows, width, hidden), data, functional.binary_cross_entropy_with_logits)


def message_passing(batch: int, tiny: bool) -> Task:
    nodes, width, depth = (4, 8, 1) if tiny else (500, 128, 4)
    data = torch.randn(batch, nodes, 16), torch.randint(own_networks.CLASSES, (batch,))
    return Task(own_networks.MessagePassing(nodes, width, depth), data)
