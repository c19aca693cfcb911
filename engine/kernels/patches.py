"""A first convolution whose windows tile the image, as a vision transformer's does, is one matrix product.

cuDNN pads such images' three channels, and takes several times as long.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from ..tape.work import flops
from .channels import are_rows
from .flow import Flow, Position
from .rule import KernelRule, call, kernel

_aten = torch.ops.aten
_MOST_COLOURS = 4


@kernel("result")
def copy_patches(images: Tensor, result: Tensor) -> None:
    """`result` is [images, rows of patches, columns of patches, height, width, colours]."""
    height, width = result.shape[3:5]
    result.copy_(images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 4, 5, 1))


@kernel("result")
def patch_convolution(patches: Tensor, weight: Tensor, result: Tensor) -> None:
    torch.mm(patches.flatten(3).flatten(0, 2), _channels_last(weight).flatten(1).t(), out=_pixels(result))


@kernel("result")
def patch_weight_gradient(patches: Tensor, gradient: Tensor, result: Tensor) -> None:
    torch.mm(_pixels(gradient).t(), patches.flatten(3).flatten(0, 2), out=_channels_last(result).view(len(result), -1))


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _pixels(images: Tensor) -> Tensor:
    return _channels_last(images).view(-1, images.shape[1])


def _covers(operation: Operation, *channels_last: View | None) -> bool:
    named = operation.named_arguments()
    images, window = named["input"], named["weight"].sizes[2:]
    plain = not named["transposed"] and named["groups"] == 1 and set(named["dilation"]) == {1}
    tiles = len(window) == 2 and tuple(named["stride"]) == window and not any(named["padding"]) and max(window) > 1
    laid_out = all(view and are_rows(view) and view.is_dense and view.dtype.itemsize == 2 for view in channels_last)
    return bool(plain and tiles and laid_out and images.sizes[1] <= _MOST_COLOURS)


def _patches(flow: Flow, at: Position, output: View) -> tuple[View, list[Operation]]:
    """And the operation that makes them, unless the forward pass has already."""
    images = flow[at].argument("input")
    sizes = images.sizes[0], *output.sizes[2:], *flow[at].argument("weight").sizes[2:], images.sizes[1]
    for known in flow.earlier_calls(copy_patches, images, at):
        if known.args[-1].sizes == sizes:
            return known.args[-1], []
    result = flow.new_view(sizes, torch.empty(sizes, device="meta").stride(), images.dtype)
    return result, [call(copy_patches, flow[at].origin, [result], images=images, result=result)]


def _forward(flow: Flow, at: Position) -> None:
    whole, result = flow[at], flow[at].results[0]
    if whole.operator == _aten.convolution.default and not whole.argument("bias") and result and _covers(whole, result):
        patches, copying = _patches(flow, at, result)
        arguments = {"patches": patches, "weight": whole.argument("weight"), "result": result}
        own = call(replace(patch_convolution, flops=flops(whole)), whole.origin, [result], **arguments)
        flow.merge([at], at, *copying, own)


def _backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.convolution_backward.default or list(whole.args[-1]) != [False, True, False]:
        return
    if (result := whole.results[1]) and _covers(whole, gradient := whole.args[0], result):
        patches, copying = _patches(flow, at, gradient)
        arguments = {"patches": patches, "gradient": gradient, "result": result}
        own = call(replace(patch_weight_gradient, flops=flops(whole)), whole.origin, [result], **arguments)
        flow.merge([at], at, *copying, own)


RULES = (KernelRule({"convolution"}, _forward), KernelRule({"convolution_backward"}, _backward))
