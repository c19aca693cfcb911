"""How each kernel cuts its work into programs. `lanework bench --suite tiles` times the other choices beside these."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

Work = Literal[
    "norm",
    "norm backward",
    "sum",
    "bias gradient",
    "pooling",
    "pooling backward",
    "stem",
    "stem backward",
    "depthwise",
    "depthwise backward",
    "depthwise weight gradient",
    "gelu",
    "gelu backward",
    "layer norm backward",
    "cross-entropy",
    "update",
    "cast",
]


@dataclass(frozen=True)
class Tiling:
    values: int  # In a tile.
    warps: int
    channels: int = 1  # A tile's width. A program keeps to its channels, and takes every so-manyth tile of rows.
    summing: float = 0  # Programs for each SM while sums are taken. At 0, one program takes all the rows.
    applying: float = 0  # And while results are written.
    kernels: int = 1  # That BatchNorm's three stages run in. With 2, every program finishes the statistics for itself.
    pixels: int = 0  # The most in a strip of a depthwise convolution.
    stages: int = 1  # Above 1, the next tiles are on their way into shared memory while one is worked on.

    def __str__(self) -> str:
        words = [f"{self.values // self.channels}×{self.channels}", f"{self.warps} warps"]
        if programs := " and ".join(f"{count:g}" for count in (self.summing, self.applying) if count):
            words.append(f"{programs} an SM")
        words += [f"{self.kernels} kernels"] * (self.kernels > 1) + [f"{self.pixels} pixels"] * (self.pixels > 0)
        return ", ".join(words + [f"{self.stages} stages"] * (self.stages > 1))


# For up to such a size; each further entry is more to compile. BatchNorm's, a narrow LayerNorm's, GELU's,
# cross-entropy's and the depthwise ones are the best of a sweep on an H200. The rest follow from each kernel's
# registers: programs should all fit on the SMs at once, or be so many that the last wave is short. Stages of a wide
# LayerNorm would not fit in shared memory.
_CHOSEN: dict[Work, dict[float, Tiling]] = {
    "norm": {
        2**21: Tiling(2048, 8, 32, 1, 1, 2),
        2**23: Tiling(2048, 4, 32, 4, 4, 3),
        math.inf: Tiling(4096, 8, 32, 4, 32, 3),
    },
    "norm backward": {
        2**21: Tiling(2048, 4, 32, 2, 2, 2),
        2**23: Tiling(2048, 4, 32, 4, 4, 3),
        math.inf: Tiling(2048, 4, 64, 4, 32, 3),
    },
    "stem": {math.inf: Tiling(16384, 4, applying=2)},
    "stem backward": {math.inf: Tiling(16384, 4, summing=2)},
    "sum": {math.inf: Tiling(2048, 4, 32, applying=16)},
    "bias gradient": {math.inf: Tiling(2048, 4, 32, summing=4)},
    "pooling": {math.inf: Tiling(1024, 4, 64)},
    "pooling backward": {math.inf: Tiling(1024, 4, 64)},
    "depthwise": {
        3: Tiling(512, 4, 32, pixels=16),
        5: Tiling(256, 4, 32, pixels=16),
        math.inf: Tiling(512, 4, 32, pixels=16),
    },
    "depthwise backward": {math.inf: Tiling(512, 4, 32, pixels=16)},
    "depthwise weight gradient": {
        3: Tiling(256, 4, 32, summing=4, pixels=8),
        math.inf: Tiling(256, 4, 32, summing=2, pixels=8),
    },
    "gelu": {math.inf: Tiling(2048, 8, 128, applying=8)},
    "gelu backward": {math.inf: Tiling(2048, 4, 64, summing=8)},
    "layer norm backward": {1024: Tiling(1024, 2, summing=4, stages=3), math.inf: Tiling(2048, 4, summing=3)},
    "cross-entropy": {math.inf: Tiling(2048, 4)},
    "update": {math.inf: Tiling(1024, 4)},
    "cast": {math.inf: Tiling(4096, 4)},
}
FINISHING = Tiling(4096, 8, 8)  # For the second of three kernels.
_forced: ContextVar[Tiling | None] = ContextVar("forced", default=None)


def tiling_for(work: Work, size: int = 0) -> Tiling:
    """`size` counts a tensor's values. For a depthwise convolution it is the window's side, for LayerNorm a row."""
    return _forced.get() or next(tiling for most, tiling in _CHOSEN[work].items() if size <= most)


@contextmanager
def tiled_by(tiling: Tiling | None) -> Iterator[None]:
    token = _forced.set(tiling)
    try:
        yield
    finally:
        _forced.reset(token)


def candidates(work: Work, size: int) -> list[Tiling]:
    """What is worth timing. A thread should have at least 8 values, to load 16 bytes at once."""
    if work in ("update", "cast", "cross-entropy"):
        return [Tiling(*tile) for tile in ((1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8))]
    if work in ("stem", "stem backward"):
        tiles = ((16384, 4), (16384, 8), (32768, 8))
        return [Tiling(*tile, 1, count, count) for tile in tiles for count in (1, 2, 3, 4)]
    if work in ("depthwise", "depthwise backward", "depthwise weight gradient"):
        return _depthwise_candidates(work, size)
    if work == "layer norm backward":
        tiles, depths = ((1024, 2), (1024, 4), (2048, 4)), (1, 3) if size <= 1024 else (1,)
        return [Tiling(*tile, summing=n, stages=depth) for tile in tiles for n in (2, 3, 4, 6) for depth in depths]
    widths = (64, 128) if work in ("gelu", "gelu backward") else (32, 64)
    shapes = [(*tile, width) for tile in ((1024, 4), (2048, 4), (2048, 8), (4096, 8)) for width in widths]
    if work in ("pooling", "pooling backward"):
        return [Tiling(*shape) for shape in shapes]
    if work in ("sum", "bias gradient", "gelu", "gelu backward"):
        return [Tiling(*shape, count, count) for shape in shapes for count in (2, 4, 8, 16, 32)]
    launches = ((1, 1, 2), (1, 4, 2), (2, 2, 2), (4, 4, 2), (2, 2, 3), (2, 32, 3), (4, 4, 3), (4, 32, 3), (8, 8, 3))
    alone = [Tiling(values, warps, width) for values, warps, width in ((4096, 8, 8), (8192, 16, 8), (8192, 16, 16))]
    return [Tiling(*shape, *launch) for shape in shapes for launch in launches] + alone * (size <= 2**22)


def _depthwise_candidates(work: Work, window: int) -> list[Tiling]:
    """A thread has a few channels, and for each a register for every pixel of its strip, or place in the window."""
    tiles = ((128, 4, 32), (256, 4, 32), (512, 8, 32), (512, 4, 32), (512, 4, 64), (1024, 4, 32))
    each = {tile: tile[0] // (32 * tile[1]) for tile in tiles}
    if work == "depthwise weight gradient":
        fitting = [tile for tile in tiles if 16 < each[tile] * window**2 <= 100]
        return [
            Tiling(*tile, count, pixels=pixels) for tile in fitting for pixels in (4, 8) for count in (1, 2, 3, 4, 6)
        ]
    return [Tiling(*tile, pixels=pixels) for tile in tiles for pixels in (4, 8, 16) if 16 < each[tile] * pixels <= 64]
