"""A GAN, whose step has two optimizers. The critic (or discriminator) is updated first, then the generator.

The reported loss is the sum of their losses. It need not fall, because each side gains at the other's expense.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.engine import Workload

SHAPE = (1, 16, 16)
NOISE_SIZE = 32
WIDTH = 256
PIXELS = SHAPE[1] * SHAPE[2]


def hidden_layer(in_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, WIDTH), nn.LayerNorm(WIDTH), nn.LeakyReLU(0.2))


def mlp(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(hidden_layer(in_features), hidden_layer(WIDTH), nn.Linear(WIDTH, out_features))


class Gan(nn.Module):
    """A generator and a critic, with the loss that trains each."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = mlp(NOISE_SIZE, PIXELS)
        self.critic = mlp(PIXELS, 1)

    def generate(self, real: Tensor) -> Tensor:
        """Return as many fake images as there are real ones, flattened."""
        noise = torch.randn(len(real), NOISE_SIZE, device=real.device)
        return 2 * self.generator(noise).tanh()

    def critic_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the critic's loss. Scoring the real images can overlap with generating the fakes."""
        with torch.no_grad():
            fakes = self.generate(images)
        real_loss = functional.softplus(-self.critic(images.flatten(1)))
        fake_loss = functional.softplus(self.critic(fakes))
        return (real_loss + fake_loss).mean()

    def generator_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the generator's loss. Generating can overlap with the critic's update; scoring must wait for it."""
        return functional.softplus(-self.critic(self.generate(images))).mean()


def gan() -> Workload:
    model = Gan()
    turns = [(model.critic, model.critic_loss), (model.generator, model.generator_loss)]
    return Workload(model, input_shape=SHAPE, turns=turns)
