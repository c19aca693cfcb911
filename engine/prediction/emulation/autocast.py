"""Makes the CPU's autocast cast as CUDA's does.

The two agree on convolutions and matrix products. They differ on most of the rest: CUDA runs LayerNorm, softmax and
sums in fp32, for example, where the CPU leaves their inputs as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...device.patches import intercept
from ...device.torch_private import (
    Operator,
    operator_name,
    operators_registered_for,
    overriding_kernels,
    parameter_names,
)
from ...tape.tape import leaves, map_leaves

# CUDA's policies, from ATen/autocast_mode.h. Every other operator that its autocast knows runs in fp32.
_IN_16_BITS = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cudnn_convolution", "cudnn_convolution_transpose"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "bmm", "mm", "mv", "matmul", "linear", "einsum"),
    *("chain_matmul", "linalg_multi_dot", "linalg_vecdot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
_WITH_FP32_RESULT = {
    *("softmax", "log_softmax", "sum", "prod", "cumsum", "cumprod", "linalg_vector_norm", "linalg_matrix_norm"),
}
_IN_WIDEST_TYPE = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
}
_CAST_BY_CALLER = "_cudnn_rnn"  # See recurrent.py.


@contextmanager
def cuda_autocast_policies() -> Iterator[None]:
    """Within the block, `torch.autocast("cpu")` casts as `torch.autocast("cuda")` would, on every thread."""
    on_cuda, on_cpu = operators_registered_for("AutocastCUDA"), operators_registered_for("AutocastCPU")
    cast_weights: dict[Tensor, Tensor] = {}

    def clear_cache(original: Callable[[], None]) -> None:
        cast_weights.clear()
        original()

    kernels: dict[Operator, Callable[..., Any]] = dict.fromkeys(on_cpu - on_cuda, torch.library.fallthrough_kernel)
    for operator in on_cuda:
        name = operator_name(operator)
        if name in _IN_16_BITS:
            if operator not in on_cpu:
                kernels[operator] = partial(_run_in_16_bits, cast_weights, operator)
        elif name in _WITH_FP32_RESULT:
            kernels[operator] = partial(_run_with_fp32_result, operator)
        elif name in _IN_WIDEST_TYPE:
            kernels[operator] = partial(_run_in_widest_type, operator)
        elif name == "binary_cross_entropy":
            kernels[operator] = _refuse_binary_cross_entropy
        elif name != _CAST_BY_CALLER:
            kernels[operator] = partial(_run_cast, Tensor.float, operator)
    with overriding_kernels("AutocastCPU", kernels), intercept(torch, "clear_autocast_cache", clear_cache):
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turn autocast off. Unlike `torch.autocast(enabled=False)`, this never clears its cache of cast weights."""
    was_enabled = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", was_enabled)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _run_cast(cast: Callable[[Tensor], Tensor], operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    def cast_if_eligible(tensor: Tensor) -> Tensor:
        return cast(tensor) if _is_eligible(tensor) else tensor

    with without_autocast():
        # PyTorch casts the last argument first.
        cast_args = [map_leaves(argument, Tensor, cast_if_eligible) for argument in reversed(args)]
        return operator(*reversed(cast_args), **kwargs)


def _run_in_16_bits(cast_weights: dict[Tensor, Tensor], operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("cpu")

    def cast(tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and tensor.is_leaf and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if tensor not in cast_weights:
            cast_weights[tensor] = tensor.to(dtype)
        return cast_weights[tensor]

    return _run_cast(cast, operator, *args, **kwargs)


def _run_in_widest_type(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    has_fp32 = any(tensor.dtype == torch.float32 for tensor in leaves(args, Tensor))
    dtype = torch.float32 if has_fp32 else torch.get_autocast_dtype("cpu")
    return _run_cast(lambda tensor: tensor.to(dtype), operator, *args, **kwargs)


def _run_with_fp32_result(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    arguments = dict(zip(parameter_names(operator), args, strict=False)) | kwargs
    if _is_eligible(args[0]) and arguments.get("dtype") is None:
        arguments["dtype"] = torch.float32
    with without_autocast():
        return operator(**arguments)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    raise RuntimeError(
        "on a GPU, binary_cross_entropy and BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, or fp32"
    )
