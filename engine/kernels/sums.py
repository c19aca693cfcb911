"""Sums of tensors, such as the gradients that meet where a network forked."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..tape.tape import Operation, View
from .activations import Name
from .channels import Grid, are_rows, is_slice_of
from .flow import Flow, Position
from .rule import Kernel, KernelRule, call, kernel

_MOST_TERMS = 4
_ADDS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


@kernel("result", sums_first_argument=True)
def add_up(terms: Sequence[Tensor], bias: Tensor | None, activation: Name | None, result: Tensor) -> None:
    """The terms, from left to right, and a bias for each channel. With one term and no more, it copies."""
    from . import channels_triton

    grid = Grid("sum", result.shape, result.device)
    matrices = {"terms": terms, "result": result}
    parts = grid.parts(grid.tiling.applying)
    grid.launch(channels_triton.elementwise_sum, parts, matrices, biases=bias, ACTIVATION=activation)


def terms_of(operation: Operation) -> tuple[View, ...] | None:
    """If it is a plain sum of two tensors that the kernels can take."""
    plain = operation.operator in _ADDS and operation.argument("alpha") == 1
    return operation.args if plain and are_rows(*operation.args, operation.results[0]) else None


def _fold(flow: Flow, at: Position) -> None:
    """Leave an add to the kernels that read its result, if each reads channels of its own.

    Adds come here last first, so (a + b) + c is first [a + b, c] and then [a, b, c].
    """
    terms, total = terms_of(flow[at]), flow[at].results[0]
    if not (terms and total and flow[at].allocates) or flow.outlives_step(total):
        return
    readers = flow.users(total)[1:]
    slices = {reader: _slice_read(flow[reader], total) for reader in readers}
    if not readers or not all(slices.values()) or sum(one.count for one in slices.values() if one) > total.count:
        return
    if not all(flow.unchanged(term, at, readers[-1]) for term in terms):
        return
    flow.put(at)
    for reader, read in slices.items():
        assert read
        operation = flow[reader]
        own = [term.narrow(1, read.offset - total.offset, read.sizes[1]) for term in terms]
        rest = [term for term in operation.args[0] if term != read]
        flow.put(reader, replace(operation, args=([*own, *rest], *operation.args[1:])))


def _slice_read(operation: Operation, total: View) -> View | None:
    """The channels of `total` that it reads as one of its first two terms, and in no other way."""
    if not (isinstance(operation.operator, Kernel) and operation.operator.sums_first_argument):
        return None
    terms, (read, *others) = operation.args[0], [view for view in operation.views() if view.buffer == total.buffer]
    return read if not others and read in terms[:2] and len(terms) < _MOST_TERMS and is_slice_of(read, total) else None


def _fold_stored(flow: Flow, at: Position) -> None:
    """Inductor would fuse an add with the elementwise operations that make its terms, and store none of them."""
    makers = [flow[maker] for term in flow[at].views() if (maker := flow.last_writer(term, at))]
    if not any(torch.Tag.pointwise in maker.tags and maker.kind != "add" for maker in makers):
        _fold(flow, at)


def _chain(flow: Flow, at: Position) -> None:
    """An add that no kernel took in starts a sum of its own, if the add before it can join."""
    _fold(flow, at)
    if at not in flow or not (terms := terms_of(flow[at])) or not flow[at].allocates:
        return
    makers = {flow.producer(term, at, {"add"}): term for term in terms}
    if any(maker and terms_of(flow[maker]) and not flow.is_needed(term, [maker, at]) for maker, term in makers.items()):
        total = flow[at].results[0]
        flow.merge([at], at, call(add_up, flow[at].origin, [total], terms=list(terms), result=total))


RULE = KernelRule({"add"}, _chain, reverse=True)
RULE_BESIDE_INDUCTOR = KernelRule({"add"}, _fold_stored, reverse=True)
