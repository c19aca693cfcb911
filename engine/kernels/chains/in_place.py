"""Give an in-place operation a result of its own, since a chain holds only operations that allocate their results."""

from dataclasses import replace
from typing import Any

import torch

from ...device.torch_private import operator_name
from ...tape.tape import ExternKernel
from ..flow import Flow, Position
from .formulas import POINTWISE


def _in_place_variant(operator: Any) -> Any:
    """Return `add_.Tensor` for `add.Tensor`, or None if there is no such operator."""
    packet = getattr(torch.ops.aten, f"{operator_name(operator)}_", None)
    return getattr(packet, str(operator).rpartition(".")[2], None)


_ATEN_OPERATORS = [operator for operator in POINTWISE if not isinstance(operator, ExternKernel)]
_OUT_OF_PLACE = {variant: operator for operator in _ATEN_OPERATORS if (variant := _in_place_variant(operator))}


def make_out_of_place(flow: Flow, position: Position) -> bool:
    """If this operation overwrites a whole temporary buffer, let it and all later users take a new one.

    Only a generated kernel may then run it. PyTorch's could choose another dtype or layout for the result.
    """
    operation = flow[position]
    if operation.operator not in _OUT_OF_PLACE:
        return False
    target = operation.args[0]
    if flow.outlives_step(target) or not flow.fills_buffer(target) or operation.allocates:
        return False
    result = flow.new_view(target.sizes, target.strides, target.dtype)
    operator = _OUT_OF_PLACE[operation.operator]
    flow.put(position, replace(operation, operator=operator, results=(result,), allocates=(result.buffer,)))
    flow.redirect(target, result.buffer, after=position)
    return True
