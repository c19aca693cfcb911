"""How each kernel cuts its work into programs. `lanework bench --suite tiles` times the other choices beside these."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import product
from typing import Literal

Work = Literal["norm", "norm backward", "sum", "bias gradient", "pooling", "pooling backward", "update", "cast"]


@dataclass(frozen=True)
class Tiling:
    values: int  # In a tile.
    warps: int
    channels: int = 1  # A tile's width. A program keeps to its channels, and takes every so-manyth tile of rows.
    summing: float = 0  # Programs for each SM while sums are taken. At 0, one BatchNorm kernel does both stages.
    applying: float = 0  # And while results are written.

    def __str__(self) -> str:
        programs = " and ".join(f"{count:g}" for count in (self.summing, self.applying) if count)
        return f"{self.values // self.channels}×{self.channels}, {self.warps} warps" + (
            programs and f", {programs} an SM"
        )


# For up to so many rows. Each further entry is more to compile.
_CHOSEN: dict[Work, dict[float, Tiling]] = {
    "norm": {2048: Tiling(8192, 16, 16), math.inf: Tiling(4096, 8, 32, 2, 2)},
    "norm backward": {2048: Tiling(8192, 16, 16), math.inf: Tiling(4096, 8, 32, 2, 2)},
    "sum": {math.inf: Tiling(2048, 4, 32, applying=16)},
    "bias gradient": {math.inf: Tiling(2048, 4, 32, summing=4)},
    "pooling": {math.inf: Tiling(1024, 4, 64)},
    "pooling backward": {math.inf: Tiling(1024, 4, 64)},
    "update": {math.inf: Tiling(1024, 4)},
    "cast": {math.inf: Tiling(4096, 4)},
}
_forced: ContextVar[Tiling | None] = ContextVar("forced", default=None)


def tiling_for(work: Work, rows: int = 0) -> Tiling:
    return _forced.get() or next(tiling for most, tiling in _CHOSEN[work].items() if rows <= most)


@contextmanager
def tiled_by(tiling: Tiling | None) -> Iterator[None]:
    token = _forced.set(tiling)
    try:
        yield
    finally:
        _forced.reset(token)


def candidates(work: Work, rows: int) -> list[Tiling]:
    """What is worth timing. A thread should have at least 8 values, to load 16 bytes at once."""
    if work in ("update", "cast"):
        return [Tiling(*tile) for tile in ((1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8))]
    tiles = [(*tile, width) for tile, width in product(((1024, 4), (2048, 4), (2048, 8), (4096, 8)), (16, 32, 64))]
    if work in ("pooling", "pooling backward"):
        return [Tiling(*tile) for tile in tiles if tile[2] > 16]
    if work in ("sum", "bias gradient"):
        return [
            Tiling(*tile, *((0, count) if work == "sum" else (count, 0))) for tile in tiles for count in (2, 4, 8, 16)
        ]
    alone = [Tiling(*tile, width) for tile, width in product(((4096, 8), (4096, 16), (8192, 16)), (8, 16))]
    shared = [Tiling(*tile, *counts) for tile in tiles for counts in ((1, 1), (2, 2), (4, 2), (4, 4), (8, 8))]
    return shared + alone * (rows <= 2**14)
