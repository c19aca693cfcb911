"""A 1×1 convolution that also computes the sums of the BatchNorm next to it, which saves a pass over the images.

    forward     convolution + sums ─ BatchNorm                                 the sums of its result
    backward    input gradient + activation + sums ─ BatchNorm's backward      of the BatchNorm before it

That pays while the convolution is limited by memory traffic. A deep product is faster in cuDNN.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ...tape.work import flops
from ..channelwise.activations import Activation
from ..channelwise.batch_norm import MOMENTS_PER_PART, SUMS_PER_PART, batch_norm, batch_norm_backward
from ..channelwise.grid import ChannelGrid
from ..flow import Flow, Position
from ..layouts import ALIGNMENT, is_channels_last_16_bit
from ..rule import KernelRule, OwnKernel, call, kernel
from ..speed_trial import is_faster, needs_trial
from ..tiling import TilingKey
from .gradients import BIAS, INPUT, WEIGHT, with_only_gradients

_aten = torch.ops.aten
# Where the kernels beat cuDNN and a separate pass on an H100.
_MAX_DEPTH = 256
_MIN_ELEMENTS = 2**20
_MIN_BACKWARD_CHANNELS = 64  # Its tiles' width.


@kernel("result", "moments")
def pointwise_convolution(source: Tensor, weight: Tensor, result: Tensor, moments: Tensor) -> None:
    """Convolve, and write the `moments` of the result that `batch_norm` takes."""
    from . import pointwise_triton

    grid = ChannelGrid("pointwise", result.shape, result.device)
    grid.launch(
        pointwise_triton.pointwise_convolution,
        parts=len(moments) // MOMENTS_PER_PART,
        matrices={"X": source, "Y": result},
        Filters_ptr=weight,
        Partial_ptr=moments,
        **_product_arguments(grid, depth=source.shape[1]),
    )


@kernel("result", "partial_sums")
def pointwise_input_gradient(
    gradient: Tensor,
    weight: Tensor,
    other_terms: Sequence[Tensor],
    norm_input: Tensor,
    saved: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    activation: Activation | None,
    result: Tensor,
    partial_sums: Tensor,
) -> None:
    """Backpropagate through the convolution, add `other_terms`, and go on through the activation before it.

    Also write the `partial_sums` that `batch_norm_backward` takes. The BatchNorm's arguments are as they are there.
    """
    from . import pointwise_triton

    grid = ChannelGrid("pointwise backward", result.shape, result.device)
    grid.launch(
        pointwise_triton.pointwise_dgrad,
        parts=len(partial_sums) // SUMS_PER_PART,
        matrices={"dOut": gradient, "dYs": other_terms or None, "X": norm_input, "Saved": saved, "dZ": result},
        Filters_ptr=weight,
        W_ptr=norm_weight,
        B_ptr=norm_bias,
        Mean_ptr=mean,
        Rstd_ptr=rstd,
        Partial_ptr=partial_sums,
        ACTIVATION=activation,
        **_product_arguments(grid, depth=gradient.shape[1]),
    )


def _product_arguments(grid: ChannelGrid, depth: int) -> dict[str, Any]:
    return {"DEPTH": depth, "BLOCK_DEPTH": 32 if depth <= 32 else 64, "num_stages": grid.tiling.stages}


def partial_sums_shape(key: TilingKey, sizes: Sequence[int], device: torch.device) -> tuple[int, int]:
    """Return the shape of the moments or partial sums that a kernel writes with a result of these sizes."""
    grid = ChannelGrid(key, sizes, device)
    return (MOMENTS_PER_PART if key == "pointwise" else SUMS_PER_PART) * grid.reduce_parts, grid.channels


def _is_supported(convolution: Operation, left: View, result: View) -> bool:
    """Return whether one pass of the convolution is a shallow matrix product from `left` to `result`."""
    named = convolution.named_arguments()
    weight = named["weight"]
    if named["transposed"] or named["groups"] != 1 or set(named["stride"]) != {1} or any(named["padding"]):
        return False
    if set(weight.sizes[2:]) != {1} or weight.strides[:2] != (weight.sizes[1], 1):
        return False
    return (
        all(is_channels_last_16_bit(view) and view.sizes[1] % ALIGNMENT == 0 for view in (left, result))
        and left.sizes[1] <= _MAX_DEPTH
        and result.count >= _MIN_ELEMENTS
    )


def _find_norm(flow: Flow, view: View, after: Position, operator: OwnKernel) -> Position | None:
    """Find the call of this BatchNorm kernel that is the view's next reader."""
    reader = next(flow.readers(view, after), None)
    return reader if reader and flow[reader].operator is operator else None


def _with_arguments(operation: Operation, **changes: Any) -> Operation:
    return replace(operation, args=tuple((operation.named_arguments() | changes).values()))


def _replace_forward(flow: Flow, position: Position) -> None:
    convolution = flow[position]
    if convolution.operator != _aten.convolution.default or convolution.argument("bias"):
        return
    source, result = convolution.argument("input"), flow.result(position)
    norm = _find_norm(flow, result, position, batch_norm)
    if not norm or flow[norm].argument("source") != result or not _is_supported(convolution, source, result):
        return
    moments = flow.new_matrix(*partial_sums_shape("pointwise", result.sizes, flow.device))
    product = call(
        replace(pointwise_convolution, flops=flops(convolution)),
        convolution.origin,
        creates=[result, moments],
        source=source,
        weight=convolution.argument("weight"),
        result=result,
        moments=moments,
    )
    shorter_norm = _with_arguments(flow[norm], moments=moments)
    if not needs_trial(flow.device) or is_faster([product, shorter_norm], [convolution, flow[norm]], flow.device):
        flow.put(position, product)
        flow.put(norm, shorter_norm)


def _replace_input_gradient(flow: Flow, position: Position) -> None:
    """Move the input gradient to just before the BatchNorm's backward, where all the terms of its gradient exist."""
    backward = flow[position]
    if backward.operator != _aten.convolution_backward.default or not (term := backward.results[0]):
        return
    gradient, weight = backward.args[0], backward.argument("weight")
    at = _find_norm(flow, term, position, batch_norm_backward)
    if not at or flow.is_needed(term, ignoring=[position, at]) or not _is_supported(backward, gradient, term):
        return
    if term.sizes[1] < _MIN_BACKWARD_CHANNELS:
        return
    norm, named = flow[at], flow[at].named_arguments()
    reads = [view for view in norm.views() if view.buffer == term.buffer]
    stored = named["preactivation_gradient"]
    if (
        named["partial_sums"]
        or reads != [term]
        or term not in named["gradients"]
        or stored not in (None, *norm.creates)
    ):
        return
    if not flow.unchanged(gradient, position, at) or not flow.unchanged(weight, position, at):
        return

    result = stored or term
    partial_sums = flow.new_matrix(*partial_sums_shape("pointwise backward", term.sizes, flow.device))
    input_gradient = with_only_gradients(backward, INPUT)
    product = call(
        replace(pointwise_input_gradient, flops=flops(input_gradient)),
        backward.origin,
        creates=[result, partial_sums],
        gradient=gradient,
        weight=weight,
        other_terms=[other for other in named["gradients"] if other != term],
        norm_input=named["source"],
        norm_weight=named["weight"],
        norm_bias=named["bias"],
        result=result,
        partial_sums=partial_sums,
        **{name: named[name] for name in ("saved", "mean", "rstd", "activation")},
    )
    absorbed = dict.fromkeys(("saved", "bias", "activation", "preactivation_gradient"))
    shorter_norm = call(
        batch_norm_backward,
        norm.origin,
        creates=[view for view in norm.creates if view != stored],
        **named | absorbed | {"gradients": [result], "partial_sums": partial_sums},
    )
    if not needs_trial(flow.device) or is_faster([product, shorter_norm], [input_gradient, norm], flow.device):
        rest = with_only_gradients(backward, WEIGHT, BIAS)
        flow.put(position, *([rest] if rest.allocates else []))
        flow.put(at, product, shorter_norm)


RULES = (
    KernelRule({"convolution"}, _replace_forward),
    KernelRule({"convolution_backward"}, _replace_input_gradient, reverse=True),
)
