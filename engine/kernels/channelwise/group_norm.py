"""Launch the kernels of a channels-last GroupNorm with its activation. group_norm_triton.py has the formulas."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import launching
from ..layouts import row_stride_of
from ..rule import kernel
from .activations import Activation
from .grid import ChannelGrid


@kernel("result", "statistics")
def group_norm(
    source: Tensor,
    shifts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    activation: Activation,
    result: Tensor,
    statistics: Tensor,
) -> None:
    """Compute result = activation(GroupNorm(source + shifts)), and the statistics that the backward pass needs.

    A shift is a vector with a value for each channel, or images of one pixel.
    """
    from . import group_norm_triton

    grid = ChannelGrid("norm", source.shape, source.device)
    pixels = source.shape[2:].numel()
    parts = _whole_samples(grid.reduce_parts, grid, source)
    partial_sums = statistics.new_empty(2 * parts, grid.channels)
    grid.launch(
        group_norm_triton.group_norm_sums,
        parts=parts,
        matrices={"X": source},
        Partial_ptr=partial_sums,
        n_pixels=pixels,
    )
    _launch_by_group(
        group_norm_triton.group_norm_statistics,
        source,
        groups,
        partial_sums,
        X=(source, launching.times_16(row_stride_of(source.shape, source.stride()) or 0)),
        Shifts=tuple((shift, launching.times_16(_sample_stride(shift))) for shift in shifts) or None,
        Statistics_ptr=statistics,
        eps=eps,
    )
    grid.launch(
        group_norm_triton.group_norm_apply,
        parts=_whole_samples(grid.apply_parts, grid, source),
        matrices={"X": source, "Y": result},
        Statistics_ptr=statistics,
        W_ptr=weight,
        B_ptr=bias,
        n_pixels=pixels,
        ACTIVATION=activation,
    )


@kernel("result", "terms")
def group_norm_backward(
    gradient: Tensor,
    source: Tensor,
    statistics: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    activation: Activation,
    addend: Tensor | None,
    result: Tensor,
    terms: Tensor,
) -> None:
    """Compute result = the source's gradient + addend, and each sample's terms of the weight's and bias's gradients."""
    from . import group_norm_triton

    grid = ChannelGrid("norm backward", source.shape, source.device)
    parts = _whole_samples(grid.reduce_parts, grid, source)
    partial_sums = statistics.new_empty(2 * parts, grid.channels)
    coefficients = statistics.new_empty(statistics.shape)
    shared: dict[str, Any] = {
        "Statistics_ptr": statistics,
        "W_ptr": weight,
        "B_ptr": bias,
        "n_pixels": source.shape[2:].numel(),
        "ACTIVATION": activation,
    }
    grid.launch(
        group_norm_triton.group_norm_backward_sums,
        parts=parts,
        matrices={"X": source, "dY": gradient},
        Partial_ptr=partial_sums,
        **shared,
    )
    _launch_by_group(
        group_norm_triton.group_norm_coefficients,
        source,
        groups,
        partial_sums,
        Statistics_ptr=statistics,
        W_ptr=weight,
        Coefficients_ptr=coefficients,
        Terms_ptr=terms,
    )
    grid.launch(
        group_norm_triton.group_norm_backward_apply,
        parts=_whole_samples(grid.apply_parts, grid, source),
        matrices={"X": source, "dY": gradient, "Addend": addend, "dX": result},
        Coefficients_ptr=coefficients,
        **shared,
    )


def _sample_stride(shift: Tensor) -> int:
    return shift.stride(0) if shift.dim() == 4 and len(shift) > 1 else 0


def _whole_samples(parts: int, grid: ChannelGrid, images: Tensor) -> int:
    """Return a number of programs close to `parts`, of which each sample has equally many."""
    samples = len(images)
    tiles = math.ceil(grid.rows // samples / grid.tiling.rows)
    return samples * launching.balanced_program_count(tiles, max(parts // samples, 1))


def _launch_by_group(triton_kernel: Any, images: Tensor, groups: int, partial_sums: Tensor, **arguments: Any) -> None:
    samples, channels, *pixels = images.shape
    dependent_launch = launching.supports_dependent_launch(images.device)
    triton_kernel[groups, samples](
        **arguments,
        Partial_ptr=partial_sums,
        n_parts=len(partial_sums) // (2 * samples),
        n_cols=channels,
        n_pixels=math.prod(pixels),
        BLOCK_COLS=launching.next_power_of_two(channels // groups),
        PDL=dependent_launch,
        num_warps=1,
        **{"launch_pdl": True} if dependent_launch else {},
    )
