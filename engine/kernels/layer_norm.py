"""LayerNorm's backward as one sweep, with the casts and adds around it, and with the sums for three parameters.

    cast ─┐                       residual ─┐        ┌─▶ result, in fp32
    cast ─┴─ add ─ LayerNorm's backward ─── add ─────┴─ cast ─┬─▶ narrow
                        └─▶ its weight's and bias's sums      └─▶ the sum for the bias of the layer before

Whatever of that is there is taken in. The forward pass stays as it is.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..tape.tape import View
from .biases import sum_partial
from .channels import DTYPES, power_of_two, programs_for, sm_count
from .flow import Flow, Position
from .matrices import are_matrices, narrowing_of, result_of, sum_of_rows, widening_behind
from .rule import KernelRule, call, kernel
from .tiling import tiling_for

_MOST_TERMS, _WIDEST = 4, 4096  # A program holds a whole row.


@kernel("result", "narrow", "partial")
def layer_norm_backward(
    gradients: Sequence[Tensor],
    source: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    result: Tensor | None,
    narrow: Tensor | None,
    sums: int,
    partial: Tensor,
) -> None:
    """`partial` gets rows of sums for the weight, then as many for the bias and, with three `sums`, for the output."""
    from . import rows_triton

    channels, rows = weight.numel(), mean.numel()
    tiling, width = tiling_for("layer norm backward", channels), power_of_two(channels)
    rows_triton.layer_norm_backward[(len(partial) // sums,)](
        *(tuple(gradients), source, mean, inverse_deviation, weight, residual, result, narrow, partial),
        *(rows, channels, sums, max(tiling.values // width, 1), width, math.gcd(8, channels), tiling.stages),
        num_warps=tiling.warps * max(width // tiling.values, 1),
    )


def partial_sizes(rows: int, channels: int, sums: int, device: torch.device) -> tuple[int, int]:
    tiling = tiling_for("layer norm backward", channels)
    tiles = math.ceil(rows / max(tiling.values // power_of_two(channels), 1))
    return sums * programs_for(tiles, tiling.summing * sm_count(device)), channels


def _backward(flow: Flow, at: Position) -> None:
    """Try the longest pattern first."""
    norm = flow[at]
    gradient, source, shape, mean, inverse_deviation, weight = norm.args[:6]
    result, weight_gradient, bias_gradient = norm.results
    if not (len(shape) == 1 and 1 < shape[0] <= _WIDEST and result and are_matrices(flow, source, gradient, result)):
        return
    vectors = mean, inverse_deviation, weight, weight_gradient, bias_gradient
    if not all(isinstance(view, View) and view.is_dense and view.dtype in DTYPES for view in vectors):
        return
    if widening := widening_behind(flow, source, at):
        source = flow[widening].args[0]
    arguments = {"source": source, "mean": mean, "inverse_deviation": inverse_deviation, "weight": weight}

    def merged(terms: list[View], before: list[Position], adding: Position | None, goes_on: bool) -> bool:
        total, residual, members = result, None, [*before, at]
        if adding:
            total, residual = result_of(flow, adding), next(v for v in flow[adding].args if v.buffer != result.buffer)
            members.append(adding)
        casting = narrowing_of(flow, total, members[-1]) if goes_on else None
        narrow = result_of(flow, casting) if casting else None
        summing = sum_of_rows(flow, narrow or total, shape[0], casting or members[-1]) if goes_on else None
        members += filter(None, (casting, summing))
        totals = [weight_gradient, bias_gradient, *([result_of(flow, summing)] if summing else [])]
        sizes = partial_sizes(mean.count, shape[0], len(totals), flow.device)
        partial = flow.new_view(sizes, (sizes[1], 1), torch.float32)
        kept = total if not narrow or flow.is_needed(total, ignoring=members) else None
        made = {"result": kept, "narrow": narrow, "partial": partial}
        taken = {"gradients": terms, "residual": residual, "sums": len(totals)}
        own = call(layer_norm_backward, norm.origin, list(made.values()), **arguments, **taken, **made)
        return flow.merge(members, at, own, call(sum_partial, norm.origin, totals, partial=partial, results=totals))

    terms, before = _terms_of(flow, gradient, at, _MOST_TERMS)
    adding = _only_adder(flow, result, at)
    if not (merged(terms, before, adding, True) or merged(terms, before, None, True)):
        merged([gradient], [], None, False)


def _terms_of(flow: Flow, value: View, reader: Position, most: int) -> tuple[list[View], list[Position]]:
    """What `value` is the sum of, as far back as no other operation needs the steps; and those steps."""
    maker = flow.last_writer(value, reader)
    if not maker or flow.is_needed(value, ignoring=[maker, reader]):
        return [value], []
    if widening_behind(flow, value, reader):
        return [flow[maker].args[0]], [maker]
    if most < 2 or not _is_plain_add(flow, maker):
        return [value], []
    second, behind_second = _terms_of(flow, flow[maker].args[1], maker, most - 1)
    first, behind_first = _terms_of(flow, flow[maker].args[0], maker, most - len(second))
    return [*first, *second], [*behind_first, *behind_second, maker]


def _only_adder(flow: Flow, value: View, maker: Position) -> Position | None:
    reader = next(flow.readers(value, maker), None)
    return reader if reader and _is_plain_add(flow, reader) and not flow.is_needed(value, [maker, reader]) else None


def _is_plain_add(flow: Flow, at: Position) -> bool:
    """Of two whole buffers, value by value in the order of memory."""
    add = flow[at]
    if add.operator != torch.ops.aten.add.Tensor or add.argument("alpha") != 1:
        return False
    total = result_of(flow, at)
    alike = (isinstance(v, View) and v.laid_out_like(total) and v.dtype in DTYPES and not v.negative for v in add.args)
    return all(alike) and all(map(flow.fills_buffer, add.args)) and add.args[0].buffer != add.args[1].buffer


RULE = KernelRule({"native_layer_norm_backward"}, _backward)
