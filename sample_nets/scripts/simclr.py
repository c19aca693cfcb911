"""Contrastive learning in fp16 with a GradScaler. The host makes the two views, and boolean masks pick the pairs."""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from lanework.sample_nets.scripts.harness import Harness, print_digest

TEMPERATURE = 0.07


def contrastive_loss(embeddings: Tensor) -> Tensor:
    """Return the InfoNCE loss. Rows that are half the batch apart are views of one image."""
    count = len(embeddings)
    normalized = functional.normalize(embeddings)
    similarities = normalized @ normalized.T / TEMPERATURE
    is_self = torch.eye(count, dtype=torch.bool).to(embeddings.device)
    is_positive = is_self.roll(count // 2, dims=1)
    positives = similarities[is_positive].unsqueeze(1)
    negatives = similarities[~(is_self | is_positive)].view(count, -1)
    return functional.cross_entropy(torch.cat([positives, negatives], 1), is_self.new_zeros(count, dtype=torch.long))


def main() -> None:
    harness = Harness()
    side, batch = (32, 256) if harness.big else (6, 4)
    if harness.big:
        encoder = torchvision.models.resnet18(num_classes=128)
    else:
        encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8))
    model = harness.compiled(encoder.to(harness.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(harness.device, enabled=harness.on_gpu)
    batches = torch.randn(8, batch, 3, side, side)
    for step in harness.steps():
        images = batches[step % len(batches)]
        views = torch.cat([images + 0.3 * torch.randn_like(images) for _ in range(2)])
        optimizer.zero_grad()
        with harness.autocast(torch.float16):
            loss = contrastive_loss(model(views.to(harness.device)))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
