"""What CUDA's kernels return, where PyTorch's meta kernels say otherwise or do not exist.

Each rule takes its operator's arguments as meta tensors, and returns meta tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import Operator, suggested_memory_format

aten = torch.ops.aten
RULES: dict[Operator, Callable[..., Any]] = {}

_ACTIVATIONS = ("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "mish", "silu", "softplus")


def _rule(*operators: Operator) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _dense_like(tensor: Tensor) -> Tensor:
    """Return a tensor that is contiguous or channels-last, whichever is nearer to this one's layout."""
    return torch.empty_like(tensor, memory_format=suggested_memory_format(tensor))


def _per_channel(images: Tensor) -> Tensor:
    return images.new_empty(images.shape[1], dtype=torch.promote_types(images.dtype, torch.float32))


def _convolution_format(images: Tensor, weight: Tensor) -> torch.memory_format:
    """cuDNN works channels-last if either tensor is."""
    memory_format = suggested_memory_format(images)
    return suggested_memory_format(weight) if memory_format == torch.contiguous_format else memory_format


@_rule(aten.convolution.default)
def _convolution(images: Tensor, weight: Tensor, *options: Any) -> Tensor:
    output = aten.convolution.default(images, weight, *options)
    return torch.empty_like(output, memory_format=_convolution_format(images, weight))


@_rule(aten.convolution_backward.default)
def _convolution_backward(
    gradient: Tensor, images: Tensor, weight: Tensor, bias_sizes: Sequence[int], *options: Any
) -> tuple[Tensor | None, ...]:
    needs_images, needs_weight, needs_bias = options[-1]
    memory_format = _convolution_format(images, weight)
    return (
        torch.empty_like(images, memory_format=memory_format) if needs_images else None,
        torch.empty_like(weight, memory_format=memory_format) if needs_weight else None,
        gradient.new_empty(gradient.shape[1]) if needs_bias else None,
    )


@_rule(aten.native_batch_norm.default)
def _batch_norm(images: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(images), _per_channel(images), _per_channel(images)


@_rule(aten.native_batch_norm_backward.default)
def _batch_norm_backward(gradient: Tensor, images: Tensor, weight: Tensor | None, *options: Any) -> Any:
    needs_images, *needs_parameters = options[-1]
    parameter = _per_channel(images) if weight is None else weight
    parameter_gradients = [torch.empty_like(parameter) if needed else None for needed in needs_parameters]
    is_training = options[-3]
    images_gradient = _dense_like(images) if is_training else images.new_empty(images.shape)
    return images_gradient if needs_images else None, *parameter_gradients


@_rule(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(images: Tensor, *options: Any) -> tuple[Tensor, ...]:
    training = options[4]
    mean, rstd = (_per_channel(images) if training else images.new_empty(0, dtype=torch.float32) for _ in range(2))
    return _dense_like(images), mean, rstd, images.new_empty(0, dtype=torch.uint8)


@_rule(aten.cudnn_batch_norm_backward.default)
def _cudnn_batch_norm_backward(images: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _dense_like(images), _per_channel(images), _per_channel(images)


def _with_contiguous_results(operator: Operator, *arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.contiguous() for tensor in operator(*arguments))


for _norm in (aten.native_layer_norm, aten.native_layer_norm_backward):
    RULES[_norm.default] = partial(_with_contiguous_results, _norm.default)


@_rule(*(getattr(aten, f"{name}_backward").default for name in _ACTIVATIONS))
def _activation_backward(gradient: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
    """These are one elementwise kernel, which follows the gradient's layout if the two differ."""
    return gradient * values


@_rule(aten._fused_rms_norm.default)
def _rms_norm(values: Tensor, normalized_shape: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    rows = values.shape[: values.dim() - len(normalized_shape)]
    rstd = values.new_empty((*rows, *[1] * len(normalized_shape)), dtype=torch.float32)
    return values.new_empty(values.shape), rstd


@_rule(aten._thnn_fused_gru_cell.default)
def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, width = hidden.shape
    return hidden.new_empty(batch, width), hidden.new_empty(batch, 5 * width)


@_rule(aten._thnn_fused_gru_cell_backward.default)
def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, width = gradient.shape
    gates = [gradient.new_empty(batch, 3 * width) for _ in range(2)]
    biases = [gradient.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *gates, gradient.new_empty(batch, width), *biases


def _time_major(sequence: Tensor, width: int, *, batch_first: bool) -> Tensor:
    """Return a sequence of another width. cuDNN stores it time step by time step, whichever dimension comes first."""
    if batch_first:
        return sequence.new_empty(sequence.shape[1], sequence.shape[0], width).transpose(0, 1)
    return sequence.new_empty(*sequence.shape[:-1], width)


@_rule(aten._cudnn_rnn.default)
def _cudnn_rnn(
    sequence: Tensor,
    weights: Sequence[Tensor],
    weights_per_layer: int,
    flat_weights: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    mode: int,
    hidden_size: int,
    proj_size: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    directions = 2 if bidirectional else 1
    output = _time_major(sequence, directions * (proj_size or hidden_size), batch_first=batch_first)
    # For the backward pass, cuDNN keeps each layer's gates and state at every time step.
    states = sequence.shape[:-1].numel() * layers * directions * hidden_size
    gates = weights[0].numel() // (hidden_size * sequence.shape[-1])
    reserve_bytes = states * (gates + 2) * sequence.element_size() if train else 0
    if flat_weights is None:
        flat_weights = sequence.new_empty(sum(weight.numel() for weight in weights))
    return (
        output,
        hidden.new_empty(hidden.shape),
        hidden.new_empty(0 if cell is None else cell.shape),
        sequence.new_empty(reserve_bytes, dtype=torch.uint8),
        flat_weights,
    )


@_rule(aten._cudnn_rnn_backward.default)
def _cudnn_rnn_backward(
    sequence: Tensor,
    weights: Sequence[Tensor],
    weights_per_layer: int,
    flat_weights: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    *options: Any,
) -> tuple[Any, ...]:
    batch_first, output_mask = options[8], options[-1]
    return (
        _time_major(sequence, sequence.shape[-1], batch_first=batch_first),
        hidden.new_empty(hidden.shape),
        None if cell is None else cell.new_empty(cell.shape),
        [torch.empty_like(weight) for weight in weights] if output_mask[3] else [],
    )
