"""A patch embedding, such as a vision transformer's first convolution, as one matrix product.

Its windows do not overlap. cuDNN pads the images' three channels, and takes several times as long.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...tape.tape import Operation, Origin, View
from ..flow import Flow, Position
from ..layouts import is_channels_last_16_bit
from ..matmul.operations import product_call, transposed
from ..rule import KernelRule, call, kernel

_aten = torch.ops.aten
_MAX_INPUT_CHANNELS = 4


@kernel("result")
def copy_patches(images: Tensor, window: tuple[int, int], result: Tensor) -> None:
    """Copy each patch into a row of `result`, in channels-last order like the weight's rows."""
    height, width = window
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 4, 5, 1)
    result.view(patches.shape).copy_(patches)


def _is_patch_embedding(operation: Operation, *operands: View) -> bool:
    """Return whether the convolution's windows tile its images, and these operands are 16-bit channels-last."""
    named = operation.named_arguments()
    window = named["weight"].sizes[2:]
    if named["transposed"] or named["groups"] != 1 or set(named["dilation"]) != {1} or any(named["padding"]):
        return False
    if len(window) != 2 or tuple(named["stride"]) != window or max(window) == 1:
        return False
    return named["input"].sizes[1] <= _MAX_INPUT_CHANNELS and all(map(is_channels_last_16_bit, operands))


def _get_patches(flow: Flow, position: Position, output: View) -> tuple[View, list[Operation]]:
    """Return the matrix of patches, and the operations that compute it. There are none if the forward pass did."""
    convolution = flow[position]
    images, weight = convolution.argument("input"), convolution.argument("weight")
    window = weight.sizes[2:]
    for earlier in flow.earlier_calls(copy_patches, images, position):
        if earlier.argument("window") == window:
            return earlier.argument("result"), []
    patches = flow.new_matrix(output.count // output.sizes[1], weight.count // weight.sizes[0], images.dtype)
    copy = call(copy_patches, convolution.origin, creates=[patches], images=images, window=window, result=patches)
    return patches, [copy]


def _as_matrix(view: View, columns: int) -> View:
    return replace(view, sizes=(view.count // columns, columns), strides=(columns, 1))


def _matmul(left: View, right: View, result: View, origin: Origin) -> Operation:
    return product_call(None, left, right, _as_matrix(result, right.sizes[1]), origin)


def _replace_forward(flow: Flow, position: Position) -> None:
    convolution = flow[position]
    if convolution.operator != _aten.convolution.default or convolution.argument("bias"):
        return
    result, weight = flow.result(position), convolution.argument("weight")
    if _is_patch_embedding(convolution, result, weight):
        patches, copying = _get_patches(flow, position, result)
        filters = transposed(_as_matrix(weight, patches.sizes[1]))
        flow.merge([position], position, *copying, _matmul(patches, filters, result, convolution.origin))


def _replace_weight_gradient(flow: Flow, position: Position) -> None:
    backward = flow[position]
    if backward.operator != _aten.convolution_backward.default:
        return
    gradient, result = backward.args[0], backward.results[1]
    needs_weight_only = list(backward.argument("output_mask")) == [False, True, False]
    if needs_weight_only and result and _is_patch_embedding(backward, gradient, result):
        patches, copying = _get_patches(flow, position, gradient)
        by_filter = transposed(_as_matrix(gradient, gradient.sizes[1]))
        flow.merge([position], position, *copying, _matmul(by_filter, patches, result, backward.origin))


RULES = (KernelRule({"convolution"}, _replace_forward), KernelRule({"convolution_backward"}, _replace_weight_gradient))
