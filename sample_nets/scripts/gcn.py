"""Full-batch node classification. Each graph convolution filters its edges, and a boolean mask selects the loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.sample_nets.scripts.harness import Harness, print_digest

CLASSES = 7


class SelfLoopConvolution(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        nodes = torch.arange(len(features), device=features.device)
        kept = edges[:, edges[0] != edges[1]]
        sources, targets = torch.cat([kept[0], nodes]), torch.cat([kept[1], nodes])
        degrees = features.new_zeros(len(nodes)).scatter_add_(0, targets, features.new_ones(len(targets)))
        weights = (degrees[sources] * degrees[targets]).rsqrt()
        projected = self.linear(features)
        return torch.zeros_like(projected).index_add_(0, targets, projected[sources] * weights.unsqueeze(1))


class NodeClassifier(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.first = SelfLoopConvolution(features, hidden)
        self.second = SelfLoopConvolution(hidden, CLASSES)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        hidden = functional.dropout(self.first(features, edges).relu(), 0.5, self.training)
        return self.second(hidden, edges)


def main() -> None:
    harness = Harness()
    node_count, edge_count, feature_count, hidden = (20_000, 90_000, 500, 256) if harness.big else (50, 150, 10, 8)
    features = torch.randn(node_count, feature_count).to(harness.device)
    edges = torch.randint(node_count, (2, edge_count)).to(harness.device)
    labels = torch.randint(CLASSES, (node_count,)).to(harness.device)
    is_labelled = torch.rand(node_count).to(harness.device) < 0.3
    model = harness.compiled(NodeClassifier(feature_count, hidden).to(harness.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in harness.steps():
        optimizer.zero_grad()
        functional.cross_entropy(model(features, edges)[is_labelled], labels[is_labelled]).backward()
        optimizer.step()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
