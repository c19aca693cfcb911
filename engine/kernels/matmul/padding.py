"""Pad a large matrix product with zeros, so that each row of its three matrices is a multiple of 16 bytes long.

Otherwise cuBLAS takes three to seven times as long, as it does for GPT-2's vocabulary of 50,257.

    x ─ mm ─▶ logits        x ─ mm ─ [:, :50257] ─ clone ─▶ logits
    w ──┘                   w ─ pad ─┘

Most of the copies vanish later. A weight's cast writes straight into the padded matrix, the cross-entropy kernels read
and write padded logits, and Inductor or a chain fuses the others with their neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...tape.tape import Operation, View
from ...tape.work import flops
from ..flow import Flow, Position
from ..layouts import ALIGNMENT
from ..rule import KernelRule, aten_call
from .operations import is_row_major, new_row_major, product_call, product_operands, transposed

_aten = torch.ops.aten
_MIN_FLOPS = 2 * 10**9  # A smaller product gains less than the copies' launches cost.
_MIN_FLOPS_PER_COPIED_ELEMENT = 300  # Where an H100 breaks even if no copy is fused away.


def _pad_product(flow: Flow, position: Position) -> None:
    operands = product_operands(flow, position)
    if not operands or flops(flow[position]) < _MIN_FLOPS:
        return
    bias, left, right = operands
    if not left.is_dense or not right.is_dense or 1 in (*left.sizes, *right.sizes):
        return
    # Only a dimension that is contiguous in one of the matrices needs padding.
    rows = left.sizes[0] if is_row_major(left) else _aligned(left.sizes[0])
    depth = _aligned(left.sizes[1]) if is_row_major(left) or not is_row_major(right) else left.sizes[1]
    columns = _aligned(right.sizes[1])
    result = flow.result(position)
    copied = [view for view, sizes in ((left, (rows, depth)), (right, (depth, columns))) if view.sizes != sizes]
    copies_result = columns != result.sizes[1] or (rows != result.sizes[0] and flow.outlives_step(result))
    copied_elements = sum(view.count for view in copied) + (result.count if copies_result else 0)
    if not copied or flops(flow[position]) < _MIN_FLOPS_PER_COPIED_ELEMENT * copied_elements:
        return

    origin = flow[position].origin
    operations: list[Operation] = []
    left = _padded(flow, position, left, (rows, depth), operations)
    right = _padded(flow, position, right, (depth, columns), operations)
    bias = bias and _padded(flow, position, bias, (columns,), operations)
    if copies_result:
        whole = new_row_major(flow, (rows, columns), result.dtype)
        wanted = replace(whole, sizes=result.sizes)
        operations.append(product_call(bias, left, right, whole, origin))
        operations.append(
            aten_call(_aten.clone.default, [wanted], result, origin, memory_format=torch.contiguous_format)
        )
    else:  # Any further rows lie after those that the readers see.
        whole = replace(result, sizes=(rows, columns))
        flow.resize(whole)
        operations.append(product_call(bias, left, right, whole, origin))
    flow.put(position, *operations)


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def _padded(flow: Flow, position: Position, view: View, sizes: Sequence[int], operations: list[Operation]) -> View:
    """Return the view padded to these sizes. If no earlier product has padded it so, add that to `operations`."""
    if view.sizes == tuple(sizes):
        return view
    if len(sizes) == 2 and not is_row_major(view):
        return transposed(_padded(flow, position, transposed(view), sizes[::-1], operations))
    amounts = [amount for old, new in zip(view.sizes[::-1], sizes[::-1], strict=True) for amount in (0, new - old)]
    args = (view, amounts, 0)
    for user in flow.users(view):
        is_same = user < position and (flow[user].operator, flow[user].args) == (_aten.constant_pad_nd.default, args)
        if is_same and flow.unchanged(view, user, position) and flow.writers(flow.result(user)) == [user]:
            return flow.result(user)
    padded = new_row_major(flow, sizes, view.dtype)
    operations.append(aten_call(_aten.constant_pad_nd.default, args, padded, flow[position].origin))
    # If a bias's gradient were still summed from the original, that would have to be stored too.
    for reader in list(flow.readers(view, position)):
        if flow.kind(reader) == "sum" and flow[reader].args[0] == view and len(flow[reader].args) > 1:
            flow.put(reader, replace(flow[reader], args=(replace(padded, sizes=view.sizes), *flow[reader].args[1:])))
    return padded


RULE = KernelRule({"mm", "addmm"}, _pad_product)
