"""Leave out a convolution's bias where a training-mode BatchNorm subtracts it again.

    recorded     convolution ─ + bias ───────────────────────────── BatchNorm
    rewritten    convolution ─ running_mean += bias × m / (1 − m) ─ BatchNorm, whose momentum is m

Inductor would fuse the add into its own BatchNorm. Before Lanework's, it would be a further pass over the images. The
bias's gradient is still computed: it is all rounding, but an optimizer that divides by its norm needs it not to be 0.
"""

import operator
from typing import Any

import torch
from torch import fx

from ...tape.tape import Origin
from .graph_rewrites import insert_before, named_arguments

_aten = torch.ops.aten
_BACKWARD_OF: dict[object, object] = {
    _aten.native_batch_norm.default: _aten.native_batch_norm_backward.default,
    _aten.cudnn_batch_norm.default: _aten.cudnn_batch_norm_backward.default,
}


def drop_normalised_biases(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Edit the graph as the module's docstring shows, and add the new nodes' origins to `origins`."""
    for convolution in graph.find_nodes(op="call_function", target=_aten.convolution.default):
        bias = named_arguments(convolution)["bias"]
        norm = _sole_norm_after(convolution) if bias else None
        if norm is None:
            continue
        convolution.update_arg(2, None)
        running_mean, momentum = _running_mean_and_momentum(norm)
        if running_mean:  # An add after the BatchNorm would keep it from merging with its activation.
            insert_before(graph, origins, norm, _aten.add_.Tensor, running_mean, bias, alpha=momentum / (1 - momentum))


def _running_mean_and_momentum(norm: fx.Node) -> tuple[Any, Any]:
    return norm.args[3], norm.args[6]  # cuDNN's operator has another name for the momentum.


def _sole_norm_after(convolution: fx.Node) -> fx.Node | None:
    """Return a training-mode BatchNorm, if only its two passes would notice a shift in the convolution's result."""
    images = convolution.meta["val"]
    if images.dim() != 4 or not images.is_contiguous(memory_format=torch.channels_last):
        return None
    norm = next((user for user in convolution.users if user.target in _BACKWARD_OF), None)
    if norm is None or not named_arguments(norm)["training"]:
        return None
    running_mean, momentum = _running_mean_and_momentum(norm)
    if momentum >= 1 or (running_mean and running_mean.meta["val"].dtype != torch.float32):
        return None
    backwards = set(convolution.users) - {norm}
    means = [user for user in norm.users if user.target == operator.getitem and user.args[1] == 1]
    if backwards != {reader for mean in means for reader in mean.users}:
        return None
    is_own_backward = (
        user.target == _BACKWARD_OF[norm.target] and named_arguments(user)["input"] is convolution for user in backwards
    )
    return norm if all(is_own_backward) else None
