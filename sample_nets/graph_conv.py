"""A graph convolutional network. Each pixel of an image is a node, with edges to its four neighbours."""

import torch
from torch import Tensor, nn

SIDE = 8
WIDTH = 32
HOPS = 3


def normalised_adjacency() -> Tensor:
    """Return D^-1/2 (A + I) D^-1/2 for the grid of pixels."""
    positions = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
    edges = (torch.cdist(positions, positions, p=1) <= 1).float()
    scale = edges.sum(1).rsqrt()
    return scale[:, None] * edges * scale


class Hop(nn.Module):
    """Aggregates the nodes within `distance` edges of each node, then applies a linear layer."""

    reach: Tensor

    def __init__(self, in_features: int, distance: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, WIDTH)
        self.register_buffer("reach", torch.linalg.matrix_power(normalised_adjacency(), distance))

    def forward(self, nodes: Tensor) -> Tensor:
        return self.linear(self.reach @ nodes)


class GraphLayer(nn.ModuleList):
    """Sums one hop for each distance. The hops are independent, so they can overlap."""

    def __init__(self, in_features: int) -> None:
        super().__init__(Hop(in_features, distance) for distance in range(HOPS))

    def forward(self, nodes: Tensor) -> Tensor:
        first, *others = (hop(nodes) for hop in self)
        return sum(others, first).relu()


class GraphConv(nn.Module):
    """Three graph layers and a linear classifier."""

    input_shape = (SIDE, SIDE)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.layers = nn.Sequential(GraphLayer(1), GraphLayer(WIDTH), GraphLayer(WIDTH))
        self.classifier = nn.Linear(SIDE * SIDE * WIDTH, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.layers(images.reshape(len(images), -1, 1)).flatten(1))
