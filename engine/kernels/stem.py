"""A network's first convolution, and its weight gradient. On images of three channels, cuDNN's are ten times too slow.

They also begin and end the step, where nothing can run beside them. So the images are first copied with their
zero padding and with four channels. Each row of a window is then one aligned run of memory, 8 pixels × 4 channels
for a 7×7 window, and a tile of windows is a plain matrix, which the tensor cores multiply by the padded weights.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from ..tape.work import flops
from .activations import Name
from .channels import is_dense_and_narrow, power_of_two, sm_count
from .flow import Flow, Position
from .rule import KernelRule, call, kernel
from .sums import add_up
from .tiling import Tiling, tiling_for

_aten = torch.ops.aten
_COLOURS = 4
_MOST_WEIGHTS = 2**14  # After padding. A program holds them all, or their gradients.
_SHARED_BYTES = 200 * 2**10  # That a block must be allowed.
_PAD_BLOCK = 512
Pair = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    window: Pair
    stride: Pair
    padding: Pair
    output: Pair
    filters: int

    @property
    def padded_window(self) -> Pair:
        return max(power_of_two(self.window[0]), 4), max(power_of_two(self.window[1]), 4)

    @property
    def padded_images(self) -> Pair:
        """As far as the last window reaches. An even width keeps each row aligned."""
        height, width = ((count - 1) * step for count, step in zip(self.output, self.stride, strict=True))
        return height + self.window[0], width + width % 2 + self.padded_window[1]

    @property
    def depth(self) -> int:
        """The length of a window, as a row of the matrix."""
        return math.prod(self.padded_window) * _COLOURS

    @property
    def width(self) -> int:
        return max(power_of_two(self.filters), 16)

    def constants(self, tiling: Tiling, per_sm: float) -> dict[str, Any]:
        pixels = min(tiling.values // self.depth, 32 * tiling.warps)
        stages = 3 if per_sm * pixels * self.depth <= 2**14 else 2  # As many as shared memory has room for.
        return {
            **{"PADDED": self.padded_images, "OUTPUT": self.output, "STRIDE": self.stride, "TALL": self.window[0]},
            **{"RUN": self.padded_window[1] * _COLOURS, "DEPTH": self.depth, "FILTERS": self.filters},
            **{"WIDTH": self.width, "PIXELS": pixels, "STAGES": stages, "num_warps": tiling.warps},
        }


@kernel("result")
def pad_images(images: Tensor, before: Pair, result: Tensor) -> None:
    """`result` is [images, height, width, 4]."""
    from . import stem_triton

    pixels = result.numel() // _COLOURS
    stem_triton.copy_padded[(math.ceil(pixels / _PAD_BLOCK),)](
        images, result, pixels, tuple(images.shape), images.stride(), tuple(result.shape[1:3]), before, _PAD_BLOCK
    )


@kernel("result")
def stem_convolution(
    padded: Tensor, weight: Tensor, bias: Tensor | None, activation: Name | None, geometry: Geometry, result: Tensor
) -> None:
    from . import stem_triton

    pad_images(weight, (0, 0), weights := weight.new_empty(geometry.filters, *geometry.padded_window, _COLOURS))
    tiling, pixels = tiling_for("stem"), result.numel() // geometry.filters
    stem_triton.stem_convolution[(int(tiling.applying * sm_count(result.device)),)](
        padded, weights, bias, result, pixels, activation, **geometry.constants(tiling, tiling.applying)
    )


@kernel("result")
def stem_weight_gradient(padded: Tensor, gradient: Tensor, geometry: Geometry, result: Tensor) -> None:
    from . import stem_triton

    tiling, pixels = tiling_for("stem backward"), gradient.numel() // geometry.filters
    parts, constants = int(tiling.summing * sm_count(result.device)), geometry.constants(tiling, tiling.summing)
    partial = result.new_empty(geometry.depth, parts, geometry.width, dtype=torch.float32)
    stem_triton.stem_wgrad[(parts,)](padded, gradient, partial, pixels, **constants)
    stem_triton.reduce_stem_wgrad[tuple(result.shape[1:])](
        partial, result, parts, result.stride(), constants["RUN"], geometry.filters, geometry.width, num_warps=8
    )


def _geometry_of(flow: Flow, operation: Operation, output: View | None) -> Geometry | None:
    named = operation.named_arguments()
    images, weight = named["input"], named["weight"]
    if len(images.sizes) != 4 or named["transposed"] or named["groups"] != 1 or set(named["dilation"]) != {1}:
        return None
    if not (output and is_dense_and_narrow(output) and _has_room(flow.device)):
        return None
    stride, padding = ((*named[name], *named[name])[:2] for name in ("stride", "padding"))
    geometry = Geometry(weight.sizes[2:], stride, padding, (output.sizes[2], output.sizes[3]), output.sizes[1])
    small = (
        images.sizes[1] <= _COLOURS
        and 1 < max(geometry.window) <= 8
        and geometry.depth * geometry.width <= _MOST_WEIGHTS
    )
    reach = max(images.byte_range[1], images.sizes[0] * math.prod(geometry.padded_images) * _COLOURS)
    return geometry if small and geometry.width <= 128 and reach < 2**30 else None


def _padded(flow: Flow, at: Position, geometry: Geometry) -> tuple[View, list[Operation]]:
    """The padded images, and the operation that makes them, unless the forward pass has already."""
    images = flow[at].argument("input")
    height, width = geometry.padded_images
    sizes = images.sizes[0], height, width, _COLOURS
    for known in flow.earlier_calls(pad_images, images, at):
        if (known.argument("before"), known.args[-1].sizes) == (geometry.padding, sizes):
            return known.args[-1], []
    result = flow.new_view(sizes, (height * width * _COLOURS, width * _COLOURS, _COLOURS, 1), images.dtype)
    return result, [call(pad_images, flow[at].origin, [result], images=images, before=geometry.padding, result=result)]


def _forward(flow: Flow, at: Position) -> None:
    """The rule for biases has been here before, and its kernel becomes this one's last step."""
    convolution = flow[at]
    if convolution.operator != _aten.convolution.default or convolution.argument("bias"):
        return
    if not ((result := convolution.results[0]) and (geometry := _geometry_of(flow, convolution, result))):
        return
    members, last_step = [at], {}
    after = flow.users(result)[1:]
    if len(after) == 1 and (adding := flow[after[0]]).operator is add_up and adding.argument("bias"):
        members, last_step = [at, *after], {name: adding.argument(name) for name in ("bias", "activation")}
        result = adding.argument("result")
    padded, padding = _padded(flow, at, geometry)
    arguments = {"padded": padded, "weight": convolution.argument("weight"), "geometry": geometry, "result": result}
    own = call(
        replace(stem_convolution, flops=flops(convolution)), convolution.origin, [result], **arguments, **last_step
    )
    flow.merge(members, at, *padding, own)


def _backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.convolution_backward.default or list(whole.args[-1]) != [False, True, False]:
        return
    if (result := whole.results[1]) and (geometry := _geometry_of(flow, whole, whole.args[0])):
        padded, padding = _padded(flow, at, geometry)
        arguments = {"padded": padded, "gradient": whole.args[0], "geometry": geometry, "result": result}
        own = call(replace(stem_weight_gradient, flops=flops(whole)), whole.origin, [result], **arguments)
        flow.merge([at], at, *padding, own)


def _has_room(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0) >= _SHARED_BYTES


RULES = (KernelRule({"convolution"}, _forward), KernelRule({"convolution_backward"}, _backward))
