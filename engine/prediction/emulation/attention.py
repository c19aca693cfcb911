"""Attention as an H200 runs it: in cuDNN, or else FlashAttention, the memory-efficient kernel, or plain operators."""

import math

import torch
from torch import Tensor
from torch.backends import cuda as backends
from torch.nn import functional

aten = torch.ops.aten

_16_BIT = (torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 256
_ALIGNMENT = 8  # In elements.


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        dtypes = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise RuntimeError(f"Expected query, key, and value to have the same dtype, but got {dtypes}.")
    can_fuse = _can_fuse(query, key, value, mask, enable_gqa=enable_gqa)
    needs_logsumexp = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    if can_fuse and _fits_cudnn(query, key, value, mask):
        bias = _as_bias(mask, query.dtype)
        options = needs_logsumexp, dropout_p, is_causal, False
        return aten._scaled_dot_product_cudnn_attention(query, key, value, bias, *options, scale=scale)[0]
    if can_fuse and mask is None and _fits_flash(query, key, value, is_causal=is_causal):
        size = query.shape[-1]
        padded = map(_with_aligned_rows, (query, key, value))
        scale = 1 / math.sqrt(size) if scale is None else scale
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, False, scale=scale)[0]
        return output if output.shape[-1] == size else output[..., :size]
    bias = _as_bias(mask, query.dtype)
    if can_fuse and _fits_efficient(query, key, value):
        if bias is not None:
            bias = _with_aligned_strides(bias).expand(*query.shape[:3], key.shape[2])
        options = needs_logsumexp, dropout_p, is_causal  # type: ignore[assignment]
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, *options, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, bias, dropout_p, is_causal, None, scale=scale, enable_gqa=enable_gqa
    )[0]


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, enable_gqa: bool) -> bool:
    """Return whether the tensors meet what all fused kernels ask of them."""
    if not all(tensor.dim() == 4 and tensor.numel() and tensor.stride(-1) == 1 for tensor in (query, key, value)):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    return (
        len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and query.shape[3] == key.shape[3]
        and (heads == key_heads or (enable_gqa and heads % key_heads == 0))
        and (mask is None or (mask.stride(-1) == 1 and _can_expand(mask, (*query.shape[:3], key.shape[2]))))
    )


def _can_expand(mask: Tensor, shape: tuple[int, ...]) -> bool:
    return all(size in (1, full) for size, full in zip(reversed(mask.shape), reversed(shape), strict=False))


def _fits_cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        backends.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()
        and query.dtype in _16_BIT
        and all(size <= _MAX_HEAD_SIZE and size % _ALIGNMENT == 0 for size in (query.shape[3], value.shape[3]))
        and key.shape[2] > 1
        and (mask is None or not mask.requires_grad)
    )


def _fits_flash(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool) -> bool:
    return (
        backends.flash_sdp_enabled()
        and query.dtype in _16_BIT
        and query.shape[3] == value.shape[3] <= _MAX_HEAD_SIZE
        and (not is_causal or query.shape[2] == key.shape[2])
    )


def _fits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    alignment = _ALIGNMENT if query.dtype in _16_BIT else _ALIGNMENT // 2
    return (
        backends.mem_efficient_sdp_enabled()
        and query.dtype in (*_16_BIT, torch.float32)
        and query.shape[1] == key.shape[1]
        and query.shape[3] % alignment == value.shape[3] % alignment == 0
    )


def _as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return a boolean mask as numbers to add to the logits."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype))


def _with_aligned_rows(tensor: Tensor) -> Tensor:
    padding = -tensor.shape[-1] % _ALIGNMENT
    return functional.pad(tensor, (0, padding)) if padding else tensor


def _with_aligned_strides(bias: Tensor) -> Tensor:
    if all(stride % _ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    size = bias.shape[-1]
    return functional.pad(bias, (0, _ALIGNMENT - size % _ALIGNMENT))[..., :size]
