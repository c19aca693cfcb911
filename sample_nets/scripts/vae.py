"""A variational autoencoder built on torch.distributions. Each epoch of its DataLoader ends on a short batch."""

from itertools import chain, repeat

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lanework.sample_nets.scripts.harness import Harness, print_digest

PIXELS = 784
LATENT = 20
BATCHES_PER_EPOCH = 10


class GaussianAutoencoder(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, hidden), nn.ReLU(), nn.Linear(hidden, PIXELS))

    def forward(self, images: Tensor) -> Tensor:
        """Return the negative evidence lower bound."""
        location, raw_scale = self.encoder(images).split(LATENT, dim=1)
        posterior = Normal(location, functional.softplus(raw_scale))
        prior = Normal(torch.zeros_like(location), torch.ones_like(location))
        logits = self.decoder(posterior.rsample())
        reconstruction = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        return reconstruction + kl_divergence(posterior, prior).sum()


def main() -> None:
    harness = Harness(block_steps=BATCHES_PER_EPOCH)
    hidden, batch = (400, 128) if harness.big else (8, 6)
    model = harness.compiled(GaussianAutoencoder(hidden).to(harness.device))
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(torch.rand((BATCHES_PER_EPOCH - 1) * batch + 3, PIXELS)), batch, shuffle=True)
    for _, (images,) in zip(harness.steps(), chain.from_iterable(repeat(loader)), strict=False):
        optimizer.zero_grad()
        model(images.to(harness.device)).backward()
        optimizer.step()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
