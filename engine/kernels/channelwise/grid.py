"""The launch grid of the kernels that work on tiles: columns of programs over channels, and parts over rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import launching
from ..layouts import row_stride_of
from ..tiling import POINTWISE_KEYS, Tiling, TilingKey, tiling_for

_MAX_GRID_Y = 65_535  # CUDA's limit.
_FALLBACK_TILE_WIDTH = 32

MatrixArgument = Tensor | Sequence[Tensor] | None


class ChannelGrid:
    """How one call is divided among programs. Only the shape and the GPU decide, so results are deterministic."""

    def __init__(self, key: TilingKey, sizes: Sequence[int], device: torch.device) -> None:
        self.channels = sizes[1]
        self.rows = math.prod(sizes) // self.channels
        self.tiling = tiling_for(key, math.prod(sizes))
        # A wide tile would be partly empty. But in a matrix product, each column of tiles reads the whole input.
        if self.channels % self.tiling.channels and key not in POINTWISE_KEYS:
            self.tiling = replace(self.tiling, channels=min(self.tiling.channels, _FALLBACK_TILE_WIDTH))
        self._device = device

    @property
    def reduce_parts(self) -> int:
        """How many programs share the rows in a launch that sums them."""
        return self._parts(self.tiling.reduce_per_sm)

    @property
    def apply_parts(self) -> int:
        """How many programs share the rows in a launch that writes results."""
        return self._parts(self.tiling.apply_per_sm)

    def launch(
        self,
        triton_kernel: Any,
        *,
        parts: int,
        matrices: Mapping[str, MatrixArgument],
        tiling: Tiling | None = None,
        **arguments: Any,
    ) -> None:
        """Launch a kernel. `matrices` are its arguments that take a row stride with each tensor, by parameter name."""
        row_strides = [self.channels]

        def with_row_stride(matrix: MatrixArgument) -> Any:
            if matrix is None:
                return None
            if not isinstance(matrix, Tensor):
                return tuple(map(with_row_stride, matrix))
            row_stride = row_stride_of(matrix.shape, matrix.stride())
            assert row_stride, f"expected rows of channels, got strides {matrix.stride()} for {matrix.shape}"
            row_strides.append(row_stride)
            return matrix, launching.times_16(row_stride)

        arguments |= {name: with_row_stride(matrix) for name, matrix in matrices.items()}
        dependent_launch = launching.supports_dependent_launch(self._device)
        if dependent_launch:
            arguments["launch_pdl"] = True
        tiling = tiling or self.tiling
        triton_kernel[math.ceil(self.channels / tiling.channels), parts](
            **arguments,
            n_rows=self.rows,
            n_cols=self.channels,
            BLOCK_ROWS=tiling.rows,
            BLOCK_COLS=tiling.channels,
            VECTOR=math.gcd(8, *row_strides),
            PDL=dependent_launch,
            num_warps=tiling.warps,
        )

    def _parts(self, programs_per_sm: float) -> int:
        row_tiles = math.ceil(self.rows / self.tiling.rows)
        column_tiles = math.ceil(self.channels / self.tiling.channels)
        limit = max(int(programs_per_sm * launching.sm_count(self._device)) // column_tiles, 1)
        return min(launching.balanced_program_count(row_tiles, limit), _MAX_GRID_Y)
