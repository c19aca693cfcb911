"""A convolutional GAN. It has two optimizers, calls the discriminator three times per step, and refills its labels."""

from itertools import pairwise

import torch
from torch import nn

from lanework.sample_nets.scripts.harness import Harness, print_digest


def build_generator(latent: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.ConvTranspose2d(latent, 4 * width, kernel_size=4)]
    for wide, narrow in pairwise((4 * width, 2 * width, width)):
        layers += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), nn.BatchNorm2d(narrow), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh())


def build_discriminator(width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise((3, width, 2 * width, 4 * width)):
        layers += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(4 * width, 1, kernel_size=4), nn.Flatten(0), nn.Sigmoid())


def main() -> None:
    harness = Harness()
    latent, width, batch = (100, 64, 128) if harness.big else (8, 4, 4)
    generator = harness.compiled(build_generator(latent, width).to(harness.device))
    discriminator = harness.compiled(build_discriminator(width).to(harness.device))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    criterion = nn.BCELoss()
    batches = torch.empty(8, batch, 3, 32, 32).uniform_(-1, 1)
    labels = torch.empty(batch, device=harness.device)
    for step in harness.steps():
        discriminator.zero_grad()
        criterion(discriminator(batches[step % len(batches)].to(harness.device)), labels.fill_(1)).backward()
        generated = generator(torch.randn(batch, latent, 1, 1, device=harness.device))
        criterion(discriminator(generated.detach()), labels.fill_(0)).backward()
        discriminator_optimizer.step()

        generator.zero_grad()
        generator_loss = criterion(discriminator(generated), labels.fill_(1))
        generator_loss.backward()
        generator_optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: generator loss {generator_loss.item():.4f}")
    print_digest([*generator.parameters(), *discriminator.parameters()])


if __name__ == "__main__":
    main()
