"""Concatenation without copies: branches write straight into their channels, and the backward pass reads them there."""

from dataclasses import replace

import torch

from ...tape.tape import Operation, View, map_leaves
from ..flow import Flow, Position
from ..layouts import are_channel_rows, is_channel_slice
from ..rule import KernelRule, call
from .batch_norm import batch_norm, batch_norm_backward
from .biases import sum_rows
from .sums import add_up

_EMPTY = torch.ops.aten.empty_strided.default
_SUPPORT_ANY_ROW_STRIDE = (batch_norm, batch_norm_backward, sum_rows, add_up, _EMPTY)


def _concatenate_in_place(flow: Flow, position: Position) -> None:
    """Redirect each input's users to its slice of the result, and copy only the inputs where that is not possible.

    The result is allocated before the first branch that writes into it. `allocate_late` then finds a better place.
    """
    cat = flow[position]
    inputs, result = cat.args[0], cat.results[0]
    if not result or not cat.allocates or not are_channel_rows(result) or cat.argument("dim") % len(result.sizes) != 1:
        return
    if flow.writers(result) != [position]:
        return
    if not all(are_channel_rows(view) and view.dtype == result.dtype for view in inputs):
        return
    in_place = [view for view in inputs if inputs.count(view) == 1 and can_be_written_in_place(flow, view, position)]
    if not in_place:
        return

    first_use = min(flow.users(view)[0] for view in in_place)
    copies = []
    first_channel = 0
    for view in inputs:
        target = result.narrow(1, first_channel, view.sizes[1])
        first_channel += view.sizes[1]
        if view in in_place:
            _redirect_users(flow, view, target, position)
        else:
            copy = call(add_up, cat.origin, creates=[], terms=[view], result=target)
            copies.append(replace(copy, results=(target,)))
    flow.put(position, *copies)

    options = {"dtype": result.dtype, "device": flow.device}
    allocation = Operation(_EMPTY, (result.sizes, result.strides), options, (result,), (result.buffer,), cat.origin)
    if first_use in flow:
        flow.put(first_use, allocation, flow[first_use])
    else:
        flow.put(first_use, allocation)


def can_be_written_in_place(flow: Flow, cat_input: View, cat: Position) -> bool:
    """Return whether only Lanework's kernels use this input, whole or by channels, and none writes to it afterwards."""
    if flow.outlives_step(cat_input) or not flow.fills_buffer(cat_input) or flow.writers(cat_input)[-1] > cat:
        return False
    for user in flow.users(cat_input):
        views = [view for view in flow[user].views() if view.buffer == cat_input.buffer]
        if user == cat:
            supported = all(view == cat_input for view in views)
        else:
            takes_slices = flow[user].operator in _SUPPORT_ANY_ROW_STRIDE
            supported = takes_slices and all(is_channel_slice(view, cat_input) for view in views)
        if not supported:
            return False
    return True


def _redirect_users(flow: Flow, cat_input: View, target: View, cat: Position) -> None:
    """Make every user of `cat_input`, except the concatenation, use `target` instead."""

    def redirect(view: View) -> View:
        return target.narrow(1, view.offset, view.sizes[1]) if view.buffer == cat_input.buffer else view

    for user in flow.users(cat_input):
        operation = flow[user]
        if operation.operator == _EMPTY:  # The input is itself a concatenation, which needs no buffer now.
            flow.remove(user)
        elif user != cat:
            redirected = replace(
                operation,
                args=map_leaves(operation.args, View, redirect),
                results=map_leaves(operation.results, View, redirect),
                allocates=tuple(buffer for buffer in operation.allocates if buffer != cat_input.buffer),
                creates=tuple(view for view in operation.creates if view.buffer != cat_input.buffer),
            )
            flow.put(user, redirected)


RULE = KernelRule({"cat"}, _concatenate_in_place)
