"""Loads a generated kernel into Triton, chooses its tiles, and launches it."""

import hashlib
import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import launching
from ..rule import kernel
from ..tiling import TilingKey, tiling_for
from .source import ChainKernel

_MAX_WARPS = 16  # With more, a thread could have only 64 registers.


@dataclass(frozen=True)
class _ChainGrid:
    """How one call is divided among programs. Only the shape and the GPU decide, so results are deterministic."""

    block_rows: int
    block_cols: int
    warps: int
    column_tiles: int
    parts: int  # How many programs share the rows.


@kernel("results", "partial_sums")
def fused_chain(
    inputs: Sequence[Tensor], results: Sequence[Tensor], generated: ChainKernel, partial_sums: Tensor | None
) -> None:
    """Run a generated kernel. `partial_sums` gets an equal block of rows for each of its sums."""
    grid = _grid_of(generated, (*inputs, *results)[0].device if partial_sums is None else partial_sums.device)
    parts = grid.parts if partial_sums is None else len(partial_sums) // generated.sum_count
    _jit(generated.name, generated.source)[(parts * grid.column_tiles,)](
        *inputs,
        *results,
        Partial_ptr=partial_sums,
        BLOCK_ROWS=grid.block_rows,
        BLOCK_COLS=grid.block_cols,
        num_warps=grid.warps,
        enable_fp_fusion=False,
    )


def partial_sums_shape(generated: ChainKernel, device: torch.device) -> tuple[int, int]:
    """Return the shape of the partial sums that the kernel writes."""
    return generated.sum_count * _grid_of(generated, device).parts, generated.space.columns


def tiling_key_of(generated: ChainKernel) -> TilingKey:
    if generated.holds_whole_rows:
        return "chain rows and sums" if generated.sum_count else "chain rows"
    return "chain sums" if generated.sum_count else "chain"


def _grid_of(generated: ChainKernel, device: torch.device) -> _ChainGrid:
    tiling = tiling_for(tiling_key_of(generated))
    rows, columns = generated.space
    padded_rows, padded_columns = map(launching.next_power_of_two, generated.space)
    min_cols = padded_columns if generated.holds_whole_rows else min(tiling.channels, padded_columns)
    block_rows = min(max(tiling.elements // min_cols, 1), padded_rows)
    block_cols = min(max(tiling.elements // block_rows, min_cols), padded_columns)
    column_tiles, parts = math.ceil(columns / block_cols), math.ceil(rows / block_rows)
    if generated.sum_count:
        limit = max(int(tiling.reduce_per_sm * launching.sm_count(device)) // column_tiles, 1)
        parts = launching.balanced_program_count(parts, limit)
    warps = min(tiling.warps * max(block_cols // tiling.elements, 1), _MAX_WARPS)
    return _ChainGrid(block_rows, block_cols, warps, column_tiles, parts)


@cache
def _jit(name: str, source: str) -> Any:
    """Return the source's function as a Triton kernel. Triton reads a function's source through `linecache`."""
    import triton

    from ..channelwise.activations_triton import activated, through_activation

    path = f"<lanework chain {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = {
        "__name__": __name__,
        "tl": triton.language,
        "activated": activated,
        "through_activation": through_activation,
    }
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
