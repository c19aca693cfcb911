"""Replace both passes of a GroupNorm that an activation follows, as in a diffusion model's blocks.

    forward     convolution's bias ─ add ─ casts and copies ─ GroupNorm ─ activation ─ cast
    backward    casts and copies ─ activation's backward ─ copies ─ GroupNorm's backward ─ cast ─ add

Only the GroupNorm and the activation must be there. The first add is of a value that is the same at every pixel, such
as a time step's embedding, and the last is of a residual connection's gradient.
"""

from dataclasses import dataclass, replace

import torch

from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import are_channel_rows, is_downcast, is_per_channel, is_upcast
from ..rule import KernelRule, call
from .activations import Activation, match_activation, match_activation_backward
from .biases import sum_partial
from .group_norm import group_norm, group_norm_backward
from .sums import addends_of

_aten = torch.ops.aten
_MAX_SAMPLES = 2**14  # Each has programs of its own along an axis of the grid that is limited to 65,535.
_MAX_GROUP_CHANNELS = 256


@dataclass(frozen=True)
class _Pass:
    """The operations of one pass, in order, with the images that they start from and those that they end with."""

    members: tuple[Position, ...]
    source: View
    result: View

    def extended_back(self, member: Position, source: View) -> "_Pass":
        return replace(self, members=(member, *self.members), source=source)

    def extended(self, member: Position, result: View) -> "_Pass":
        return replace(self, members=(*self.members, member), result=result)


def _with_earlier_copies(flow: Flow, found: _Pass, other_readers: tuple[Position, ...] = ()) -> _Pass:
    """Extend a pass back over the copies and casts to fp32 that nothing else reads."""
    while copy := flow.producer(found.source, found.members[0], {"clone", "_to_copy"}):
        source = flow[copy].args[0]
        is_exact = flow.kind(copy) == "clone" or is_upcast(flow[copy])
        is_needed = flow.is_needed(found.source, ignoring=[copy, *found.members, *other_readers])
        if not is_exact or not are_channel_rows(source) or is_needed:
            break
        found = found.extended_back(copy, source)
    return found


def _sole_reader(flow: Flow, found: _Pass, other_readers: tuple[Position, ...] = ()) -> Position | None:
    readers = [user for user in flow.users(found.result) if user not in (*found.members, *other_readers)]
    return readers[0] if len(readers) == 1 and not flow.outlives_step(found.result) else None


def _with_downcast(flow: Flow, found: _Pass, other_readers: tuple[Position, ...] = ()) -> _Pass:
    cast = _sole_reader(flow, found, other_readers)
    if cast and flow.kind(cast) and is_downcast(flow[cast]) and flow[cast].args[0] == found.result:
        return found.extended(cast, flow.result(cast))
    return found


def _with_add(flow: Flow, backward: _Pass) -> tuple[_Pass, View | None]:
    """Extend the backward pass over an add of another gradient, and return that gradient too."""
    add = _sole_reader(flow, backward)
    addends = addends_of(flow[add]) if add and flow.kind(add) == "add" else None
    if not add or not addends or list(addends).count(backward.result) != 1:
        return backward, None
    other = next(view for view in addends if view != backward.result)
    extended = backward.extended(add, flow.result(add))
    is_apart = other.buffer != backward.result.buffer and flow.can_move(extended.members, add)
    return (extended, other) if is_apart else (backward, None)


def _with_shift(flow: Flow, forward: _Pass, backward: _Pass) -> tuple[_Pass, list[View]]:
    """Extend the forward pass back over an add of a value for each sample and channel, and return any such value."""
    add = flow.producer(forward.source, forward.members[0], {"add"})
    if not add or flow[add].operator != _aten.add.Tensor or flow[add].kwargs:
        return forward, []
    if flow.is_needed(forward.source, ignoring=[add, *forward.members, *backward.members]):
        return forward, []
    images, shift = flow[add].args
    if not isinstance(shift, View) or not are_channel_rows(forward.source, images) or shift.dtype != images.dtype:
        return forward, []
    samples, channels = images.sizes[:2]
    if shift.sizes not in ((samples, channels, 1, 1), (1, channels, 1, 1)) or shift.strides[1] != 1 or shift.negative:
        return forward, []
    return forward.extended_back(add, images), [shift]


def _take_convolution_bias(flow: Flow, forward: _Pass, backward: _Pass) -> list[View]:
    """If only the GroupNorm reads a convolution's result, remove the bias from that convolution and return it."""
    position = flow.producer(forward.source, forward.members[0], {"convolution"})
    if not position or flow.is_needed(forward.source, [position, *forward.members, *backward.members]):
        return []
    convolution = flow[position]
    bias = convolution.argument("bias")
    if not is_per_channel(bias, forward.source, forward.source.dtype):
        return []
    if not flow.unchanged(bias, position, forward.members[-1]):
        return []
    flow.put(position, replace(convolution, args=(*convolution.args[:2], None, *convolution.args[3:])))
    return [bias]


def _is_supported(norm: Operation, backward: Operation) -> bool:
    images, weight, bias, samples, channels, _, groups, _ = norm.args
    normalised, mean, rstd = norm.results
    return (
        backward.args[1:5] == (images, mean, rstd, weight)
        and len(images.sizes) == 4
        and are_channel_rows(images, normalised, backward.args[0], backward.results[0])
        and all(is_per_channel(vector, images) for vector in (weight, bias))
        and bool(backward.results[1]) == bool(backward.results[2])
        and samples <= _MAX_SAMPLES
        and channels // groups <= _MAX_GROUP_CHANNELS
    )


def _match_passes(flow: Flow, norm: Position, norm_backward: Position) -> tuple[_Pass, _Pass, Activation] | None:
    normalised = flow.result(norm)
    reader = next(flow.readers(normalised, norm), None)
    activation = match_activation(flow, reader, normalised) if reader else None
    backward = _Pass((norm_backward,), flow[norm_backward].args[0], flow.result(norm_backward))
    backward = _with_earlier_copies(flow, backward)
    derivative = match_activation_backward(flow, backward.source, backward.members[0])
    if not activation or not derivative or derivative.function != activation.function:
        return None
    if derivative.saved != (activation.result if activation.function == "relu" else normalised):
        return None
    backward = _with_earlier_copies(flow, backward.extended_back(derivative.position, derivative.grad_output))
    forward = _Pass((norm, activation.position), flow[norm].args[0], activation.result)
    forward = _with_downcast(flow, _with_earlier_copies(flow, forward, backward.members), backward.members)
    return forward, _with_downcast(flow, backward), activation.function


def _can_replace(flow: Flow, forward: _Pass, backward: _Pass, parameter_gradients: list[View]) -> bool:
    """Return whether nothing else needs what the kernels do not store, and each pass can run at its last member."""
    members = (*forward.members, *backward.members)
    stored = {view.buffer for view in (forward.result, backward.result, *parameter_gradients)}
    dropped = [view for member in members for view in flow[member].results if view and view.buffer not in stored]
    norm = next(flow[member] for member in forward.members if flow.kind(member) == "native_group_norm")
    return (
        not any(flow.is_needed(view, ignoring=members) for view in dropped)
        and all(flow.can_move(found.members, found.members[-1]) for found in (forward, backward))
        and all(flow.unchanged(view, members[0], members[-1]) for view in (forward.source, *norm.args[1:3]))
        and all(writer in members for writer in flow.writers(forward.result))
    )


def _replace_group_norm(flow: Flow, position: Position) -> None:
    norm_backward = flow[position]
    at = flow.producer(norm_backward.argument("mean"), position, {"native_group_norm"})
    if not at or not _is_supported(flow[at], norm_backward) or not (matched := _match_passes(flow, at, position)):
        return
    norm, (forward, backward, activation) = flow[at], matched
    forward, shifts = _with_shift(flow, forward, backward)
    backward, addend = _with_add(flow, backward)
    parameter_gradients = list(filter(None, norm_backward.results[1:]))
    if not _can_replace(flow, forward, backward, parameter_gradients):
        return
    shifts += _take_convolution_bias(flow, forward, backward)

    _, weight, bias, samples, channels, _, groups, eps = norm.args
    statistics, terms = flow.new_matrix(2 * samples, channels), flow.new_matrix(2 * samples, channels)
    shared = {"source": forward.source, "statistics": statistics, "weight": weight, "bias": bias, "groups": groups}
    for member in (*forward.members, *backward.members):
        flow.remove(member)
    flow.put(
        forward.members[-1],
        call(
            group_norm,
            norm.origin,
            creates=[forward.result, statistics],
            shifts=shifts,
            eps=eps,
            activation=activation,
            result=forward.result,
            **shared,
        ),
    )
    operations = [
        call(
            group_norm_backward,
            norm_backward.origin,
            creates=[backward.result, terms],
            gradient=backward.source,
            activation=activation,
            addend=addend,
            result=backward.result,
            terms=terms,
            **shared,
        )
    ]
    if parameter_gradients:
        origin = norm_backward.origin
        operations.append(
            call(sum_partial, origin, parameter_gradients, partial_sums=terms, results=parameter_gradients)
        )
    flow.put(backward.members[-1], *operations)


RULE = KernelRule({"native_group_norm_backward"}, _replace_group_norm)
