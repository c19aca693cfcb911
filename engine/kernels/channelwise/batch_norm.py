"""Training-mode BatchNorm, fused with the residual add and the activation after it, as one operation in each pass.

Either pass can be replaced without the other, since they exchange only what PyTorch's do: the mean, and `rstd`, the
reciprocal of the standard deviation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import are_channel_rows, is_per_channel
from ..rule import KernelRule, call, kernel
from ..tiling import FINALIZE_TILING, Tiling
from .activations import Activation, ActivationBackward, match_activation, match_activation_backward
from .grid import ChannelGrid
from .sums import addends_of

_FORWARD_KINDS = {"native_batch_norm", "cudnn_batch_norm"}
_MAX_PARTS_FOR_EACH_PROGRAM = 128  # More partial sums are added up once, in a launch of their own.
MOMENTS_PER_PART = 3  # The mean, the sum of squared deviations from it, and the count.
SUMS_PER_PART = 2


@dataclass(frozen=True)
class _NormLaunch:
    """One launch, and which of the three stages it runs.

    An argument that a launch does not use is passed as None, so that more layers share one compiled kernel.
    """

    parts: int
    tiling: Tiling
    reduces: bool = False
    finalizes: bool = False
    applies: bool = False


def _launches(grid: ChannelGrid, given_parts: int | None) -> Iterator[_NormLaunch]:
    """`given_parts` is the number of partial sums that a convolution has left, in which case nothing is reduced."""
    tiling = grid.tiling
    finalizes_apart = tiling.launches > 2 or (given_parts or 0) > _MAX_PARTS_FOR_EACH_PROGRAM
    if tiling.launches > 1 and not given_parts:
        yield _NormLaunch(grid.reduce_parts, tiling, reduces=True)
    if finalizes_apart:
        yield _NormLaunch(1, FINALIZE_TILING, finalizes=True)
    reduces = tiling.launches == 1 and not given_parts
    yield _NormLaunch(grid.apply_parts, tiling, reduces=reduces, finalizes=not finalizes_apart, applies=True)


@kernel("result", "mean", "rstd", "running_mean", "running_var", "num_batches_tracked")
def batch_norm(
    source: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    momentum: float,
    eps: float,
    activation: Activation | None,
    result: Tensor,
    mean: Tensor,
    rstd: Tensor,
    moments: Tensor | None = None,
) -> None:
    """Compute result = activation(batch_norm(source) + residual), and update the running statistics.

    `moments` are the partial statistics of `source`, if the kernel that wrote it has computed them.
    """
    from . import channels_triton

    grid = ChannelGrid("norm", source.shape, source.device)
    given_parts = None if moments is None else len(moments) // MOMENTS_PER_PART
    partial_sums = mean.new_empty(SUMS_PER_PART, grid.reduce_parts, grid.channels) if moments is None else moments
    for launch in _launches(grid, given_parts):
        grid.launch(
            channels_triton.batch_norm,
            parts=launch.parts,
            tiling=launch.tiling,
            matrices={
                "X": source,
                "Residual": residual if launch.applies else None,
                "Y": result if launch.applies else None,
            },
            W_ptr=weight,
            B_ptr=bias,
            RunningMean_ptr=running_mean if launch.finalizes else None,
            RunningVar_ptr=running_var if launch.finalizes else None,
            NumBatches_ptr=num_batches_tracked if launch.finalizes else None,
            Mean_ptr=mean,
            Rstd_ptr=rstd,
            Partial_ptr=partial_sums,
            n_parts=given_parts or grid.reduce_parts,
            momentum=float(momentum),
            eps=float(eps),
            REDUCE=launch.reduces,
            FINALIZE=launch.finalizes,
            APPLY=launch.applies,
            MOMENTS=moments is not None and launch.finalizes,
            ACTIVATION=activation if launch.applies else None,
        )


@kernel("preactivation_gradient", "result", "weight_gradient", "bias_gradient", sums_first_argument=True)
def batch_norm_backward(
    gradients: Sequence[Tensor],
    source: Tensor,
    saved: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    activation: Activation | None,
    preactivation_gradient: Tensor | None,
    result: Tensor,
    weight_gradient: Tensor,
    bias_gradient: Tensor,
    partial_sums: Tensor | None = None,
) -> None:
    """Backpropagate the sum of `gradients` through the activation and the BatchNorm, into `result`.

    The activation needs either `saved`, which autograd saved for it, or `bias`, to recompute its input.
    If `partial_sums` are given, they are those of the one gradient, which has passed the activation already.
    """
    from . import channels_triton

    grid = ChannelGrid("norm backward", source.shape, source.device)
    given_parts = None if partial_sums is None else len(partial_sums) // SUMS_PER_PART
    if partial_sums is None:
        partial_sums = mean.new_empty(SUMS_PER_PART, grid.reduce_parts, grid.channels)
    stored = preactivation_gradient
    if stored is None and (len(gradients) > 1 or saved is not None):
        stored = result  # As scratch: writing this gradient once costs less than reading all its inputs twice.
    for launch in _launches(grid, given_parts):
        uses_activation = launch.reduces or (launch.applies and stored is None)
        if uses_activation:
            incoming = gradients
        elif stored is not None:
            incoming = [stored]
        else:
            incoming = [source]  # A placeholder: this launch only finalises.
        grid.launch(
            channels_triton.batch_norm_backward,
            parts=launch.parts,
            tiling=launch.tiling,
            matrices={
                "dYs": incoming,
                "X": source,
                "Saved": saved if launch.reduces else None,
                "dZ": stored if launch.reduces else None,
                "dX": result,
            },
            W_ptr=weight,
            B_ptr=bias if uses_activation else None,
            Mean_ptr=mean,
            Rstd_ptr=rstd,
            dW_ptr=weight_gradient,
            dB_ptr=bias_gradient,
            Partial_ptr=partial_sums,
            n_parts=given_parts or grid.reduce_parts,
            REDUCE=launch.reduces,
            FINALIZE=launch.finalizes,
            APPLY=launch.applies,
            ACTIVATION=activation if uses_activation else None,
        )


@dataclass(frozen=True)
class _ForwardPattern:
    """A BatchNorm and the operations after it that one kernel could replace."""

    members: tuple[Position, ...]
    result: View
    residual: View | None = None
    activation: Activation | None = None


def _replace_forward(flow: Flow, position: Position) -> None:
    norm = flow[position]
    source, weight, bias, running_mean, running_var, training, momentum, eps = norm.args
    output, mean, rstd = norm.results[:3]
    if norm.per_sample or not training or not output or not are_channel_rows(source, output):
        return
    vectors = [weight, bias, mean, rstd]
    if running_mean or running_var:
        vectors += [running_mean, running_var]
    has_several_rows = source.count > source.sizes[1]
    if not has_several_rows or not all(is_per_channel(vector, source) for vector in vectors):
        return

    increment = _batch_count_increment(flow, position)
    shortest = _ForwardPattern((increment, position) if increment else (position,), output)
    for pattern in reversed(_extensions(flow, shortest)):
        fused = call(
            batch_norm,
            norm.origin,
            creates=[pattern.result, mean, rstd],
            source=source,
            residual=pattern.residual,
            weight=weight,
            bias=bias,
            running_mean=running_mean,
            running_var=running_var,
            num_batches_tracked=flow[increment].args[0] if increment else None,
            momentum=momentum,
            eps=eps,
            activation=pattern.activation,
            result=pattern.result,
            mean=mean,
            rstd=rstd,
        )
        if flow.merge(pattern.members, pattern.members[-1], fused):
            return


def _extensions(flow: Flow, pattern: _ForwardPattern) -> list[_ForwardPattern]:
    """Return the pattern, then the same with its residual add, then with its activation, as far as those exist."""
    patterns = [pattern]
    dead_clones, reader = _only_reader(flow, pattern.result, pattern.members[-1])
    if reader and (residual := _residual_added_to(flow[reader], pattern.result)):
        pattern = _ForwardPattern((*pattern.members, *dead_clones, reader), flow.result(reader), residual)
        patterns.append(pattern)
        dead_clones, reader = _only_reader(flow, pattern.result, reader)
    if reader and (activation := match_activation(flow, reader, pattern.result)):
        members = (*pattern.members, *dead_clones, reader)
        patterns.append(_ForwardPattern(members, activation.result, pattern.residual, activation.function))
    return patterns


def _residual_added_to(add: Operation, value: View) -> View | None:
    """Return the other addend, if the operation adds one to `value` and does not write into that other addend."""
    addends = addends_of(add)
    if not addends or addends[0].buffer == addends[1].buffer:
        return None
    left, right = addends
    if left == value:
        return right
    return left if right == value and add.allocates else None


def _batch_count_increment(flow: Flow, position: Position) -> Position | None:
    """Find `num_batches_tracked += 1`, which a BatchNorm module runs just before it normalises."""
    for earlier in ((position[0] - 1,), (position[0] - 2,)):
        if earlier in flow and flow[earlier].operator == torch.ops.aten.add_.Tensor and not flow[earlier].kwargs:
            counter, amount = flow[earlier].args
            if amount == 1 and not counter.sizes and counter.dtype == torch.int64 and flow.is_persistent(counter):
                return earlier
    return None


def _only_reader(flow: Flow, value: View, after: Position) -> tuple[list[Position], Position | None]:
    """Return the clones of `value` that nothing reads, and its one other reader if that comes after them.

    Autograd makes such a clone for an in-place activation. It is dead once the backward pass has been replaced.
    """
    dead_clones = []
    readers = []
    for reader in flow.readers(value, after):
        if flow.kind(reader) == "clone" and not flow.is_needed(flow.result(reader), ignoring=[reader]):
            dead_clones.append(reader)
        else:
            readers.append(reader)
    if len(readers) == 1 and all(clone < readers[0] for clone in dead_clones):
        return dead_clones, readers[0]
    return dead_clones, None


def _replace_backward(flow: Flow, position: Position) -> None:
    norm = flow[position]
    named = norm.named_arguments()  # The native operator and cuDNN's name some of them differently.
    gradient = named.get("grad_out") or named["grad_output"]
    rstd = named.get("save_invstd") or named.get("save_var")
    source, weight, mean = named["input"], named["weight"], named["save_mean"]
    result, weight_gradient, bias_gradient = norm.results
    if not named.get("train", True) or not are_channel_rows(source, gradient, result):
        return
    if not all(is_per_channel(vector, source) for vector in (weight, mean, rstd, weight_gradient, bias_gradient)):
        return
    # cuDNN's backward has no training flag, so that is read from the forward pass.
    forward = flow.producer(mean, position, _FORWARD_KINDS)
    if not forward or not flow[forward].argument("training"):
        return

    backward_call = partial(
        call,
        batch_norm_backward,
        norm.origin,
        source=source,
        weight=weight,
        mean=mean,
        rstd=rstd,
        result=result,
        weight_gradient=weight_gradient,
        bias_gradient=bias_gradient,
    )
    if activation := match_activation_backward(flow, gradient, position):
        members = [activation.position, position]
        stored = gradient if flow.is_needed(gradient, ignoring=members) else None
        bias = _bias_for_recomputation(flow, forward, norm, activation)
        fused = backward_call(
            creates=[*norm.results, stored],
            gradients=[activation.grad_output],
            saved=None if bias else activation.saved,
            bias=bias,
            activation=activation.function,
            preactivation_gradient=stored,
        )
        if flow.merge(members, activation.position, fused):
            return
    flow.merge([position], position, backward_call(creates=norm.results, gradients=[gradient]))


def _bias_for_recomputation(
    flow: Flow, forward: Position, backward: Operation, activation: ActivationBackward
) -> View | None:
    """Return the bias if the activation's input was this BatchNorm's output. Recomputing that saves reading it."""
    value, reader = activation.saved, activation.position
    if saver := flow.producer(value, reader, activation.stand_in_kinds):
        value, reader = flow[saver].args[0], saver
    source, weight, bias = flow[forward].args[:3]
    if (source, weight) != (backward.argument("input"), backward.argument("weight")):
        return None
    if flow.producer(value, reader, _FORWARD_KINDS) != forward or not is_per_channel(bias, source):
        return None
    unchanged = all(flow.unchanged(view, forward, activation.position) for view in (source, weight, bias))
    return bias if unchanged else None


# Of two BatchNorms that feed one add, the main branch's comes last in the backward pass. It absorbs the activation.
BACKWARD_RULE = KernelRule({f"{kind}_backward" for kind in _FORWARD_KINDS}, _replace_backward, reverse=True)
FORWARD_RULE = KernelRule(_FORWARD_KINDS, _replace_forward)
