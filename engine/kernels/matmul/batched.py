"""Batches of small matrix products whose rows are not multiples of 16 bytes, as in attention over a 7×7 window.

cuBLAS has only slow kernels for those, and padding so many small matrices would cost as much as it saves.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...tape.tape import View
from ...tape.work import flops
from ..flow import Flow, Position
from ..launching import next_power_of_two, sm_count
from ..layouts import ALIGNMENT, DTYPES_16_BIT, is_addressable
from ..rule import KernelRule, call, kernel
from ..speed_trial import is_faster, needs_trial
from ..tiling import tiling_for

_MIN_BLOCK = 16  # Of a tensor core's operand.
# Where the kernel beats cuBLAS on an H100.
_SHORTEST_SIDES = range(8, 129)
_MAX_SIDE = 600


@kernel("result")
def batched_product(left: Tensor, right: Tensor, result: Tensor) -> None:
    """Compute result = torch.bmm(left, right)."""
    from . import batched_triton

    count, rows, columns = result.shape
    depth = left.shape[2]
    tiling = tiling_for("batched product")
    block_rows, block_columns = _block(rows, tiling.rows), _block(columns, tiling.channels)
    batched_triton.batched_gemm[(count * math.ceil(rows / block_rows) * math.ceil(columns / block_columns),)](
        A=(left, *left.stride()),
        B=(right, *right.stride()),
        C=(result, *result.stride()),
        n_rows=rows,
        n_cols=columns,
        depth=depth,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_columns,
        BLOCK_DEPTH=_block(depth, tiling.channels),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _block(size: int, limit: int) -> int:
    return max(min(next_power_of_two(size), limit), _MIN_BLOCK)


def _is_unaligned(matrices: View) -> bool:
    return max(matrices.strides[1:]) % ALIGNMENT != 0


def _is_worthwhile(left: View, right: View, result: View, device: torch.device) -> bool:
    sizes = (*left.sizes[1:], right.sizes[2])
    return (
        any(map(_is_unaligned, (left, right, result)))
        and min(sizes) in _SHORTEST_SIDES
        and max(sizes) <= _MAX_SIDE
        and left.sizes[0] * math.ceil(max(sizes) / tiling_for("batched product").rows) >= sm_count(device)
    )


def _replace_product(flow: Flow, position: Position) -> None:
    product = flow[position]
    if product.operator != torch.ops.aten.bmm.default:
        return
    (left, right), result = product.args, flow.result(position)
    if not all(
        view.dtype in DTYPES_16_BIT and 1 in view.strides[1:] and is_addressable(view) for view in (left, right, result)
    ):
        return
    if not _is_worthwhile(left, right, result, flow.device):
        return
    operator = replace(batched_product, flops=flops(product))
    replacement = call(operator, product.origin, creates=[result], left=left, right=right, result=result)
    if not needs_trial(flow.device) or is_faster([replacement], [product], flow.device):
        flow.put(position, replacement)


RULE = KernelRule({"bmm"}, _replace_product)
