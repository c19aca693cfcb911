"""The per-channel mean and standard deviation that a network's trained weights expect of their images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ImageNormalization:
    """The network gets (pixel - mean) / std, where a pixel goes from 0 for black to 1 for white."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False  # The channels are reversed first.

    def __str__(self) -> str:
        mean = ", ".join(f"{value:.4g}" for value in self.mean)
        std = ", ".join(f"{value:.4g}" for value in self.std)
        return f"mean {mean} and standard deviation {std}{', in BGR order' if self.bgr else ''}"

    def transform(
        self, shape: tuple[int, ...], pixel_range: tuple[float, float], device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        """Return the function that normalises a batch of samples of `shape`, with black and white at `pixel_range`."""
        mean = torch.tensor(self.mean, dtype=torch.float32)
        std = torch.tensor(self.std, dtype=torch.float32)
        if len(shape) < 3 or shape[0] != len(mean):  # The network takes grey images.
            mean = mean.mean()
            std = std.mean()
        black, white = pixel_range
        per_channel = (-1, *[1] * (len(shape) - 1))
        offset = (black + mean * (white - black)).reshape(per_channel).to(device)
        divisor = (std * (white - black)).reshape(per_channel).to(device)

        def normalize(images: Tensor) -> Tensor:
            return ((images.flip(1) if self.bgr else images) - offset) / divisor

        return normalize
