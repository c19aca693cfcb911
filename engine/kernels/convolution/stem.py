"""A network's first convolution, and its weight gradient. On three-channel images, cuDNN's are ten times too slow.

They also begin and end the step, where nothing can overlap them. The images are first copied with their zero padding
and with four channels. Each row of a window is then one aligned run of memory, 8 pixels × 4 channels for a 7×7 window.
So a tile of windows is a plain matrix, which the tensor cores multiply by the weights, padded in the same way.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ...tape.work import flops
from .. import launching
from ..channelwise.activations import Activation
from ..channelwise.sums import add_up
from ..flow import Flow, Position
from ..layouts import MAX_ELEMENTS, is_channels_last_16_bit
from ..rule import KernelRule, call, kernel
from ..speed_trial import is_faster, needs_trial
from ..tiling import Tiling, tiling_for

_aten = torch.ops.aten
_PADDED_CHANNELS = 4
_MAX_WINDOW = 8
_MAX_FILTERS = 128
_MAX_PADDED_WEIGHTS = 2**14  # A program holds all the weights, or all their gradients.
_PAD_BLOCK_SIZE = 512

Pair = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class StemGeometry:
    """The sizes of a convolution, and of the matrix product that computes it."""

    window: Pair
    stride: Pair
    padding: Pair
    output: Pair
    filters: int

    @property
    def padded_window(self) -> Pair:
        height, width = (max(launching.next_power_of_two(side), 4) for side in self.window)
        return height, width

    @property
    def padded_images(self) -> Pair:
        """The size that the last window needs. An even width keeps each row aligned."""
        last_top = (self.output[0] - 1) * self.stride[0]
        last_left = (self.output[1] - 1) * self.stride[1]
        return last_top + self.window[0], last_left + last_left % 2 + self.padded_window[1]

    @property
    def block_k(self) -> int:
        """The number of elements in a padded window: the inner dimension of the matrix product."""
        return math.prod(self.padded_window) * _PADDED_CHANNELS

    @property
    def block_n(self) -> int:
        """The number of filters, padded for the tensor cores."""
        return max(launching.next_power_of_two(self.filters), 16)

    @property
    def window_row_elements(self) -> int:
        return self.padded_window[1] * _PADDED_CHANNELS

    def constants(self, tiling: Tiling, programs_per_sm: float) -> dict[str, Any]:
        """Return the keyword arguments that the forward and the weight-gradient kernel share."""
        block_m = min(tiling.elements // self.block_k, 32 * tiling.warps)
        three_stages_fit = programs_per_sm * block_m * self.block_k <= 2**14  # In shared memory.
        return {
            "PADDED_SIZE": self.padded_images,
            "OUTPUT_SIZE": self.output,
            "STRIDE": self.stride,
            "WINDOW_HEIGHT": self.window[0],
            "WINDOW_ROW": self.window_row_elements,
            "BLOCK_K": self.block_k,
            "N_FILTERS": self.filters,
            "BLOCK_N": self.block_n,
            "BLOCK_M": block_m,
            "NUM_STAGES": 3 if three_stages_fit else 2,
            "num_warps": tiling.warps,
        }


@kernel("result")
def pad_images(images: Tensor, padding: Pair, result: Tensor) -> None:
    """Copy the images into `result`, which is [images, height, width, 4], with `padding` above and to the left."""
    from . import stem_triton

    pixels = result.numel() // _PADDED_CHANNELS
    stem_triton.copy_padded[(math.ceil(pixels / _PAD_BLOCK_SIZE),)](
        X_ptr=images,
        Y_ptr=result,
        n_pixels=pixels,
        X_SIZES=tuple(images.shape),
        X_STRIDES=images.stride(),
        PADDED_SIZE=tuple(result.shape[1:3]),
        PADDING=padding,
        BLOCK_SIZE=_PAD_BLOCK_SIZE,
    )


@kernel("result")
def stem_convolution(
    padded: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    geometry: StemGeometry,
    result: Tensor,
) -> None:
    """Compute result = activation(convolution(padded, weight) + bias). There is an activation only with a bias."""
    from . import stem_triton

    padded_weight = weight.new_empty(geometry.filters, *geometry.padded_window, _PADDED_CHANNELS)
    pad_images(weight, (0, 0), padded_weight)
    tiling = tiling_for("stem")
    stem_triton.stem_convolution[(int(tiling.apply_per_sm * launching.sm_count(result.device)),)](
        X_ptr=padded,
        W_ptr=padded_weight,
        B_ptr=bias,
        Y_ptr=result,
        n_pixels=result.numel() // geometry.filters,
        ACTIVATION=activation,
        **geometry.constants(tiling, tiling.apply_per_sm),
    )


@kernel("result")
def stem_weight_gradient(padded: Tensor, gradient: Tensor, geometry: StemGeometry, result: Tensor) -> None:
    from . import stem_triton

    tiling = tiling_for("stem backward")
    parts = int(tiling.reduce_per_sm * launching.sm_count(result.device))
    partial_sums = result.new_empty(geometry.block_k, parts, geometry.block_n, dtype=torch.float32)
    stem_triton.stem_wgrad[(parts,)](
        X_ptr=padded,
        dY_ptr=gradient,
        Partial_ptr=partial_sums,
        n_pixels=gradient.numel() // geometry.filters,
        **geometry.constants(tiling, tiling.reduce_per_sm),
    )
    stem_triton.reduce_stem_wgrad[tuple(result.shape[1:])](
        Partial_ptr=partial_sums,
        dW_ptr=result,
        n_parts=parts,
        W_STRIDES=result.stride(),
        WINDOW_ROW=geometry.window_row_elements,
        N_FILTERS=geometry.filters,
        BLOCK_N=geometry.block_n,
        num_warps=8,
    )


def _supported_geometry(operation: Operation, output: View) -> StemGeometry | None:
    """Return the convolution's geometry, or None if the kernels do not support it."""
    named = operation.named_arguments()
    images, weight = named["input"], named["weight"]
    if len(images.sizes) != 4 or named["transposed"] or named["groups"] != 1 or set(named["dilation"]) != {1}:
        return None
    if not is_channels_last_16_bit(output):
        return None
    geometry = StemGeometry(
        window=weight.sizes[2:],
        stride=(named["stride"][0], named["stride"][-1]),  # One number may stand for both.
        padding=(named["padding"][0], named["padding"][-1]),
        output=(output.sizes[2], output.sizes[3]),
        filters=output.sizes[1],
    )
    padded_elements = images.sizes[0] * math.prod(geometry.padded_images) * _PADDED_CHANNELS
    supported = (
        images.sizes[1] <= _PADDED_CHANNELS
        and images.sizes[2] > 1  # The tilings are for images, and not for a 1-D convolution's single row.
        and 1 < max(geometry.window) <= _MAX_WINDOW
        and geometry.filters <= _MAX_FILTERS
        and geometry.block_k * geometry.block_n <= _MAX_PADDED_WEIGHTS
        and max(images.byte_range[1], padded_elements) < MAX_ELEMENTS
    )
    return geometry if supported else None


def _merge_if_faster(flow: Flow, members: list[Position], replacements: list[Operation]) -> None:
    originals = [flow[member] for member in members]
    if not needs_trial(flow.device) or is_faster(replacements, originals, flow.device):
        flow.merge(members, members[0], *replacements)


def _get_padded_images(flow: Flow, position: Position, geometry: StemGeometry) -> tuple[View, list[Operation]]:
    """Return the padded images, and the operations that compute them. There are none if the forward pass did."""
    images = flow[position].argument("input")
    height, width = geometry.padded_images
    sizes = (images.sizes[0], height, width, _PADDED_CHANNELS)
    for earlier in flow.earlier_calls(pad_images, images, position):
        if earlier.argument("padding") == geometry.padding and earlier.argument("result").sizes == sizes:
            return earlier.argument("result"), []
    strides = (height * width * _PADDED_CHANNELS, width * _PADDED_CHANNELS, _PADDED_CHANNELS, 1)
    padded = flow.new_view(sizes, strides, images.dtype)
    origin = flow[position].origin
    return padded, [call(pad_images, origin, creates=[padded], images=images, padding=geometry.padding, result=padded)]


def _replace_forward(flow: Flow, position: Position) -> None:
    """Replace the convolution. If the bias rule has put an `add_up` after it, that becomes the kernel's epilogue."""
    convolution = flow[position]
    if convolution.operator != _aten.convolution.default or convolution.argument("bias"):
        return
    result = flow.result(position)
    geometry = _supported_geometry(convolution, result)
    if not geometry:
        return
    members = [position]
    bias = None
    activation = None
    readers = flow.users(result)[1:]
    if len(readers) == 1 and flow[readers[0]].operator is add_up and flow[readers[0]].argument("bias"):
        members += readers
        bias, activation, result = (flow[readers[0]].argument(name) for name in ("bias", "activation", "result"))
    padded, padding = _get_padded_images(flow, position, geometry)
    replacement = call(
        replace(stem_convolution, flops=flops(convolution)),
        convolution.origin,
        creates=[result],
        padded=padded,
        weight=convolution.argument("weight"),
        bias=bias,
        activation=activation,
        geometry=geometry,
        result=result,
    )
    _merge_if_faster(flow, members, [*padding, replacement])


def _replace_weight_gradient(flow: Flow, position: Position) -> None:
    backward = flow[position]
    if backward.operator != _aten.convolution_backward.default:
        return
    gradient, result = backward.args[0], backward.results[1]
    needs_weight_only = list(backward.argument("output_mask")) == [False, True, False]
    if not needs_weight_only or not result or not (geometry := _supported_geometry(backward, gradient)):
        return
    padded, padding = _get_padded_images(flow, position, geometry)
    replacement = call(
        replace(stem_weight_gradient, flops=flops(backward)),
        backward.origin,
        creates=[result],
        padded=padded,
        gradient=gradient,
        geometry=geometry,
        result=result,
    )
    _merge_if_faster(flow, [position], [*padding, replacement])


RULES = (KernelRule({"convolution"}, _replace_forward), KernelRule({"convolution_backward"}, _replace_weight_gradient))
