"""A tensor as rows of channels, which is how the BatchNorm, bias and sum kernels see it.

Channels-last images of [32, 64, 56, 56] are 100,352 rows of 64 channels. If they are a slice of a concatenation
of 256 channels, one row starts 256 values after the last. That distance is the pitch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..device.readiness import compute_capability
from ..tape.tape import View
from .tiling import FINISHING, Tiling, Work, tiling_for

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MOST_VALUES = 2**30  # Addresses are 32-bit, and a last tile may reach past the end.
_MOST_ROWS_OF_GRID = 65_535
_NARROW_TILE = 32


def pitch_of(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """None if dimension 1 is not the innermost, or the rows are not evenly spaced."""
    if len(sizes) < 2 or sizes[1] < 2 or strides[1] != 1 or 0 in sizes:
        return None
    outer = [(size, stride) for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)) if axis != 1]
    outer = [(size, stride) for size, stride in outer if size > 1]
    reach = pitch = outer[-1][1] if outer else sizes[1]
    for size, stride in reversed(outer):
        if stride != reach:
            return None
        reach *= size
    return pitch if pitch >= sizes[1] and reach <= MOST_VALUES else None


def are_rows(first: Any, *others: Any) -> bool:
    """All are views of one shape and type that the kernels can take."""
    return all(
        isinstance(view, View)
        and (view.sizes, view.dtype) == (first.sizes, first.dtype)
        and view.dtype in DTYPES
        and not view.negative
        and pitch_of(view.sizes, view.strides)
        for view in (first, *others)
    )


def is_dense_and_narrow(view: View | None) -> bool:
    """Rows of channels with no gap between them, in 16 bits, as the convolution kernels take them."""
    return bool(view and are_rows(view) and view.is_dense and view.dtype.itemsize == 2)


def is_per_channel(view: Any, rows: View, dtype: torch.dtype = torch.float32) -> bool:
    return isinstance(view, View) and view.count == rows.sizes[1] and view.is_dense and view.dtype == dtype


def is_slice_of(view: View, whole: View) -> bool:
    """It is some of its channels, or all."""
    if len(view.sizes) != len(whole.sizes):
        return False
    start, length = view.offset - whole.offset, view.sizes[1]
    same = view.dtype == whole.dtype and view.laid_out_like(whole.narrow(1, start, length))
    return same and 0 <= start <= whole.sizes[1] - length


@dataclass(frozen=True)
class Stage:
    parts: int
    tiling: Tiling
    sums: bool = False
    finishes: bool = False
    applies: bool = False

    @property
    def flags(self) -> dict[str, bool]:
        return {"SUMS": self.sums, "FINISHES": self.finishes, "APPLIES": self.applies}


class Grid:
    """How one call is cut into programs. That depends on the shape and the card alone, so its bits never vary."""

    def __init__(self, work: Work, sizes: Sequence[int], device: torch.device) -> None:
        self.channels, self.rows = sizes[1], math.prod(sizes) // sizes[1]
        self.tiling = tiling_for(work, math.prod(sizes))
        if self.channels % self.tiling.channels:  # A wide tile would be partly empty.
            self.tiling = replace(self.tiling, channels=min(self.tiling.channels, _NARROW_TILE))
        self._device = device

    def parts(self, per_sm: float) -> int:
        """How many programs share the rows."""
        tiles = math.ceil(self.rows * self.tiling.channels / self.tiling.values)
        most = max(int(per_sm * sm_count(self._device)) // math.ceil(self.channels / self.tiling.channels), 1)
        return min(programs_for(tiles, most), _MOST_ROWS_OF_GRID)

    def stages(self) -> Iterator[Stage]:
        """BatchNorm's launches."""
        tiling = self.tiling
        summing, applying = self.parts(tiling.summing), self.parts(tiling.applying)
        if tiling.kernels > 1:
            yield Stage(summing, tiling, sums=True)
        if tiling.kernels > 2:
            yield Stage(1, FINISHING, finishes=True)
        yield Stage(applying, tiling, sums=tiling.kernels == 1, finishes=tiling.kernels < 3, applies=True)

    def launch(
        self, program: Any, parts: int, matrices: dict[str, Any], tiling: Tiling | None = None, /, **arguments: Any
    ) -> None:
        """Each of `matrices` is a tensor, a list of them, or None."""
        pitches = [self.channels]

        def described(matrix: Tensor | Sequence[Tensor] | None) -> Any:
            if not isinstance(matrix, Tensor):
                return matrix and tuple(map(described, matrix))
            pitch = pitch_of(matrix.shape, matrix.stride())
            assert pitch, f"expected rows of channels, got strides {matrix.stride()} for {matrix.shape}"
            pitches.append(pitch)
            return matrix, steady(pitch)

        arguments |= {name: described(matrix) for name, matrix in matrices.items()}
        if chained := can_chain(self._device):
            arguments["launch_pdl"] = True
        tiling = tiling or self.tiling
        program[math.ceil(self.channels / tiling.channels), parts](
            **arguments,
            rows=self.rows,
            channels=self.channels,
            ROWS=tiling.values // tiling.channels,
            CHANNELS=tiling.channels,
            VECTOR=math.gcd(8, *pitches),
            CHAINED=chained,
            num_warps=tiling.warps,
        )


def programs_for(tiles: int, most: float) -> int:
    """As many as may be, if all are to get about as many tiles."""
    return math.ceil(tiles / math.ceil(tiles / most))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def steady(number: int) -> int:
    """Triton compiles anew by whether each number in a tuple is a multiple of 16. So all are; the kernel divides."""
    return 16 * number


@cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@cache
def can_chain(device: torch.device) -> bool:
    """From Hopper on, a kernel can start while the one before it ends: CUDA's programmatic dependent launch."""
    return device.type == "cuda" and (compute_capability(device) or (0, 0)) >= (9, 0)
