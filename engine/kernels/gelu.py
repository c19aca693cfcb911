"""GELU, and its backward with the gradient of the bias before it.

PyTorch's and Inductor's kernels spend longer on the error function than on memory. These do not.
"""

from typing import Literal

import torch
from torch import Tensor

from ..tape.tape import Operation
from .biases import sum_partial
from .channels import Grid
from .flow import Flow, Position
from .matrices import are_matrices, result_of, sum_of_rows
from .rule import KernelRule, call, kernel

Form = Literal["gelu", "gelu tanh"]
_aten = torch.ops.aten


@kernel("result")
def fast_gelu(source: Tensor, activation: Form, result: Tensor) -> None:
    from . import channels_triton

    terms, result = [source.flatten(0, -2)], result.flatten(0, -2)
    grid = Grid("gelu", result.shape, result.device)
    parts, matrices = grid.parts(grid.tiling.applying), {"terms": terms, "result": result}
    grid.launch(channels_triton.elementwise_sum, parts, matrices, biases=None, ACTIVATION=activation)


@kernel("result", "partial")
def fast_gelu_backward(gradient: Tensor, source: Tensor, activation: Form, result: Tensor, partial: Tensor) -> None:
    """`partial` gets sums of the result's rows."""
    from . import channels_triton

    gradient, source, result = (tensor.flatten(0, -2) for tensor in (gradient, source, result))
    grid = Grid("gelu backward", result.shape, result.device)
    matrices = {"gradients": [gradient], "saved": source, "inner": result}
    grid.launch(channels_triton.reduce_rows, len(partial), matrices, partial=partial, ACTIVATION=activation)


def partial_sizes(sizes: tuple[int, ...], device: torch.device) -> tuple[int, int]:
    grid = Grid("gelu backward", (torch.Size(sizes[:-1]).numel(), sizes[-1]), device)
    return grid.parts(grid.tiling.summing), grid.channels


def _form_of(flow: Flow, operation: Operation) -> Form | None:
    """None unless the kernels cover the call."""
    views = [*operation.views(), *filter(None, operation.results)]
    if not (are_matrices(flow, *views) and views[0].sizes[-1] > 1 and len({view.dtype for view in views}) == 1):
        return None
    return "gelu tanh" if operation.argument("approximate") == "tanh" else "gelu"


def _forward(flow: Flow, at: Position) -> None:
    if flow[at].operator == _aten.gelu.default and (form := _form_of(flow, flow[at])):
        source, result = flow[at].args[0], result_of(flow, at)
        flow.merge([at], at, call(fast_gelu, flow[at].origin, [result], source=source, activation=form, result=result))


def _backward(flow: Flow, at: Position) -> None:
    whole = flow[at]
    if whole.operator != _aten.gelu_backward.default or not (form := _form_of(flow, whole)):
        return
    result = result_of(flow, at)
    sizes = partial_sizes(result.sizes, flow.device)
    partial = flow.new_view(sizes, (sizes[1], 1), torch.float32)
    arguments = {"gradient": whole.args[0], "source": whole.args[1], "activation": form, "result": result}
    own = call(fast_gelu_backward, whole.origin, [result, partial], **arguments, partial=partial)
    if summing := sum_of_rows(flow, result, sizes[1], at):
        totals = [result_of(flow, summing)]
        finishing = call(sum_partial, flow[summing].origin, totals, partial=partial, results=totals)
        if flow.merge([at, summing], at, own, finishing):
            return
    flow.merge([at], at, own)


RULES = (KernelRule({"gelu"}, _forward), KernelRule({"gelu_backward"}, _backward))
