"""Chooses between implementations as PyTorch does on CUDA.

Operators such as `batch_norm` are composite: C++ code above autograd looks at the device, and calls other operators.
The functions here take that code's place for CPU tensors. Autograd's own formulas then give CUDA's backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...device.torch_private import Operator, overriding_kernels, run_composite, suggested_memory_format
from .attention import scaled_dot_product_attention
from .recurrent import RECURRENT_KERNELS

aten = torch.ops.aten

_MAX_CUDNN_ELEMENTS = 2**31 - 1


@contextmanager
def cuda_kernel_choices() -> Iterator[None]:
    """Within the block, composite operators choose CUDA's implementations for CPU tensors, on every thread."""
    composites: dict[Operator, Callable[..., Any]] = {
        aten.batch_norm.default: _batch_norm,
        aten.group_norm.default: _group_norm,
        aten.dropout.default: _dropout,
        aten.one_hot.default: _one_hot,
        aten.softmax.int: partial(_softmax, aten.softmax.int, aten._softmax.default),
        aten.log_softmax.int: partial(_softmax, aten.log_softmax.int, aten._log_softmax.default),
        aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
        **RECURRENT_KERNELS,
    }
    # This one is composite only on a device for which it has no kernel.
    with (
        overriding_kernels("AutogradCPU", composites),
        overriding_kernels("CPU", {aten._fused_rms_norm.default: _never}),
    ):
        yield


def _never(*args: Any) -> NoReturn:
    raise NotImplementedError("RMSNorm cannot be computed while a step is being predicted.")


def _batch_norm(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    options = weight, bias, running_mean, running_var, training, momentum, eps
    uses_cudnn = (
        cudnn_enabled
        and weight is not None
        and bias is not None
        and images.dim() >= 3
        and weight.shape == images.shape[1:2]  # Otherwise PyTorch's own code raises the usual error.
        and images.dtype != torch.bfloat16
        and weight.dtype in (torch.float32, torch.float64)
        and (training or running_mean is not None)
        and 0 < images.numel() < _MAX_CUDNN_ELEMENTS
    )
    if not uses_cudnn:
        return run_composite(aten.batch_norm.default, images, *options, cudnn_enabled)
    return aten.cudnn_batch_norm(images.contiguous(memory_format=suggested_memory_format(images)), *options)[0]


def _group_norm(images: Tensor, *options: Any) -> Tensor:
    """CUDA has no channels-last GroupNorm, so its input and its gradient are copied first."""
    output = run_composite(aten.group_norm.default, images.contiguous(), *options)
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)
    return output


def _dropout(values: Tensor, probability: float, train: bool) -> Tensor:
    if train and 0 < probability < 1 and values.numel():
        return aten.native_dropout(values, probability, train)[0]
    return run_composite(aten.dropout.default, values, probability, train)


def _one_hot(labels: Tensor, classes: int = -1) -> Tensor:
    """Only the CPU reads the labels to check them."""
    if classes < 1 or labels.dtype != torch.int64:
        return run_composite(aten.one_hot.default, labels, classes)
    return torch.zeros(*labels.shape, classes, dtype=labels.dtype).scatter_(-1, labels.unsqueeze(-1), 1)


def _softmax(composite: Operator, kernel: Operator, logits: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """CUDA's kernel reads fp16 and writes fp32, with no cast before it."""
    if logits.dtype == torch.float16 and dtype == torch.float32:
        return kernel(logits, dim, True)
    return run_composite(composite, logits, dim, dtype)
