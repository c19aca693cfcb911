"""How each kernel divides its work among programs. `lanework bench --suite tiles` times these against alternatives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

# Kernels with the same key share their tilings.
TilingKey = Literal[
    "norm",
    "norm backward",
    "sum",
    "bias gradient",
    "pooling",
    "pooling backward",
    "stem",
    "stem backward",
    "pointwise",
    "pointwise backward",
    "depthwise",
    "depthwise backward",
    "depthwise weight gradient",
    "gelu",
    "gelu backward",
    "layer norm backward",
    "cross-entropy",
    "attention backward",
    "batched product",
    "chain",
    "chain sums",
    "chain rows",
    "chain rows and sums",
    "update",
    "cast",
]
POINTWISE_KEYS = ("pointwise", "pointwise backward")


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A kernel's tile shape and launch parameters."""

    elements: int  # In one tile.
    warps: int
    channels: int = 1  # The tile's width. A program keeps to its channels, and strides over the tiles of rows.
    reduce_per_sm: float = 0  # Programs per SM in a launch that sums. With 0, one program takes all the rows.
    apply_per_sm: float = 0  # Programs per SM in a launch that writes results.
    launches: int = 1  # For BatchNorm's three stages. With 2, every program finalises the statistics for itself.
    pixels: int = 0  # The longest strip of a depthwise convolution.
    stages: int = 1  # Triton's `num_stages`: above 1, the next tiles are prefetched into shared memory.

    @property
    def rows(self) -> int:
        """The tile's height."""
        return self.elements // self.channels

    def __str__(self) -> str:
        words = [f"{self.rows}×{self.channels}", f"{self.warps} warps"]
        programs = [f"{count:g}" for count in (self.reduce_per_sm, self.apply_per_sm) if count]
        if programs:
            words.append(f"{' and '.join(programs)} per SM")
        if self.launches > 1:
            words.append(f"{self.launches} kernels")
        if self.pixels:
            words.append(f"{self.pixels} pixels")
        if self.stages > 1:
            words.append(f"{self.stages} stages")
        return ", ".join(words)


# Each tiling serves sizes up to its key; every further entry is more to compile. Those of BatchNorm, LayerNorm with
# short rows, GELU, cross-entropy and depthwise convolution won a sweep on an H200, and those of attention and the
# pointwise convolution on an H100. The rest follow from each kernel's register use: its programs should all fit on the
# SMs at once, or be so many that the last wave is short. With long rows, LayerNorm's prefetch stages would not fit in
# shared memory. A chain's tile is widened to hold its whole rows.
_TILINGS: dict[TilingKey, dict[float, Tiling]] = {
    "norm": {
        2**21: Tiling(elements=2048, warps=8, channels=32, reduce_per_sm=1, apply_per_sm=1, launches=2),
        2**23: Tiling(elements=2048, warps=4, channels=32, reduce_per_sm=4, apply_per_sm=4, launches=3),
        math.inf: Tiling(elements=4096, warps=8, channels=32, reduce_per_sm=4, apply_per_sm=32, launches=3),
    },
    "norm backward": {
        2**21: Tiling(elements=2048, warps=4, channels=32, reduce_per_sm=2, apply_per_sm=2, launches=2),
        2**23: Tiling(elements=2048, warps=4, channels=32, reduce_per_sm=4, apply_per_sm=4, launches=3),
        math.inf: Tiling(elements=2048, warps=4, channels=64, reduce_per_sm=4, apply_per_sm=32, launches=3),
    },
    "stem": {math.inf: Tiling(elements=16384, warps=4, apply_per_sm=2)},
    "stem backward": {math.inf: Tiling(elements=16384, warps=4, reduce_per_sm=2)},
    "pointwise": {math.inf: Tiling(elements=8192, warps=4, channels=64, reduce_per_sm=2, stages=3)},
    "pointwise backward": {math.inf: Tiling(elements=4096, warps=4, channels=64, reduce_per_sm=3, stages=3)},
    "sum": {math.inf: Tiling(elements=2048, warps=4, channels=32, apply_per_sm=16)},
    "bias gradient": {math.inf: Tiling(elements=2048, warps=4, channels=32, reduce_per_sm=4)},
    "pooling": {math.inf: Tiling(elements=1024, warps=4, channels=64)},
    "pooling backward": {math.inf: Tiling(elements=1024, warps=4, channels=64)},
    "depthwise": {
        3: Tiling(elements=512, warps=4, channels=32, pixels=16),
        5: Tiling(elements=256, warps=4, channels=32, pixels=16),
        math.inf: Tiling(elements=512, warps=4, channels=32, pixels=16),
    },
    "depthwise backward": {math.inf: Tiling(elements=512, warps=4, channels=32, pixels=16)},
    "depthwise weight gradient": {
        3: Tiling(elements=256, warps=4, channels=32, reduce_per_sm=4, pixels=8),
        math.inf: Tiling(elements=256, warps=4, channels=32, reduce_per_sm=2, pixels=8),
    },
    "gelu": {math.inf: Tiling(elements=2048, warps=8, channels=128, apply_per_sm=8)},
    "gelu backward": {math.inf: Tiling(elements=2048, warps=4, channels=64, reduce_per_sm=8)},
    "layer norm backward": {
        1024: Tiling(elements=1024, warps=2, reduce_per_sm=4, stages=3),
        math.inf: Tiling(elements=2048, warps=4, reduce_per_sm=3),
    },
    "cross-entropy": {math.inf: Tiling(elements=2048, warps=4)},
    "attention backward": {
        1: Tiling(elements=2048, warps=4, channels=32, stages=3),
        math.inf: Tiling(elements=4096, warps=4, channels=64, stages=3),
    },
    "batched product": {math.inf: Tiling(elements=4096, warps=4, channels=64)},
    "chain": {math.inf: Tiling(elements=1024, warps=4, channels=32)},
    "chain sums": {math.inf: Tiling(elements=1024, warps=4, channels=64, reduce_per_sm=8)},
    "chain rows": {math.inf: Tiling(elements=1024, warps=4)},
    "chain rows and sums": {math.inf: Tiling(elements=2048, warps=8, reduce_per_sm=3)},
    "update": {math.inf: Tiling(elements=1024, warps=4)},
    "cast": {math.inf: Tiling(elements=4096, warps=4)},
}
FINALIZE_TILING = Tiling(elements=4096, warps=8, channels=8)  # For the second of BatchNorm's three launches.
_forced: ContextVar[Tiling | None] = ContextVar("forced", default=None)


def tiling_for(key: TilingKey, size: int = 0) -> Tiling:
    """Return the tiling to use.

    `size` is the element count, a depthwise window's side, LayerNorm's row length, or attention's heads in a group.
    """
    return _forced.get() or next(tiling for max_size, tiling in _TILINGS[key].items() if size <= max_size)


@contextmanager
def force_tiling(tiling: Tiling | None) -> Iterator[None]:
    """Make every kernel use this tiling. With None, each uses its own."""
    token = _forced.set(tiling)
    try:
        yield
    finally:
        _forced.reset(token)


def candidates(key: TilingKey, size: int) -> list[Tiling]:
    """Return the tilings that are worth timing. A thread should have at least 8 elements, to load 16 bytes at once."""
    if key in ("update", "cast", "cross-entropy"):
        return _tiles((1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8))
    if key.startswith("chain"):
        shapes_and_warps = (512, 2), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 8)
        tiles = _tiles(*shapes_and_warps, channels=tiling_for(key).channels)
        return _with_programs_per_sm(tiles, (2, 3, 4, 6, 8)) if key.endswith("sums") else tiles
    if key in ("stem", "stem backward"):
        return _with_programs_per_sm(_tiles((16384, 4), (16384, 8), (32768, 8)), (1, 2, 3, 4))
    if key in POINTWISE_KEYS:
        tiles = _tiles((2048, 4), (4096, 4), (8192, 4), channels=64) + _tiles((8192, 8), channels=128)
        return _with_programs_per_sm([replace(tile, stages=3) for tile in tiles], (2, 3, 4))
    if key in ("attention backward", "batched product"):
        tiles = _tiles((2048, 4), (4096, 8), channels=32) + _tiles((4096, 4), (8192, 8), channels=64)
        return [replace(tile, stages=stages) for tile, stages in product(tiles, (1, 2, 3))]
    if key in ("depthwise", "depthwise backward", "depthwise weight gradient"):
        return _depthwise_candidates(key, size)
    if key == "layer norm backward":
        options = product(_tiles((1024, 2), (1024, 4), (2048, 4)), (2, 3, 4, 6), (1, 3) if size <= 1024 else (1,))
        return [replace(tile, reduce_per_sm=per_sm, stages=stages) for tile, per_sm, stages in options]
    widths = (64, 128) if key in ("gelu", "gelu backward") else (32, 64)
    shapes = product(_tiles((1024, 4), (2048, 4), (2048, 8), (4096, 8)), widths)
    tiles = [replace(tile, channels=width) for tile, width in shapes]
    if key in ("pooling", "pooling backward"):
        return tiles
    if key in ("sum", "bias gradient", "gelu", "gelu backward"):
        return _with_programs_per_sm(tiles, (2, 4, 8, 16, 32))
    return _batch_norm_candidates(tiles, size)


def _tiles(*elements_and_warps: tuple[int, int], channels: int = 1) -> list[Tiling]:
    return [Tiling(elements=elements, warps=warps, channels=channels) for elements, warps in elements_and_warps]


def _with_programs_per_sm(tiles: list[Tiling], counts: tuple[int, ...]) -> list[Tiling]:
    return [replace(tile, reduce_per_sm=count, apply_per_sm=count) for tile, count in product(tiles, counts)]


def _batch_norm_candidates(tiles: list[Tiling], size: int) -> list[Tiling]:
    programs_by_launches = {2: ((1, 1), (1, 4), (2, 2), (4, 4)), 3: ((2, 2), (2, 32), (4, 4), (4, 32), (8, 8))}
    tilings = []
    for tile, launches in product(tiles, programs_by_launches):
        for reduce_per_sm, apply_per_sm in programs_by_launches[launches]:
            tilings.append(replace(tile, reduce_per_sm=reduce_per_sm, apply_per_sm=apply_per_sm, launches=launches))
    if size <= 2**22:  # A small tensor may be fastest in a single launch.
        tilings += _tiles((4096, 8), (8192, 16), channels=8) + _tiles((8192, 16), channels=16)
    return tilings


def _depthwise_candidates(key: TilingKey, window: int) -> list[Tiling]:
    """For each of its channels, a thread needs a register per pixel of its strip, or per tap of the window."""
    tiles = _tiles((128, 4), (256, 4), (512, 8), (512, 4), channels=32)
    tiles += _tiles((512, 4), channels=64) + _tiles((1024, 4), channels=32)
    tilings = []
    for tile in tiles:
        per_thread = tile.elements // (32 * tile.warps)
        if key != "depthwise weight gradient":
            tilings += [replace(tile, pixels=pixels) for pixels in (4, 8, 16) if 16 < per_thread * pixels <= 64]
        elif 16 < per_thread * window**2 <= 100:
            options = product((4, 8), (1, 2, 3, 4, 6))
            tilings += [replace(tile, pixels=pixels, reduce_per_sm=per_sm) for pixels, per_sm in options]
    return tilings
