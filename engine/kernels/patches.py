"""A first convolution whose windows tile the image, as a vision transformer's does, is one matrix product.

cuDNN pads such images' three channels, and takes several times as long.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..tape.tape import Operation, Origin, View
from .channels import is_dense_and_narrow
from .flow import Flow, Position
from .rule import KernelRule, call, kernel

_aten = torch.ops.aten
_MOST_COLOURS = 4


@kernel("result")
def copy_patches(images: Tensor, window: tuple[int, int], result: Tensor) -> None:
    """`result` has a row for each patch, which is channels-last as the weight's rows are."""
    height, width = window
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 4, 5, 1)
    result.view(patches.shape).copy_(patches)


def _covers(operation: Operation, *channels_last: View | None) -> bool:
    named = operation.named_arguments()
    images, window = named["input"], named["weight"].sizes[2:]
    plain = not named["transposed"] and named["groups"] == 1 and set(named["dilation"]) == {1}
    tiles = len(window) == 2 and tuple(named["stride"]) == window and not any(named["padding"]) and max(window) > 1
    laid_out = all(map(is_dense_and_narrow, channels_last))
    return bool(plain and tiles and laid_out and images.sizes[1] <= _MOST_COLOURS)


def _patches(flow: Flow, at: Position, output: View) -> tuple[View, list[Operation]]:
    """And the operation that makes them, unless the forward pass has already."""
    images, weight = flow[at].argument("input"), flow[at].argument("weight")
    for known in flow.earlier_calls(copy_patches, images, at):
        if known.argument("window") == weight.sizes[2:]:
            return known.args[-1], []
    depth = weight.count // weight.sizes[0]
    result = flow.new_view((output.count // output.sizes[1], depth), (depth, 1), images.dtype)
    return result, [
        call(copy_patches, flow[at].origin, [result], images=images, window=weight.sizes[2:], result=result)
    ]


def _matrix(view: View, columns: int, *, transposed: bool = False) -> View:
    sizes, strides, order = (view.count // columns, columns), (columns, 1), -1 if transposed else 1
    return replace(view, sizes=sizes[::order], strides=strides[::order])


def _product(left: View, right: View, result: View, origin: Origin) -> Operation:
    return Operation(_aten.mm.default, (left, right), {}, (_matrix(result, right.sizes[1]),), (result.buffer,), origin)


def _forward(flow: Flow, at: Position) -> None:
    whole, result = flow[at], flow[at].results[0]
    if whole.operator != _aten.convolution.default or whole.argument("bias"):
        return
    if result and _covers(whole, result, weight := whole.argument("weight")):
        patches, copying = _patches(flow, at, result)
        filters = _matrix(weight, patches.sizes[1], transposed=True)
        flow.merge([at], at, *copying, _product(patches, filters, result, whole.origin))


def _backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.convolution_backward.default or list(whole.args[-1]) != [False, True, False]:
        return
    if (result := whole.results[1]) and _covers(whole, gradient := whole.args[0], result):
        patches, copying = _patches(flow, at, gradient)
        pixels = _matrix(gradient, gradient.sizes[1], transposed=True)
        flow.merge([at], at, *copying, _product(pixels, patches, result, whole.origin))


RULES = (KernelRule({"convolution"}, _forward), KernelRule({"convolution_backward"}, _backward))
