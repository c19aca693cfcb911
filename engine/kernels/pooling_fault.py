"""PyTorch issue 188344: on CUDA, padded channels-last average pooling gets a wrong gradient. Torch 2.11 has it."""

from functools import cache
from typing import Any

import torch

from ..device.torch_private import Operator, TorchDispatchMode
from ..tape.tape import Operation
from .rule import Fault

AVERAGE_POOL_BACKWARD = torch.ops.aten.avg_pool2d_backward.default


def _strikes(operation: Operation, device: torch.device) -> bool:
    if operation.operator != AVERAGE_POOL_BACKWARD or not any(operation.argument("padding")):
        return False
    sizes, strides = (images := operation.argument("self")).sizes, images.strides
    return len(sizes) == 4 and sizes[1] > 1 and strides[1] == 1 and _is_present(device)


class Corrected(TorchDispatchMode):
    """Computes that gradient in the other layout, where it is right."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func != AVERAGE_POOL_BACKWARD:
            return func(*args, **(kwargs or {}))
        gradient, images, *rest = args
        return torch.empty_like(images).copy_(func(gradient.contiguous(), images.contiguous(), *rest, **(kwargs or {})))


@cache
def _is_present(device: torch.device) -> bool:
    images = torch.arange(32.0, device=device).view(1, 2, 4, 4)
    right, suspect = (
        AVERAGE_POOL_BACKWARD(laid_out, laid_out, [3, 3], [1, 1], [1, 1], False, True, None)
        for laid_out in (images, images.contiguous(memory_format=torch.channels_last))
    )
    return not torch.allclose(right, suspect)


FAULT = Fault(
    _strikes,
    Corrected,
    note="This PyTorch gives padded average pooling a wrong gradient on channels-last images (PyTorch issue 188344), "
    "under eager and every schedule that keeps its kernels. Upgrade PyTorch, or train in fp32.",
    maths_note="its average pooling has the right gradient, so it is checked against a corrected eager",
)
