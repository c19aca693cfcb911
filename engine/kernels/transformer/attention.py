"""The backward pass of attention without dropout. The forward pass stays PyTorch's.

PyTorch's libraries sum the query's gradient in fp32 with atomic adds, and need further kernels to clear and to cast
it. With up to about a thousand tokens that costs more than recomputing the probabilities, as these two kernels do. They
also write straight into the joined gradient of a layer that computes query, key and value together.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ...tape.work import flops
from ..copies import Destinations, follow_copies
from ..flow import Flow, Position
from ..launching import next_power_of_two, sm_count
from ..layouts import ALIGNMENT, DTYPES_16_BIT, is_addressable
from ..rule import KernelRule, call, kernel
from ..speed_trial import is_faster, needs_trial
from ..tiling import tiling_for

_BACKWARD_KINDS = {
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}
# Where the kernels beat cuDNN on an H100.
_HEAD_WIDTHS = {*range(8, 65, 8), 120, 128}  # The kernels round a width up to a power of two.
_MAX_ELEMENTS_PER_QUERY = 768 * 64  # Of the keys that a query attends to, on average.
_MIN_GROUPED_PROGRAMS_PER_SM = 0.9  # One program serves all the query heads of a group, which may leave SMs idle.


@kernel("results")
def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    causal: bool,
    scale: float,
    results: Sequence[Tensor],
    places: Sequence[Sequence[int]],
) -> None:
    """Compute the gradients of the query, key and value, whose dimensions are sample, head, position and feature.

    Each gradient's place is its index in `results`, its offset in that tensor, and its first three strides.
    """
    from . import attention_triton

    samples, heads, queries, width = query.shape
    key_heads, keys = key.shape[1:3]
    dq, dk, dv = (
        results[index].as_strided(like.shape, (*strides, 1), results[index].storage_offset() + offset)
        for like, (index, offset, *strides) in zip((query, key, value), places, strict=True)
    )
    tiling = tiling_for("attention backward", heads // key_heads if width <= 64 else 1)
    kept, streamed = tiling.rows, tiling.channels  # A program keeps one block of tokens, and loops over the others.
    query_blocks = math.ceil(queries / kept)
    shared: dict[str, Any] = {
        "Q": _with_strides(query),
        "K": _with_strides(key),
        "V": _with_strides(value),
        "Mask": None if mask is None else (mask, *mask.expand(samples, heads, queries, keys).stride()[:3]),
        "dOut": _with_strides(grad_out),
        "Statistics_ptr": logsumexp.new_empty(samples, heads, 2, query_blocks * kept),
        "scale": scale,
        "n_samples": samples,
        "n_heads": heads,
        "n_queries": queries,
        "n_keys": keys,
        "padded_queries": query_blocks * kept,
        "CAUSAL": causal,
        "GROUP": heads // key_heads,
        "DIM": width,
        "BLOCK_DIM": max(next_power_of_two(width), 16),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
    attention_triton.attention_query_gradient[(samples * heads * query_blocks,)](
        **shared,
        Out=_with_strides(out),
        Logsumexp=(logsumexp, *logsumexp.stride()[:3]),
        dQ=_with_strides(dq),
        BLOCK_QUERIES=kept,
        BLOCK_KEYS=streamed,
    )
    attention_triton.attention_key_gradients[(samples * key_heads * math.ceil(keys / kept),)](
        **shared, dK=_with_strides(dk), dV=_with_strides(dv), BLOCK_QUERIES=streamed, BLOCK_KEYS=kept
    )


def _with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    sizes_and_strides = zip(tensor.shape[:3], tensor.stride(), strict=False)
    return tensor, *(2 * stride if size > 1 else 0 for size, stride in sizes_and_strides)


def _has_aligned_rows(view: View) -> bool:
    *outer, (width, inner_stride) = zip(view.sizes, view.strides, strict=True)
    numbers = view.offset, width, *(stride for size, stride in outer if size > 1)
    return inner_stride == 1 and all(number % ALIGNMENT == 0 for number in numbers) and is_addressable(view)


def _mask_of(backward: Operation) -> View | None:
    mask: View | None = backward.argument("attn_bias") or backward.argument("attn_mask")
    return mask


def _is_supported(backward: Operation, inputs: Sequence[View]) -> bool:
    """`inputs` are the output's gradient, the query, the key, the value and the output."""
    _, query, key, value, _ = inputs
    results, mask = backward.results, _mask_of(backward)
    if backward.argument("dropout_p") or not all(results[:3]) or any(results[3:]):  # The fourth is the mask's gradient.
        return False
    if any(len(view.sizes) != 4 or view.dtype != query.dtype for view in inputs) or query.dtype not in DTYPES_16_BIT:
        return False
    if mask and not (mask.sizes[-1] == key.sizes[2] and mask.strides[-1] == 1 and is_addressable(mask)):
        return False
    return (
        key.sizes == value.sizes
        and key.sizes[0] == query.sizes[0]
        and query.sizes[1] % key.sizes[1] == 0
        # With unequal lengths, the libraries differ in which corner the causal mask starts from.
        and (not backward.argument("is_causal") or query.sizes[2] == key.sizes[2])
        and all(map(_has_aligned_rows, (*inputs, *filter(None, results))))
    )


def _is_worthwhile(query: View, key: View, causal: bool, device: torch.device) -> bool:
    samples, key_heads, keys, width = key.sizes
    programs = samples * key_heads * math.ceil(keys / tiling_for("attention backward").rows)
    fills_gpu = key_heads == query.sizes[1] or programs >= _MIN_GROUPED_PROGRAMS_PER_SM * sm_count(device)
    attended_keys = keys / 2 if causal else keys
    return fills_gpu and width in _HEAD_WIDTHS and attended_keys * max(width, 64) <= _MAX_ELEMENTS_PER_QUERY


def _replacement(backward: Operation, inputs: Sequence[View], destinations: Destinations) -> Operation:
    grad_out, query, key, value, out = inputs
    buffers = [tensor.buffer for tensor in destinations.tensors]
    scale = backward.argument("scale")
    return call(
        replace(attention_backward, flops=flops(backward)),
        backward.origin,
        creates=destinations.tensors,
        grad_out=grad_out,
        query=query,
        key=key,
        value=value,
        mask=_mask_of(backward),
        out=out,
        logsumexp=backward.argument("logsumexp"),
        causal=backward.argument("is_causal"),
        scale=query.sizes[3] ** -0.5 if scale is None else float(scale),
        results=list(destinations.tensors),
        places=[[buffers.index(view.buffer), view.offset, *view.strides[:3]] for view in destinations.views],
    )


def _replace_backward(flow: Flow, position: Position) -> None:
    backward = flow[position]
    inputs = [*backward.args[:4], backward.argument("out")]
    if not _is_supported(backward, inputs):
        return
    if not _is_worthwhile(inputs[1], inputs[2], backward.argument("is_causal"), flow.device):
        return
    gradients = tuple(filter(None, backward.results))
    if not all(map(flow.fills_buffer, gradients)):
        return
    if needs_trial(flow.device):
        plain = _replacement(backward, inputs, Destinations(gradients, gradients))
        if not is_faster([plain], [backward], flow.device):
            return
    destinations = follow_copies(flow, position, gradients, _has_aligned_rows)
    flow.merge([position, *destinations.copies], position, _replacement(backward, inputs, destinations))


RULE = KernelRule(_BACKWARD_KINDS, _replace_backward)
