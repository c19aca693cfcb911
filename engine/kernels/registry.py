"""Lanework's kernel rules, in the sets that schedules choose from. Within a set, the order matters."""

from collections.abc import Callable
from dataclasses import dataclass

from ..tape.tape import Tape
from . import sorting
from .chains import repeated_casts
from .chains.launch import fused_chain
from .channelwise import batch_norm, biases, concatenation, group_norm_rule, sums
from .convolution import depthwise, patches, pointwise, slices, stem
from .matmul import batched, padding, siblings
from .matmul import biases as product_biases
from .optimizers import casts, fused_optimizers, updates
from .pooling import operators as pooling
from .pooling import rules as pooling_rules
from .rule import PyTorchBug
from .tiling import TilingKey
from .transformer import attention, cross_entropy, gelu, layer_norm

# For the recorded tape, before Inductor or any other rule. Siblings have the same input only once it is cast once.
LIBRARY_CALLS = (repeated_casts.RULE, product_biases.RULE, siblings.RULE, padding.RULE, sorting.RULE)
POOLING = pooling_rules.RULES  # These are bit-identical to PyTorch.
# The backward rule comes first: once the backward pass needs no saved copy, the forward pass need not make one.
BATCH_NORM = (batch_norm.BACKWARD_RULE, batch_norm.FORWARD_RULE)
TRANSFORMER = (layer_norm.RULE, *gelu.RULES, cross_entropy.RULE, attention.RULE, batched.RULE)
CONVOLUTIONS = (*stem.RULES, *patches.RULES, *depthwise.RULES)  # These match only once the bias has been split off.
LAYERS = (
    *POOLING,
    *BATCH_NORM,
    group_norm_rule.RULE,
    *TRANSFORMER,
    *biases.RULES,
    slices.RULE,
    *CONVOLUTIONS,
    sums.RULE,
    concatenation.RULE,
    *pointwise.RULES,
)
# Without Inductor, kernels are generated for chains of small operations, between these two sets.
BEFORE_CHAINS = (cross_entropy.RULE_AFTER_CAST,)
AFTER_CHAINS = (biases.SUM_RULE,)  # A chain sums a bias gradient itself if it computes the terms.
UPDATES = (fused_optimizers.RULE, *casts.RULES)
# For the FX graph that Inductor compiles. Biases are left out, as Inductor fuses each into whatever follows it.
BEFORE_INDUCTOR = (*POOLING, *BATCH_NORM, group_norm_rule.RULE, *TRANSFORMER, sums.RULE_BEFORE_INDUCTOR)
AFTER_INDUCTOR = (*CONVOLUTIONS, concatenation.RULE, *pointwise.RULES)  # For the tape of the compiled code.


@dataclass(frozen=True)
class TunableKernel:
    """An operator that `lanework bench` times, and the key of its tilings. A chain's kernel may have another."""

    operator: Callable[..., object]
    tiling_key: TilingKey


# By the kind of their operations.
TUNABLE_KERNELS = {
    "batch_norm": TunableKernel(batch_norm.batch_norm, "norm"),
    "batch_norm_backward": TunableKernel(batch_norm.batch_norm_backward, "norm backward"),
    "add_up": TunableKernel(sums.add_up, "sum"),
    "sum_rows": TunableKernel(biases.sum_rows, "bias gradient"),
    "max_pool": TunableKernel(pooling.max_pool, "pooling"),
    "average_pool": TunableKernel(pooling.average_pool, "pooling"),
    "max_pool_backward": TunableKernel(pooling.max_pool_backward, "pooling backward"),
    "average_pool_backward": TunableKernel(pooling.average_pool_backward, "pooling backward"),
    "stem_convolution": TunableKernel(stem.stem_convolution, "stem"),
    "stem_weight_gradient": TunableKernel(stem.stem_weight_gradient, "stem backward"),
    "pointwise_convolution": TunableKernel(pointwise.pointwise_convolution, "pointwise"),
    "pointwise_input_gradient": TunableKernel(pointwise.pointwise_input_gradient, "pointwise backward"),
    "depthwise_convolution": TunableKernel(depthwise.depthwise_convolution, "depthwise"),
    "depthwise_input_gradient": TunableKernel(depthwise.depthwise_input_gradient, "depthwise backward"),
    "depthwise_weight_gradient": TunableKernel(depthwise.depthwise_weight_gradient, "depthwise weight gradient"),
    "fast_gelu": TunableKernel(gelu.fast_gelu, "gelu"),
    "fast_gelu_backward": TunableKernel(gelu.fast_gelu_backward, "gelu backward"),
    "layer_norm_backward": TunableKernel(layer_norm.layer_norm_backward, "layer norm backward"),
    "cross_entropy": TunableKernel(cross_entropy.cross_entropy, "cross-entropy"),
    "cross_entropy_backward": TunableKernel(cross_entropy.cross_entropy_backward, "cross-entropy"),
    "attention_backward": TunableKernel(attention.attention_backward, "attention backward"),
    "batched_product": TunableKernel(batched.batched_product, "batched product"),
    "fused_chain": TunableKernel(fused_chain, "chain"),
    "sgd_update": TunableKernel(updates.sgd_update, "update"),
    "adam_update": TunableKernel(updates.adam_update, "update"),
    "cast_all": TunableKernel(casts.cast_all, "cast"),
}


def pytorch_bugs_in(tape: Tape) -> list[PyTorchBug]:
    """Return the PyTorch bugs that affect an operation of this tape."""
    bugs = dict.fromkeys(rule.fixes for rule in (*LAYERS, *UPDATES) if rule.fixes)
    return [bug for bug in bugs if any(bug.affects(operation, tape.device) for operation in tape.operations)]
