"""Which of PyTorch's pooling calls Lanework's operators replace."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...device.torch_private import Operator
from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import DTYPES, MAX_ELEMENTS
from ..rule import KernelRule
from ..workarounds import AVG_POOL_GRADIENT_BUG
from .operators import PoolWindow

_lanework = torch.ops.lanework  # Importing .operators has registered them.
_MAX_WINDOW = 5


def supported_window(
    arguments: Mapping[str, Any], sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> PoolWindow | None:
    """Return the window of a call with these arguments, if it is small and square and the input is channels-last."""
    if len(sizes) != 4 or strides[1] != 1 or min(sizes[1:]) < 2 or math.prod(sizes) >= MAX_ELEMENTS:
        return None
    if dtype not in DTYPES or arguments.get("divisor_override"):
        return None
    size = _square_side(arguments["kernel_size"])
    stride = _square_side(arguments.get("stride") or arguments["kernel_size"])
    padding = _square_side(arguments.get("padding", 0))
    if size is None or stride is None or padding is None or _square_side(arguments.get("dilation", 1)) != 1:
        return None
    if max(size, stride) > _MAX_WINDOW:
        return None
    return PoolWindow(size, stride, padding, int(arguments.get("count_include_pad", True)))


def _square_side(value: int | Sequence[int]) -> int | None:
    """Return the number that an argument gives for both the height and the width, or None if they differ."""
    if isinstance(value, int):
        return value
    return value[0] if len(set(value)) == 1 else None


def _replacement(operation: Operation, operator: Operator, *indices: View) -> Operation | None:
    """Return the operation as a call of Lanework's operator, or None if that does not support it."""
    images, result = operation.argument("self"), operation.results[0]
    if not operation.allocates or not result:
        return None
    window = supported_window(operation.named_arguments(), images.sizes, images.strides, images.dtype)
    if not window or result.strides[1] != 1:
        return None
    args = (operation.args[0], *indices, list(result.sizes), list(window))
    return replace(operation, operator=operator, args=args, kwargs={})


def _replace_max_pool(flow: Flow, position: Position) -> None:
    """Lanework's indices have their own format, so the forward pass is replaced only along with all their readers."""
    result, indices = flow[position].results
    forward = _replacement(flow[position], _lanework.max_pool.default)
    if not result or not indices or not forward or flow.outlives_step(indices):
        return
    byte_indices = replace(result, buffer=indices.buffer, dtype=torch.uint8)
    replacements = {position: replace(forward, results=(result, byte_indices))}
    for reader in flow.users(indices)[1:]:
        if flow.kind(reader) != "max_pool2d_with_indices_backward" or flow[reader].argument("indices") != indices:
            return
        backward = _replacement(flow[reader], _lanework.max_pool_backward.default, byte_indices)
        if not backward:
            return
        replacements[reader] = backward
    flow.resize(byte_indices)
    for replaced, replacement in replacements.items():
        flow.put(replaced, replacement)


def _replace_with(operator: Operator, flow: Flow, position: Position) -> None:
    if replacement := _replacement(flow[position], operator):
        flow.put(position, replacement)


RULES = (
    KernelRule({"max_pool2d_with_indices"}, _replace_max_pool),
    KernelRule({"avg_pool2d"}, partial(_replace_with, _lanework.average_pool.default)),
    KernelRule(
        {"avg_pool2d_backward"},
        partial(_replace_with, _lanework.average_pool_backward.default),
        fixes=AVG_POOL_GRADIENT_BUG,
    ),
)
