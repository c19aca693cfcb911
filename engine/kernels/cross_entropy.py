"""Cross-entropy straight from 16-bit scores. Of the log-probabilities, only each row's normaliser is stored.

With a vocabulary for classes, PyTorch's four fp32 copies of the scores are the step's largest tensors.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..tape.tape import View
from .flow import Flow, Position
from .matrices import are_matrices, narrowing_of, result_of, widening_behind
from .rule import KernelRule, call, kernel
from .tiling import tiling_for

_MEAN, _SUM = 1, 2  # PyTorch's numbers for these reductions.
_PATTERN = ["_log_softmax", "nll_loss_forward", "nll_loss_backward", "_log_softmax_backward_data"]


@kernel("normalisers", "loss", "count")
def cross_entropy(
    scores: Tensor, targets: Tensor, ignored: int, mean: bool, normalisers: Tensor, loss: Tensor, count: Tensor
) -> None:
    """A target that is no class gives NaN."""
    from . import rows_triton

    rows, losses = len(targets), normalisers.new_empty(len(targets))
    classes = scores.numel() // rows
    rows_triton.log_softmax_rows[(rows,)](scores, targets, normalisers, losses, classes, ignored, **_constants(classes))
    rows_triton.reduce_losses[(1,)](losses, targets, loss, count, rows, ignored, mean, 1024)


@kernel("result")
def cross_entropy_backward(
    scores: Tensor,
    targets: Tensor,
    ignored: int,
    normalisers: Tensor,
    gradient: Tensor,
    count: Tensor | None,
    result: Tensor,
) -> None:
    from . import rows_triton

    rows = len(targets)
    constants = _constants(classes := scores.numel() // rows)
    rows_triton.softmax_less_target[(rows * math.ceil(classes / constants["BLOCK"]),)](
        scores, targets, normalisers, gradient, count, result, classes, ignored, **constants
    )


def _constants(classes: int) -> dict[str, Any]:
    tiling = tiling_for("cross-entropy")
    return {"BLOCK": tiling.values, "VECTOR": math.gcd(8, classes), "num_warps": tiling.warps}


def _rule(flow: Flow, at: Position) -> None:
    """Each step leaves a right tape, and what nothing reads any longer goes last."""
    logs = result_of(flow, at)
    users = flow.users(logs)
    if [flow.kind(user) for user in users] != _PATTERN or flow.outlives_step(logs):
        return
    softmax, picking, spreading, back = map(flow.__getitem__, users)
    scores, (picked, targets, weights, reduction, ignored) = softmax.args[0], picking.args
    wide = result_of(flow, users[3])
    if not (len(logs.sizes) == 2 and softmax.args[1] % 2 == 1 and are_matrices(flow, logs, scores, picked, wide)):
        return
    same = spreading.args[1:] == (*picking.args, picking.results[1]) and back.args[0] == spreading.results[0]
    plain = weights is None and reduction in (_MEAN, _SUM) and targets.dtype == torch.int64 and targets.is_dense
    if not (same and plain and flow.is_on_device(spreading.args[0]) and flow.unchanged(targets, at, users[3])):
        return
    if widening := widening_behind(flow, scores, at):
        scores = flow[widening].args[0]
    if not flow.unchanged(scores, at, users[3]):
        return
    normalisers = flow.new_view((targets.count, 2), (2, 1), torch.float32)
    shared = {"scores": scores, "targets": targets, "ignored": ignored, "normalisers": normalisers}
    made: dict[str, View | None] = dict(zip(("loss", "count"), picking.results, strict=True))
    forward = call(
        cross_entropy, picking.origin, [normalisers, *made.values()], **shared, **made, mean=reduction == _MEAN
    )
    flow.put(users[1], forward)
    shared |= {"gradient": spreading.args[0], "count": made["count"] if reduction == _MEAN else None}
    narrowing = narrowing_of(flow, wide, users[3])
    for members in ([*users[2:], narrowing], users[2:]) if narrowing else (users[2:],):
        result = result_of(flow, members[-1])
        if flow.merge(members, users[3], call(cross_entropy_backward, back.origin, [result], **shared, result=result)):
            break
    for unread in filter(None, (at, widening)):
        flow.merge([unread], unread)


RULE = KernelRule({"_log_softmax"}, _rule)
