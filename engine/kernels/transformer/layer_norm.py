"""LayerNorm's backward in one pass over memory, fused with the casts and adds around it and with three row sums.

    cast ─┐                       residual ─┐        ┌─▶ the result, in fp32
    cast ─┴─ add ─ LayerNorm's backward ─── add ─────┴─ cast ─┬─▶ the result, in 16 bits
                        └─▶ its weight and bias gradients     └─▶ the bias gradient of the layer before

The rule absorbs as much of this as it finds. The forward pass stays as it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...tape.tape import View
from .. import launching
from ..channelwise.biases import sum_partial
from ..flow import Flow, Position
from ..layouts import DTYPES
from ..rule import KernelRule, call, kernel
from ..tiling import tiling_for
from .matrices import are_matrices, find_downcast_of, find_row_sum_of, find_upcast_into

MAX_TERMS = 4
MAX_ROW_LENGTH = 4096  # A program holds a whole row.


@kernel("result", "result_16_bit", "partial_sums")
def layer_norm_backward(
    gradients: Sequence[Tensor],
    source: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    result: Tensor | None,
    result_16_bit: Tensor | None,
    sum_count: int,
    partial_sums: Tensor,
) -> None:
    """Backpropagate the sum of `gradients` through a LayerNorm, and add `residual`.

    `partial_sums` gets `sum_count` equal blocks of rows: for the weight, for the bias, and if there are three, for the
    sum of the result's rows.
    """
    from . import layer_norm_triton

    row_length = weight.numel()
    tiling = tiling_for("layer norm backward", row_length)
    block_cols = launching.next_power_of_two(row_length)
    layer_norm_triton.layer_norm_backward[(len(partial_sums) // sum_count,)](
        dY_ptrs=tuple(gradients),
        X_ptr=source,
        Mean_ptr=mean,
        Rstd_ptr=rstd,
        W_ptr=weight,
        Residual_ptr=residual,
        dX_ptr=result,
        dX16_ptr=result_16_bit,
        Partial_ptr=partial_sums,
        n_rows=mean.numel(),
        n_cols=row_length,
        N_SUMS=sum_count,
        BLOCK_ROWS=max(tiling.elements // block_cols, 1),
        BLOCK_COLS=block_cols,
        VECTOR=math.gcd(8, row_length),
        NUM_STAGES=tiling.stages,
        num_warps=tiling.warps * max(block_cols // tiling.elements, 1),
    )


def partial_sums_shape(rows: int, row_length: int, sum_count: int, device: torch.device) -> tuple[int, int]:
    """Return the shape of the partial sums that `layer_norm_backward` writes."""
    tiling = tiling_for("layer norm backward", row_length)
    block_rows = max(tiling.elements // launching.next_power_of_two(row_length), 1)
    limit = tiling.reduce_per_sm * launching.sm_count(device)
    return sum_count * launching.balanced_program_count(math.ceil(rows / block_rows), limit), row_length


@dataclass(frozen=True)
class _SumTree:
    """A value as a sum of terms, and the adds and casts that computed it from them."""

    terms: tuple[View, ...]
    operations: tuple[Position, ...] = ()


def _replace_backward(flow: Flow, position: Position) -> None:
    gradient, source, shape, mean, rstd, weight = flow[position].args[:6]
    result, weight_gradient, bias_gradient = flow[position].results
    if len(shape) != 1 or not 1 < shape[0] <= MAX_ROW_LENGTH:
        return
    if not result or not are_matrices(flow, source, gradient, result):
        return
    vectors = (mean, rstd, weight, weight_gradient, bias_gradient)
    if not all(isinstance(view, View) and view.is_dense and view.dtype in DTYPES for view in vectors):
        return

    # The longest pattern is tried first.
    incoming = _sum_tree(flow, gradient, position, MAX_TERMS)
    residual_add = _only_adder(flow, result, position)
    if _try_merge(flow, position, incoming, residual_add, absorb_readers=True):
        return
    if _try_merge(flow, position, incoming, None, absorb_readers=True):
        return
    _try_merge(flow, position, _SumTree((gradient,)), None, absorb_readers=False)


def _try_merge(
    flow: Flow, position: Position, incoming: _SumTree, residual_add: Position | None, *, absorb_readers: bool
) -> bool:
    """Try to merge the backward with these neighbours and, with `absorb_readers`, the cast and row sum after them."""
    norm = flow[position]
    _, source, (row_length,), mean, rstd, weight = norm.args[:6]
    if upcast := find_upcast_into(flow, source, position):
        source = flow[upcast].args[0]
    members = [*incoming.operations, position]
    result = flow.result(position)
    totals = list(norm.results[1:])
    residual = None
    result_16_bit = None

    if residual_add:
        residual = next(view for view in flow[residual_add].args if view.buffer != result.buffer)
        result = flow.result(residual_add)
        members.append(residual_add)
    if absorb_readers:
        if downcast := find_downcast_of(flow, result, members[-1]):
            result_16_bit = flow.result(downcast)
            members.append(downcast)
        if row_sum := find_row_sum_of(flow, result_16_bit or result, row_length, members[-1]):
            totals.append(flow.result(row_sum))
            members.append(row_sum)

    partial_sums = flow.new_matrix(*partial_sums_shape(mean.count, row_length, len(totals), flow.device))
    stored_result = result if not result_16_bit or flow.is_needed(result, ignoring=members) else None
    fused = call(
        layer_norm_backward,
        norm.origin,
        creates=[stored_result, result_16_bit, partial_sums],
        gradients=list(incoming.terms),
        source=source,
        mean=mean,
        rstd=rstd,
        weight=weight,
        residual=residual,
        result=stored_result,
        result_16_bit=result_16_bit,
        sum_count=len(totals),
        partial_sums=partial_sums,
    )
    finish = call(sum_partial, norm.origin, creates=totals, partial_sums=partial_sums, results=totals)
    return flow.merge(members, position, fused, finish)


def _sum_tree(flow: Flow, value: View, reader: Position, max_terms: int) -> _SumTree:
    """Expand `value` into the terms that it is the sum of, as far back as nothing else needs the intermediates."""
    writer = flow.last_writer(value, reader)
    if not writer or flow.is_needed(value, ignoring=[writer, reader]):
        return _SumTree((value,))
    if find_upcast_into(flow, value, reader):
        return _SumTree((flow[writer].args[0],), (writer,))
    if max_terms < 2 or not _is_plain_add(flow, writer):
        return _SumTree((value,))
    right = _sum_tree(flow, flow[writer].args[1], writer, max_terms - 1)
    left = _sum_tree(flow, flow[writer].args[0], writer, max_terms - len(right.terms))
    return _SumTree(left.terms + right.terms, (*left.operations, *right.operations, writer))


def _only_adder(flow: Flow, value: View, writer: Position) -> Position | None:
    """Find the add that is the only reader of `value`."""
    reader = next(flow.readers(value, writer), None)
    if reader and _is_plain_add(flow, reader) and not flow.is_needed(value, ignoring=[writer, reader]):
        return reader
    return None


def _is_plain_add(flow: Flow, position: Position) -> bool:
    """Return whether the operation adds two different whole buffers, which have the layout of its result."""
    add = flow[position]
    if add.operator != torch.ops.aten.add.Tensor or add.argument("alpha") != 1:
        return False
    supported = all(
        isinstance(addend, View)
        and addend.laid_out_like(flow.result(position))
        and addend.dtype in DTYPES
        and not addend.negative
        and flow.fills_buffer(addend)
        for addend in add.args
    )
    return supported and add.args[0].buffer != add.args[1].buffer


RULE = KernelRule({"native_layer_norm_backward"}, _replace_backward)
