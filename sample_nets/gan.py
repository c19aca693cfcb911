"""A GAN: a step with two turns and two optimizers. The critic learns first, then the generator.

Its loss is the sum of the two. That need not fall, since each side's gain is the other's loss.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.engine import Workload

SHAPE, NOISE, WIDTH = (1, 16, 16), 32, 256
PIXELS = SHAPE[1] * SHAPE[2]


def perceptron(inputs: int, outputs: int) -> nn.Sequential:
    hidden = (nn.Sequential(nn.Linear(n, WIDTH), nn.LayerNorm(WIDTH), nn.LeakyReLU(0.2)) for n in (inputs, WIDTH))
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = perceptron(NOISE, PIXELS), perceptron(PIXELS, 1)

    def forge(self, real: Tensor) -> Tensor:
        return 2 * self.generator(torch.randn(len(real), NOISE, device=real.device)).tanh()

    def critic_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """The critic can score the real images while the generator is still making fakes."""
        with torch.no_grad():
            forged = self.forge(images)
        return (functional.softplus(-self.critic(images.flatten(1))) + functional.softplus(self.critic(forged))).mean()

    def generator_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Making new fakes can overlap the critic's turn; scoring them must wait for its update."""
        return functional.softplus(-self.critic(self.forge(images))).mean()


def gan() -> Workload:
    model = Gan()
    turns = [(model.critic, model.critic_loss), (model.generator, model.generator_loss)]
    return Workload(model, input_shape=SHAPE, turns=turns)
