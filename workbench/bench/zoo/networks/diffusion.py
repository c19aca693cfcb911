"""Diffusion models, and the autoencoder that gives one its latent space."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .task import Task, squared_error

_LATENT_CHANNELS = 4
_IMAGENET_CLASSES = 1000


def _group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(32, channels // 4), channels)


def _preactivated_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_group_norm(inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


def _time_embedding(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.SiLU(), nn.Linear(outputs, outputs))


class SpatialAttention(nn.Module):
    """Residual self-attention among an image's positions."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = _group_norm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.projection = nn.Linear(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.norm(features).flatten(2).mT
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return features + self.projection(attended).mT.reshape(features.shape)


class DiffusionResidualBlock(nn.Module):
    """Two convolutions. With `time_width`, the time step's embedding is added between them."""

    def __init__(self, inputs: int, outputs: int, time_width: int | None = None) -> None:
        super().__init__()
        self.first = _preactivated_convolution(inputs, outputs)
        self.time_shift = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs)) if time_width else None
        self.second = _preactivated_convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, features: Tensor, time: Tensor | None = None) -> Tensor:
        shortcut, hidden = self.shortcut(features), self.first(features)
        if self.time_shift is not None:
            hidden = hidden + self.time_shift(time)[..., None, None]
        return shortcut + self.second(hidden)


class DenoiserLevel(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int, depth: int, *, attends: bool) -> None:
        super().__init__()
        widths = [inputs] + [outputs] * depth
        self.blocks = nn.ModuleList(DiffusionResidualBlock(*pair, time_width) for pair in pairwise(widths))
        self.attentions = nn.ModuleList(
            SpatialAttention(outputs, heads=4) if attends else nn.Identity() for _ in self.blocks
        )

    def forward(self, features: Tensor, time: Tensor) -> Tensor:
        for block, attention in zip(self.blocks, self.attentions, strict=True):
            features = attention(block(features, time))
        return features


class DenoisingUnet(nn.Module):
    """A U-Net like DDPM's, with attention at its second resolution."""

    def __init__(self, widths: Sequence[int], depth: int) -> None:
        super().__init__()
        base, time_width = widths[0], 4 * widths[0]
        self.time_embedding = _time_embedding(base, time_width)
        self.stem = nn.Conv2d(3, base, 3, padding=1)
        self.encoder = nn.ModuleList(
            DenoiserLevel(inputs, outputs, time_width, depth, attends=level == 1)
            for level, (inputs, outputs) in enumerate(pairwise((base, *widths)))
        )
        self.decoder = nn.ModuleList(
            DenoiserLevel(widths[level + 1] + widths[level], widths[level], time_width, depth, attends=level == 1)
            for level in reversed(range(len(widths) - 1))
        )
        self.head = _preactivated_convolution(base, 3)

    def forward(self, images: Tensor, time_features: Tensor) -> Tensor:
        time = self.time_embedding(time_features)
        levels = [self.encoder[0](self.stem(images), time)]
        for level in self.encoder[1:]:
            levels.append(level(functional.avg_pool2d(levels[-1], 2), time))
        features = levels.pop()
        for level in self.decoder:
            features = level(torch.cat([functional.interpolate(features, scale_factor=2.0), levels.pop()], 1), time)
        return self.head(features)


class LatentAutoencoder(nn.Module):
    """A variational autoencoder like Stable Diffusion's. It returns the reconstruction and the KL divergence."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        encoder: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, padding=1)]
        for fine, coarse in pairwise(widths):
            encoder += [DiffusionResidualBlock(fine, fine), nn.Conv2d(fine, coarse, 3, stride=2, padding=1)]
        deepest = widths[-1]
        self.encoder = nn.Sequential(
            *encoder, *self._middle(deepest), _preactivated_convolution(deepest, 2 * _LATENT_CHANNELS)
        )
        decoder = [nn.Conv2d(_LATENT_CHANNELS, deepest, 3, padding=1), *self._middle(deepest)]
        for coarse, fine in pairwise(widths[::-1]):
            decoder += [nn.Upsample(scale_factor=2.0), nn.Conv2d(coarse, fine, 3, padding=1)]
            decoder.append(DiffusionResidualBlock(fine, fine))
        self.decoder = nn.Sequential(*decoder, _preactivated_convolution(widths[0], 3))

    @staticmethod
    def _middle(width: int) -> list[nn.Module]:
        return [DiffusionResidualBlock(width, width), SpatialAttention(width, heads=1)]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(images).float().chunk(2, 1)
        log_variance = log_variance.clamp(-30, 20)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(latents), (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2


def _modulated_norm(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale) + shift


class AdaptiveNormBlock(nn.Module):
    """A transformer block whose LayerNorms are shifted and scaled, and whose branches are gated, by a condition."""

    def __init__(self, width: int, heads: int) -> None:
        from timm.models.vision_transformer import Attention

        super().__init__()
        self.attention = Attention(width, heads, qkv_bias=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        factors = self.modulation(condition).chunk(6, -1)
        for branch, (shift, scale, gate) in ((self.attention, factors[:3]), (self.mlp, factors[3:])):
            tokens = tokens + gate * branch(_modulated_norm(tokens, shift, scale))
        return tokens


class DiffusionTransformer(nn.Module):
    """DiT with 2×2 patches, conditioned on the time step and a class."""

    positions: Tensor

    def __init__(self, side: int, width: int, depth: int, heads: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(_LATENT_CHANNELS, width, 2, stride=2)
        self.register_buffer("positions", torch.randn((side // 2) ** 2, width).sin())
        self.time_embedding = _time_embedding(width, width)
        self.class_embedding = nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(AdaptiveNormBlock(width, heads) for _ in range(depth))
        self.last_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.head = nn.Linear(width, 2 * 2 * _LATENT_CHANNELS)

    def forward(self, latents: Tensor, time_features: Tensor, labels: Tensor) -> Tensor:
        grid = self.patches(latents)
        tokens = grid.flatten(2).mT + self.positions
        condition = (self.time_embedding(time_features) + self.class_embedding(labels)).unsqueeze(1)
        for block in self.blocks:
            tokens = block(tokens, condition)
        patches = self.head(_modulated_norm(tokens, *self.last_modulation(condition).chunk(2, -1)))
        return functional.pixel_shuffle(patches.mT.unflatten(2, grid.shape[2:]), 2)


def denoiser(batch: int, tiny: bool) -> Task:
    widths, depth, side = ((8, 16), 1, 4) if tiny else ((128, 256, 256, 256), 2, 32)
    data = torch.randn(batch, 3, side, side), torch.randn(batch, widths[0]), torch.randn(batch, 3, side, side)
    return Task(DenoisingUnet(widths, depth), data, squared_error)


def dit_s2(batch: int, tiny: bool) -> Task:
    side, width, depth, heads, classes = (4, 16, 1, 2, 4) if tiny else (32, 384, 12, 6, _IMAGENET_CLASSES)
    latents, noise = (torch.randn(batch, _LATENT_CHANNELS, side, side) for _ in range(2))
    data = latents, torch.randn(batch, width), torch.randint(classes, (batch,)), noise
    return Task(DiffusionTransformer(side, width, depth, heads, classes), data, squared_error)


def latent_vae(batch: int, tiny: bool) -> Task:
    def loss(outputs: tuple[Tensor, Tensor], images: Tensor) -> Tensor:
        reconstruction, divergence = outputs
        return functional.l1_loss(reconstruction.float(), images) + 1e-3 * divergence

    widths, side = ((8, 8), 4) if tiny else ((64, 128, 256, 256), 128)
    images = torch.randn(batch, 3, side, side)
    return Task(LatentAutoencoder(widths), (images, images.clone()), loss)
