"""BatchNorm in training, with the residual add and the activation after it, as one operation a pass.

Either pass can be replaced without the other, since they exchange only what PyTorch's do: a mean and 1 / deviation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from .activations import FORWARD, ActivationBackward, Name, activation_behind, activation_of
from .channels import Grid, are_rows, is_per_channel
from .flow import Flow, Position
from .rule import KernelRule, call, kernel
from .sums import terms_of

_FORWARDS = {"native_batch_norm", "cudnn_batch_norm"}


@kernel("result", "mean", "inverse_deviation", "running_mean", "running_variance", "counter")
def batch_norm(
    source: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    counter: Tensor | None,
    momentum: float,
    epsilon: float,
    activation: Name | None,
    result: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
) -> None:
    from . import channels_triton

    grid = Grid("norm", source.shape, source.device)
    sums = _partial_sums(grid, mean)
    for stage in grid.stages():
        applying = {"residual": residual, "result": result}
        finishing = {"running_means": running_mean, "running_variances": running_variance, "counter": counter}
        grid.launch(
            channels_triton.batch_norm,
            stage.parts,
            {"source": source} | _only_if(stage.applies, applying),
            stage.tiling,
            weights=weight,
            biases=bias,
            means=mean,
            inverse_deviations=inverse_deviation,
            momentum=float(momentum),
            epsilon=float(epsilon),
            ACTIVATION=activation if stage.applies else None,
            **_only_if(stage.finishes, finishing) | sums | stage.flags,
        )


@kernel("inner", "result", "weight_gradient", "bias_gradient", sums_first_argument=True)
def batch_norm_backward(
    gradients: Sequence[Tensor],
    source: Tensor,
    saved: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    activation: Name | None,
    inner: Tensor | None,
    result: Tensor,
    weight_gradient: Tensor,
    bias_gradient: Tensor,
) -> None:
    """`gradients` are added up, and go back through the activation into `inner`, and through the BatchNorm."""
    from . import channels_triton

    grid = Grid("norm backward", source.shape, source.device)
    sums = _partial_sums(grid, mean)
    if inner is None and (len(gradients) > 1 or saved is not None):
        inner = result  # Writing it once costs less than reading all its sources twice.
    for stage in grid.stages():
        activates = stage.sums or (stage.applies and inner is None)
        incoming = gradients if activates else [source if inner is None else inner]
        grid.launch(
            channels_triton.batch_norm_backward,
            stage.parts,
            {"gradients": incoming, "source": source, "result": result}
            | _only_if(stage.sums, {"saved": saved, "inner": inner}),
            stage.tiling,
            weights=weight,
            means=mean,
            inverse_deviations=inverse_deviation,
            weight_gradients=weight_gradient,
            bias_gradients=bias_gradient,
            **_only_if(activates, {"biases": bias, "ACTIVATION": activation}) | sums | stage.flags,
        )


def _partial_sums(grid: Grid, like: Tensor) -> dict[str, Any]:
    parts = grid.parts(grid.tiling.summing)
    return {"partial": like.new_empty(2, parts, grid.channels), "parts": parts}


def _only_if(used: bool, arguments: dict[str, Any]) -> dict[str, Any]:
    """What a stage does not use is None, so that more layers share one compiled kernel."""
    return arguments if used else dict.fromkeys(arguments)


def _forward(flow: Flow, at: Position) -> None:
    """Try the longest pattern first: BatchNorm, add, activation."""
    norm = flow[at]
    source, weight, bias, *running, training, momentum, epsilon = norm.args
    value, mean, inverse_deviation = norm.results[:3]
    if norm.per_sample or not (training and value and are_rows(source, value) and source.count > source.sizes[1]):
        return
    per_channel = (weight, bias, mean, inverse_deviation, *(running if any(running) else ()))
    if not all(is_per_channel(view, source) for view in per_channel):
        return
    arguments = {"source": source, "weight": weight, "bias": bias, "momentum": momentum, "epsilon": epsilon}
    arguments |= {"running_mean": running[0], "running_variance": running[1]}
    arguments |= {"mean": mean, "inverse_deviation": inverse_deviation}
    members = [at]
    if counting := _counter_before(flow, at):
        members, arguments["counter"] = [counting, at], flow[counting].args[0]

    patterns = [(members, arguments | {"result": value})]
    unread, reader = _only_reader(flow, value, at)
    if reader and (terms := terms_of(flow[reader])) and value in terms and terms[0].buffer != terms[1].buffer:
        residual = terms[terms[0] == value]
        if flow[reader].allocates or terms[0] == value:  # Else it adds into the residual.
            members, arguments = [*members, *unread, reader], arguments | {"residual": residual}
            value = flow[reader].results[0] or value
            patterns.append((members, arguments | {"result": value}))
            unread, reader = _only_reader(flow, value, reader)
    if reader and (activation := activation_of(flow, reader, value)):
        patterns.append(
            ([*members, *unread, reader], arguments | {"activation": activation.name, "result": activation.result})
        )
    for members, arguments in reversed(patterns):
        own = call(batch_norm, norm.origin, (arguments["result"], mean, inverse_deviation), **arguments)
        if flow.merge(members, members[-1], own):
            return


def _counter_before(flow: Flow, at: Position) -> Position | None:
    """A BatchNorm module counts its batches just before it normalises one."""
    for before in ((at[0] - 1,), (at[0] - 2,)):
        if before in flow and flow[before].operator == torch.ops.aten.add_.Tensor and not flow[before].kwargs:
            counter, amount = flow[before].args
            if amount == 1 and not counter.sizes and counter.dtype == torch.int64 and flow.is_persistent(counter):
                return before
    return None


def _only_reader(flow: Flow, value: View, after: Position) -> tuple[list[Position], Position | None]:
    """Also gives the copies that nothing reads, such as autograd's for a SiLU whose backward is now Lanework's."""
    readers = list(flow.readers(value, after))
    copies = {at: flow[at].results[0] for at in readers if flow.kind(at) == "clone"}
    unread = [at for at, copy in copies.items() if copy and not flow.is_needed(copy, ignoring=[at])]
    others = [at for at in readers if at not in unread]
    return unread, others[0] if len(others) == 1 and all(at < others[0] for at in unread) else None


def _backward(flow: Flow, at: Position) -> None:
    norm = flow[at]
    named = norm.named_arguments()
    gradient, source, weight = named.get("grad_out") or named["grad_output"], named["input"], named["weight"]
    mean, inverse_deviation = named["save_mean"], named.get("save_invstd") or named.get("save_var")
    result, weight_gradient, bias_gradient = norm.results
    per_channel = (weight, mean, inverse_deviation, weight_gradient, bias_gradient)
    if not (named.get("train", True) and are_rows(source, gradient, result)):
        return
    # cuDNN's backward has no flag for training, so the forward pass must say.
    forward = flow.producer(mean, at, _FORWARDS) if isinstance(mean, View) else None
    if not (forward and flow[forward].argument("training") and all(is_per_channel(v, source) for v in per_channel)):
        return
    arguments = {"source": source, "weight": weight, "mean": mean, "inverse_deviation": inverse_deviation}
    arguments |= {"result": result, "weight_gradient": weight_gradient, "bias_gradient": bias_gradient}
    if activation := activation_behind(flow, gradient, at):
        members = [activation.at, at]
        inner = gradient if flow.is_needed(gradient, ignoring=members) else None
        bias = _bias_to_recompute(flow, forward, norm, activation)
        taken = {"gradients": [activation.gradient], "activation": activation.name, "inner": inner}
        taken |= {"bias": bias, "saved": None if bias else activation.saved}
        own = call(batch_norm_backward, norm.origin, (*norm.results, inner), **arguments, **taken)
        if flow.merge(members, activation.at, own):
            return
    flow.merge([at], at, call(batch_norm_backward, norm.origin, norm.results, gradients=[gradient], **arguments))


def _bias_to_recompute(flow: Flow, forward: Position, backward: Operation, activation: ActivationBackward) -> Any:
    """If the activation's input was this BatchNorm's own result, computing that again saves reading it."""
    value, at = activation.saved, activation.at
    between = {"clone"} if activation.name == "silu" else {kind for kind in FORWARD if FORWARD[kind] == "relu"}
    if maker := flow.producer(value, at, between):
        value, at = flow[maker].args[0], maker
    source, weight, bias = flow[forward].args[:3]
    same = (source, weight) == (backward.argument("input"), backward.argument("weight"))
    if not (same and flow.producer(value, at, _FORWARDS) == forward and is_per_channel(bias, source)):
        return None
    return bias if all(flow.unchanged(view, forward, activation.at) for view in (source, weight, bias)) else None


# Of two BatchNorms before one add, the last in the backward pass is the main branch's, and it takes the activation.
BACKWARD_RULE = KernelRule({f"{kind}_backward" for kind in _FORWARDS}, _backward, reverse=True)
FORWARD_RULE = KernelRule(_FORWARDS, _forward)
