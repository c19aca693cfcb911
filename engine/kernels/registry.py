"""Lanework's kernel rules, in the sets that schedules choose from. Within a set, the order matters."""

from collections.abc import Callable

from ..tape.tape import Tape
from . import (
    batch_norm,
    biases,
    concatenation,
    cross_entropy,
    depthwise,
    gelu,
    layer_norm,
    patches,
    pooling,
    stem,
    sums,
    updates,
)
from .rule import PyTorchBug
from .tiling import Work

POOLING = pooling.RULES  # These give PyTorch's bits.
# The backward pass comes first: once it needs no saved copy, the forward pass need not make one.
NORMS = (batch_norm.BACKWARD_RULE, batch_norm.FORWARD_RULE)
ROWS = (layer_norm.RULE, *gelu.RULES, cross_entropy.RULE)
CONVOLUTIONS = (*stem.RULES, *patches.RULES, *depthwise.RULES)  # They need the biases out of the way.
LAYERS = (*POOLING, *NORMS, *ROWS, *biases.RULES, *CONVOLUTIONS, sums.RULE, concatenation.RULE)
UPDATES = updates.RULES
# Inductor fuses a bias into whatever follows it, so only these go into the graphs that it compiles.
BESIDE_INDUCTOR = (*POOLING, *NORMS, *ROWS, sums.RULE_BESIDE_INDUCTOR)
AFTER_INDUCTOR = (*CONVOLUTIONS, concatenation.RULE)  # On the recording of what it made.

# Each kernel by its operations' kind, with the work whose tiling it follows.
KERNELS: dict[str, tuple[Callable[..., object], Work]] = {
    "batch_norm": (batch_norm.batch_norm, "norm"),
    "batch_norm_backward": (batch_norm.batch_norm_backward, "norm backward"),
    "add_up": (sums.add_up, "sum"),
    "sum_rows": (biases.sum_rows, "bias gradient"),
    "max_pool": (pooling.max_pool, "pooling"),
    "average_pool": (pooling.average_pool, "pooling"),
    "max_pool_backward": (pooling.max_pool_backward, "pooling backward"),
    "average_pool_backward": (pooling.average_pool_backward, "pooling backward"),
    "stem_convolution": (stem.stem_convolution, "stem"),
    "stem_weight_gradient": (stem.stem_weight_gradient, "stem backward"),
    "depthwise_convolution": (depthwise.depthwise_convolution, "depthwise"),
    "depthwise_input_gradient": (depthwise.depthwise_input_gradient, "depthwise backward"),
    "depthwise_weight_gradient": (depthwise.depthwise_weight_gradient, "depthwise weight gradient"),
    "fast_gelu": (gelu.fast_gelu, "gelu"),
    "fast_gelu_backward": (gelu.fast_gelu_backward, "gelu backward"),
    "layer_norm_backward": (layer_norm.layer_norm_backward, "layer norm backward"),
    "cross_entropy": (cross_entropy.cross_entropy, "cross-entropy"),
    "cross_entropy_backward": (cross_entropy.cross_entropy_backward, "cross-entropy"),
    "sgd_update": (updates.sgd_update, "update"),
    "adam_update": (updates.adam_update, "update"),
    "cast_all": (updates.cast_all, "cast"),
}


def faults_in(tape: Tape) -> list[PyTorchBug]:
    faults = dict.fromkeys(rule.fixes for rule in (*LAYERS, *UPDATES) if rule.fixes)
    return [fault for fault in faults if any(fault.affects(operation, tape.device) for operation in tape.operations)]
