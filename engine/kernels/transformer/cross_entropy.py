"""Cross-entropy computed straight from 16-bit logits. Only each row's logsumexp is saved for the backward pass.

When the classes are a vocabulary, PyTorch's four fp32 tensors of the logits' size are the largest in the step.
"""

import math

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..rule import KernelRule, call, kernel
from ..tiling import tiling_for
from .matrices import are_matrices, find_downcast_of, find_upcast_into

# PyTorch's codes for these reductions.
_MEAN = 1
_SUM = 2
# The users of the log-probabilities, in order.
_PATTERN = ["_log_softmax", "nll_loss_forward", "nll_loss_backward", "_log_softmax_backward_data"]


@kernel("logsumexp", "loss", "count")
def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int, mean: bool, logsumexp: Tensor, loss: Tensor, count: Tensor
) -> None:
    """Compute the mean or summed loss, and count the targets that are not ignored. A target out of range gives NaN."""
    from . import cross_entropy_triton

    rows = len(targets)
    classes = logits.numel() // rows
    losses = logsumexp.new_empty(rows)
    tiling = tiling_for("cross-entropy")
    cross_entropy_triton.log_softmax_rows[(rows,)](
        Logits_ptr=logits,
        Targets_ptr=targets,
        Logsumexp_ptr=logsumexp,
        Losses_ptr=losses,
        n_cols=classes,
        ignore_index=ignore_index,
        BLOCK_SIZE=tiling.elements,
        VECTOR=math.gcd(8, classes),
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
    targets: Tensor,
    ignore_index: int,
    logsumexp: Tensor,
    gradient: Tensor,
    count: Tensor | None,
    result: Tensor,
) -> None:
    """Compute the gradient of the logits. `count` is None if the losses were summed."""
    from . import cross_entropy_triton

    rows = len(targets)
    classes = logits.numel() // rows
    tiling = tiling_for("cross-entropy")
    cross_entropy_triton.softmax_less_target[(rows * math.ceil(classes / tiling.elements),)](
        Logits_ptr=logits,
        Targets_ptr=targets,
        Logsumexp_ptr=logsumexp,
        dLoss_ptr=gradient,
        Count_ptr=count,
        dLogits_ptr=result,
        n_cols=classes,
        ignore_index=ignore_index,
        BLOCK_SIZE=tiling.elements,
        VECTOR=math.gcd(8, classes),
        num_warps=tiling.warps,
    )


def _is_supported(flow: Flow, position: Position) -> bool:
    """Return whether the log-softmax here is used only by an unweighted, reduced NLL loss and its backward."""
    log_probs = flow.result(position)
    users = flow.users(log_probs)
    if [flow.kind(user) for user in users] != _PATTERN or flow.outlives_step(log_probs):
        return False
    softmax, nll, nll_backward, softmax_backward = (flow[user] for user in users)
    logits, dim = softmax.args[:2]
    nll_input, targets, class_weights, reduction, _ = nll.args
    return (
        len(log_probs.sizes) == 2
        and dim % 2 == 1
        and are_matrices(flow, log_probs, logits, nll_input, flow.result(users[-1]))
        and nll_backward.args[1:] == (*nll.args, nll.results[1])
        and softmax_backward.args[0] == nll_backward.results[0]
        and class_weights is None
        and reduction in (_MEAN, _SUM)
        and targets.dtype == torch.int64
        and targets.is_dense
        and flow.is_on_device(nll_backward.args[0])
        and flow.unchanged(targets, position, users[-1])
    )


def _replace_cross_entropy(flow: Flow, position: Position) -> None:
    """Replace the loss, then its backward, then remove what is left dead. The tape is valid after each edit."""
    if not _is_supported(flow, position):
        return
    _, nll, nll_backward, softmax_backward = flow.users(flow.result(position))
    logits = flow[position].args[0]
    if upcast := find_upcast_into(flow, logits, position):
        logits = flow[upcast].args[0]
    if not flow.unchanged(logits, position, softmax_backward):
        return

    _, targets, _, reduction, ignore_index = flow[nll].args
    loss, count = flow[nll].results
    logsumexp = flow.new_matrix(targets.count, 2)
    forward = call(
        cross_entropy,
        flow[nll].origin,
        creates=[logsumexp, loss, count],
        logits=logits,
        targets=targets,
        ignore_index=ignore_index,
        mean=reduction == _MEAN,
        logsumexp=logsumexp,
        loss=loss,
        count=count,
    )
    flow.put(nll, forward)

    def backward_into(result: View) -> Operation:
        return call(
            cross_entropy_backward,
            flow[softmax_backward].origin,
            creates=[result],
            logits=logits,
            targets=targets,
            ignore_index=ignore_index,
            logsumexp=logsumexp,
            gradient=flow[nll_backward].args[0],
            count=count if reduction == _MEAN else None,
            result=result,
        )

    members = [nll_backward, softmax_backward]
    logits_gradient = flow.result(softmax_backward)
    downcast = find_downcast_of(flow, logits_gradient, softmax_backward)
    if not (downcast and flow.merge([*members, downcast], softmax_backward, backward_into(flow.result(downcast)))):
        flow.merge(members, softmax_backward, backward_into(logits_gradient))

    # Merging an operation into nothing removes it, unless its result is still needed.
    flow.merge([position], position)
    if upcast:
        flow.merge([upcast], upcast)


RULE = KernelRule({"_log_softmax"}, _replace_cross_entropy)
