"""Recurrent layers as CUDA runs them: one cuDNN call for a whole sequence, and a fused kernel for one cell."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...device.torch_private import Operator, storage_identity
from .autocast import without_autocast

aten = torch.ops.aten

_RELU, _TANH, _LSTM, _GRU = range(4)  # cuDNN's modes.


@torch.no_grad()
def flatten_weights(model: nn.Module) -> None:
    """Put each recurrent layer's weights in one storage, as moving it to a GPU does."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            weights = [weight for layer in module.all_weights for weight in layer]
            flat = torch.cat([weight.flatten() for weight in weights])
            for weight, piece in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
                weight.data = piece.view_as(weight)


def _run_cudnn(
    mode: int,
    sequence: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    hidden, cell = state if mode == _LSTM else (state, None)
    hidden_size = (hidden if cell is None else cell).shape[-1]
    proj_size = 0 if hidden.shape[-1] == hidden_size else hidden.shape[-1]
    flat_weights = _flat_view(weights)
    if torch.is_autocast_enabled("cpu"):  # It casts to fp16 whatever its own dtype is.
        flat_weights, weights = _flat_fp16_copy(weights)
        cell = None if cell is None else cell.half()
        hidden, sequence = hidden.half(), sequence.half()
    weights_per_layer = len(weights) // (layers * (2 if bidirectional else 1))
    sizes = mode, hidden_size, proj_size, layers
    options = batch_first, dropout, train, bidirectional, (), None  # It is not packed, and has no dropout state.
    with without_autocast():
        results = aten._cudnn_rnn(sequence, weights, weights_per_layer, flat_weights, hidden, cell, *sizes, *options)
    return tuple(results[: 3 if mode == _LSTM else 2])


def _flat_view(weights: Sequence[Tensor]) -> Tensor | None:
    """Return the weights as one vector, or None if they lie apart and cuDNN's operator has to copy them."""
    if len(set(map(storage_identity, weights))) > 1:
        return None
    return weights[0].detach().as_strided((sum(weight.numel() for weight in weights),), (1,), 0)


def _flat_fp16_copy(weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    sizes = [weight.numel() for weight in weights]
    flat = torch.zeros(sum(sizes), dtype=torch.float16)
    pairs = zip(weights, flat.split(sizes), strict=True)
    return flat, [_CopyInto.apply(weight.view(-1, 1), piece.view(-1, 1)) for weight, piece in pairs]


class _CopyInto(torch.autograd.Function):
    """Copies a weight into part of a larger tensor, which autograd does not see."""

    @staticmethod
    def forward(context: Any, weight: Tensor, target: Tensor) -> Tensor:
        return target.data.copy_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _lstm_cell(values: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> Any:
    hidden, cell = state
    return aten._thnn_fused_lstm_cell(values @ w_ih.t(), hidden @ w_hh.t(), cell, *biases)[:2]


def _gru_cell(values: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> Tensor:
    return aten._thnn_fused_gru_cell(values @ w_ih.t(), hidden @ w_hh.t(), hidden, *biases)[0]


_MODES = {aten.rnn_relu: _RELU, aten.rnn_tanh: _TANH, aten.lstm: _LSTM, aten.gru: _GRU}
RECURRENT_KERNELS: dict[Operator, Callable[..., Any]] = {
    aten.lstm_cell.default: _lstm_cell,
    aten.gru_cell.default: _gru_cell,
    **{operator.input: partial(_run_cudnn, mode) for operator, mode in _MODES.items()},
}
