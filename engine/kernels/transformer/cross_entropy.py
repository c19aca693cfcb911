"""Cross-entropy computed straight from 16-bit logits. Only each row's logsumexp is saved for the backward pass.

When the classes are a vocabulary, PyTorch's four fp32 tensors of the logits' size are the largest in the step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import is_downcast, is_upcast
from ..rule import KernelRule, call, kernel
from ..tiling import tiling_for
from .matrices import are_matrices, find_downcast_of, find_padding_of, find_unpadding_into, find_upcast_into

# PyTorch's codes for these reductions.
_MEAN = 1
_SUM = 2


@kernel("logsumexp", "loss", "count")
def cross_entropy(
    logits: Tensor,
    classes: int,
    targets: Tensor,
    ignore_index: int,
    mean: bool,
    logsumexp: Tensor,
    loss: Tensor,
    count: Tensor,
) -> None:
    """Compute the mean or summed loss, and count the targets that are not ignored. A target out of range gives NaN.

    A row of `logits` may have padding after its `classes` columns.
    """
    from . import cross_entropy_triton

    rows = len(targets)
    row_length = logits.numel() // rows
    losses = logsumexp.new_empty(rows)
    tiling = tiling_for("cross-entropy")
    cross_entropy_triton.log_softmax_rows[(rows,)](
        Logits_ptr=logits,
        Targets_ptr=targets,
        Logsumexp_ptr=logsumexp,
        Losses_ptr=losses,
        n_cols=classes,
        row_length=row_length,
        ignore_index=ignore_index,
        BLOCK_SIZE=tiling.elements,
        VECTOR=math.gcd(8, row_length),
        num_warps=tiling.warps,
    )
    cross_entropy_triton.reduce_losses[(1,)](
        Losses_ptr=losses,
        Targets_ptr=targets,
        Loss_ptr=loss,
        Count_ptr=count,
        n_rows=rows,
        ignore_index=ignore_index,
        MEAN=mean,
        BLOCK_SIZE=1024,
    )


@kernel("result")
def cross_entropy_backward(
    logits: Tensor,
    classes: int,
    targets: Tensor,
    ignore_index: int,
    logsumexp: Tensor,
    gradient: Tensor,
    count: Tensor | None,
    result: Tensor,
) -> None:
    """Compute the gradient of the logits, with zeros in any padding. `count` is None if the losses were summed."""
    from . import cross_entropy_triton

    rows = len(targets)
    row_length, result_row_length = logits.numel() // rows, result.numel() // rows
    tiling = tiling_for("cross-entropy")
    cross_entropy_triton.softmax_less_target[(rows * math.ceil(result_row_length / tiling.elements),)](
        Logits_ptr=logits,
        Targets_ptr=targets,
        Logsumexp_ptr=logsumexp,
        dLoss_ptr=gradient,
        Count_ptr=count,
        dLogits_ptr=result,
        n_cols=classes,
        row_length=row_length,
        result_row_length=result_row_length,
        ignore_index=ignore_index,
        BLOCK_SIZE=tiling.elements,
        VECTOR=math.gcd(8, row_length),
        RESULT_VECTOR=math.gcd(8, result_row_length),
        num_warps=tiling.warps,
    )


@dataclass(frozen=True)
class _Loss:
    """The operations of a cross-entropy after its log-softmax."""

    nll: Position
    nll_backward: Position
    softmax_backward: Position
    upcast: Position | None = None  # Of the log-probabilities.
    downcast: Position | None = None  # Of their gradient.


def _find_loss(flow: Flow, position: Position) -> _Loss | None:
    """Match a log-softmax that is used only by an NLL loss and its backward."""
    users = _only_users(flow, position, "nll_loss_forward", "nll_loss_backward", "_log_softmax_backward_data")
    return _Loss(*users) if users else None


def _find_loss_after_cast(flow: Flow, position: Position) -> _Loss | None:
    """Match what CUDA's autocast makes of 16-bit logits: only the NLL loss runs in fp32."""
    users = _only_users(flow, position, "_to_copy", "_log_softmax_backward_data")
    if not users or not is_upcast(flow[users[0]]) or flow[users[0]].args[0] != flow.result(position):
        return None
    upcast, softmax_backward = users
    if not (nll_passes := _only_users(flow, upcast, "nll_loss_forward", "nll_loss_backward")):
        return None
    nll, nll_backward = nll_passes
    casts = _only_users(flow, nll_backward, "_to_copy")
    if not casts or not is_downcast(flow[casts[0]]) or flow[casts[0]].args[0] != flow.result(nll_backward):
        return None
    return _Loss(nll, nll_backward, softmax_backward, upcast, casts[0])


def _only_users(flow: Flow, position: Position, *kinds: str) -> list[Position]:
    """Return the users of the operation's result if they are of exactly these kinds, and otherwise none."""
    result = flow.result(position)
    users = flow.users(result)[1:]
    return users if tuple(map(flow.kind, users)) == kinds and not flow.outlives_step(result) else []


def _is_supported(flow: Flow, position: Position, found: _Loss) -> bool:
    """Return whether the loss is over the rows of a matrix, unweighted, and reduced."""
    log_probs = flow.result(position)
    nll, nll_backward = flow[found.nll], flow[found.nll_backward]
    logits, dim = flow[position].args[:2]
    nll_input, targets, class_weights, reduction, _ = nll.args
    return (
        len(log_probs.sizes) == 2
        and dim % 2 == 1
        and are_matrices(flow, log_probs, logits, nll_input, flow.result(found.softmax_backward))
        and nll_backward.args[1:] == (*nll.args, nll.results[1])
        and flow[found.softmax_backward].args[0] == flow.result(found.downcast or found.nll_backward)
        and class_weights is None
        and reduction in (_MEAN, _SUM)
        and targets.dtype == torch.int64
        and targets.is_dense
        and flow.is_on_device(nll_backward.args[0])
        and flow.unchanged(targets, position, found.softmax_backward)
    )


def _replace_cross_entropy(find: Callable[[Flow, Position], _Loss | None], flow: Flow, position: Position) -> None:
    """Replace the loss, then its backward, then remove what is left dead. The tape is valid after each edit."""
    found = find(flow, position)
    if not found or not _is_supported(flow, position, found):
        return
    nll, nll_backward, softmax_backward = found.nll, found.nll_backward, found.softmax_backward
    logits = flow[position].args[0]
    if upcast := find_upcast_into(flow, logits, position):
        logits = flow[upcast].args[0]
    rows, classes = flow.result(position).sizes
    unpadding = find_unpadding_into(flow, logits, classes, upcast or position)
    if unpadding:
        logits = flow.result(flow.writers(flow[unpadding].args[0])[0])
    if not flow.unchanged(logits, position, softmax_backward):
        return

    _, targets, _, reduction, ignore_index = flow[nll].args
    loss, count = flow[nll].results
    logsumexp = flow.new_matrix(rows, 2)
    forward = call(
        cross_entropy,
        flow[nll].origin,
        creates=[logsumexp, loss, count],
        logits=logits,
        classes=classes,
        targets=targets,
        ignore_index=ignore_index,
        mean=reduction == _MEAN,
        logsumexp=logsumexp,
        loss=loss,
        count=count,
    )
    flow.put(nll, forward)

    loss_gradient = flow[nll_backward].args[0]

    def backward_into(result: View) -> Operation:
        return call(
            cross_entropy_backward,
            flow[softmax_backward].origin,
            creates=[result],
            logits=logits,
            classes=classes,
            targets=targets,
            ignore_index=ignore_index,
            logsumexp=logsumexp,
            gradient=loss_gradient,
            count=count if reduction == _MEAN else None,
            result=result,
        )

    members = list(filter(None, (nll_backward, found.downcast, softmax_backward)))
    logits_gradient = flow.result(softmax_backward)
    downcast = find_downcast_of(flow, logits_gradient, softmax_backward)
    if not (downcast and flow.merge([*members, downcast], softmax_backward, backward_into(flow.result(downcast)))):
        flow.merge(members, softmax_backward, backward_into(logits_gradient))
    if padding := find_padding_of(flow, flow.result(softmax_backward), classes, softmax_backward):
        flow.merge([softmax_backward, padding], softmax_backward, backward_into(flow.result(padding)))

    # Merging an operation into nothing removes it, unless its result is still needed.
    for unused in filter(None, (found.upcast, position, upcast, unpadding)):
        flow.merge([unused], unused)


RULE = KernelRule({"_log_softmax"}, partial(_replace_cross_entropy, _find_loss))
RULE_AFTER_CAST = KernelRule({"_log_softmax"}, partial(_replace_cross_entropy, _find_loss_after_cast))
