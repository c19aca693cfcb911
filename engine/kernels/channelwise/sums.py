"""Sums of tensors, such as the gradients that meet where a network forks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import are_channel_rows, is_channel_slice
from ..rule import KernelRule, OwnKernel, call, kernel
from .activations import Activation
from .grid import ChannelGrid

_MAX_TERMS = 4
_ADDS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


@kernel("result", sums_first_argument=True)
def add_up(terms: Sequence[Tensor], bias: Tensor | None, activation: Activation | None, result: Tensor) -> None:
    """Compute result = activation(sum(terms) + bias), adding from left to right. With only one term, it is a copy."""
    from . import channels_triton

    grid = ChannelGrid("sum", result.shape, result.device)
    grid.launch(
        channels_triton.elementwise_sum,
        parts=grid.apply_parts,
        matrices={"Xs": terms, "Y": result},
        B_ptr=bias,
        ACTIVATION=activation,
    )


def addends_of(operation: Operation) -> tuple[View, ...] | None:
    """Return the two addends, if the operation is an unscaled add of tensors that the kernels support."""
    if operation.operator not in _ADDS or operation.argument("alpha") != 1:
        return None
    return operation.args if are_channel_rows(*operation.args, operation.results[0]) else None


def _fold_into_readers(flow: Flow, position: Position) -> None:
    """Remove an add, and pass its addends to the kernels that read the sum, if no channel is then added twice.

    Adds are visited from last to first, so the terms of (a + b) + c become [a + b, c], and then [a, b, c].
    """
    add = flow[position]
    addends, total = addends_of(add), add.results[0]
    if not addends or not total or not add.allocates or flow.outlives_step(total):
        return
    slices: dict[Position, View] = {}
    for reader in flow.users(total)[1:]:
        read = _slice_read_as_term(flow[reader], total)
        if not read:
            return
        slices[reader] = read
    if not slices or sum(read.count for read in slices.values()) > total.count:
        return
    if not all(flow.unchanged(addend, position, max(slices)) for addend in addends):
        return
    flow.remove(position)
    for reader, read in slices.items():
        terms, *other_args = flow[reader].args
        new_terms = [addend.narrow(1, read.offset - total.offset, read.sizes[1]) for addend in addends]
        new_terms += [term for term in terms if term != read]
        flow.put(reader, replace(flow[reader], args=(new_terms, *other_args)))


def _slice_read_as_term(operation: Operation, total: View) -> View | None:
    """Return the channels of `total` that a kernel reads as one of its first two terms, and in no other way.

    Only the first two terms can change places without changing the rounding.
    """
    if not isinstance(operation.operator, OwnKernel) or not operation.operator.sums_first_argument:
        return None
    terms = operation.args[0]
    reads = [view for view in operation.views() if view.buffer == total.buffer]
    if len(reads) != 1 or reads[0] not in terms[:2] or len(terms) >= _MAX_TERMS:
        return None
    return reads[0] if is_channel_slice(reads[0], total) else None


def _fold_unless_inductor_fuses(flow: Flow, position: Position) -> None:
    """Inductor would fuse an add with the pointwise operations that produce its addends, and store neither addend."""
    for addend in flow[position].views():
        writer = flow.last_writer(addend, position)
        if writer and torch.Tag.pointwise in flow[writer].tags and flow[writer].kind != "add":
            return
    _fold_into_readers(flow, position)


def _fold_or_start_sum(flow: Flow, position: Position) -> None:
    """Fold an add into its readers. Failing that, make it an `add_up` if an earlier add can then be folded into it."""
    _fold_into_readers(flow, position)
    if position not in flow:
        return
    add = flow[position]
    addends = addends_of(add)
    if not addends or not add.allocates:
        return
    for addend in addends:
        earlier = flow.producer(addend, position, {"add"})
        if earlier and addends_of(flow[earlier]) and not flow.is_needed(addend, ignoring=[earlier, position]):
            total = flow.result(position)
            own_sum = call(add_up, add.origin, creates=[total], terms=list(addends), result=total)
            flow.merge([position], position, own_sum)
            return


RULE = KernelRule({"add"}, _fold_or_start_sum, reverse=True)
RULE_BEFORE_INDUCTOR = KernelRule({"add"}, _fold_unless_inductor_fuses, reverse=True)
