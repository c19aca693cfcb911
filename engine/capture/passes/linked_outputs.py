"""Gives a call's outputs their history, also where one is computed from another, as a loss is from the logits.

    eager      sources ◀─ … ◀─ logits ◀─ … ◀─ loss
    replayed   sources ◀─ one node ◀─┬─ logits ◀┐
                                     └────────── link ◀─ loss

A link usually passes its gradient to the one node, and nothing to the logits. But the script may ask for the logits'
own gradient at any step, with a hook, `retain_grad` or `autograd.grad`. The forward pass is then computed again, and
the link and the node each differentiate their part of it.

If an output is a view of another, its link returns a real view. So autograd itself handles a change in place to either.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...device.torch_private import backward_has_inputs, live_gradient_hooks, set_view_kind, view_base, view_kind
from ...errors import GraphBreak
from .autograd_graph import BackwardPass, Gradients, OutputUses, behind_one_node

INNER_GRADIENT = GraphBreak("the script takes the gradient of one of its outputs, from which another is computed")


class OutputView(NamedTuple):
    base: int  # The index of the output that it is a view of.
    kind: Any


def views_among(outputs: Sequence[Tensor]) -> dict[int, OutputView]:
    """Return, by their indices, the outputs that are views of another, with the same type of elements."""
    indices = {id(output): index for index, output in enumerate(outputs)}
    views = {}
    for index, output in enumerate(outputs):
        base = view_base(output)
        if id(base) in indices and _element_type(outputs[indices[id(base)]]) == _element_type(output):
            views[index] = OutputView(indices[id(base)], view_kind(output))
    return views


def _element_type(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


class CuttableBackwardPass(BackwardPass, Protocol):
    def backward_to_outputs(self, output_gradients: Gradients, edges: Sequence[int] | None) -> Gradients:
        """Differentiate the graph as cut at its outputs, along these edges or else along the call's own."""


class GradientRequests:
    """Tells a backward pass whether the script wants the gradient of any of some tensors. It keeps none alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(map(weakref.ref, tensors))
        self._hooks = list(map(live_gradient_hooks, tensors))

    def __bool__(self) -> bool:
        if not self._tensors:
            return False
        alive = (tensor for reference in self._tensors if (tensor := reference()) is not None)
        return backward_has_inputs() or any(self._hooks) or any(tensor.retains_grad for tensor in alive)


class _LinkedCall:
    def __init__(self, backward_pass: CuttableBackwardPass, output_count: int) -> None:
        self.requests = GradientRequests(())
        self._backward_pass = backward_pass
        self._output_count = output_count
        self._is_cut = False

    def backward(self, output_gradients: Gradients) -> Gradients:
        if self._is_cut:
            return self._backward_pass.backward_to_outputs(output_gradients, None)
        return self._backward_pass.backward(output_gradients)

    def gradients_of_uses(self, index: int, gradient: Tensor | None, used: Sequence[int]) -> Gradients:
        """Return what the gradient of one output adds to those of the outputs that it uses."""
        self._is_cut = self._is_cut or bool(self.requests)
        if gradient is None or not self._is_cut:
            return [None] * len(used)
        given = [gradient if number == index else None for number in range(self._output_count)]
        return self._backward_pass.backward_to_outputs(given, [-1 - number for number in used])


class _OutputLink(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: tuple[_LinkedCall, int, Sequence[int]], bases: list[Tensor], output: Tensor, *_used: Tensor
    ) -> Tensor:
        """`bases` holds the output's base, if that is an output too."""
        ctx.link = link
        ctx.set_materialize_grads(False)
        return bases[0].as_strided(output.shape, output.stride(), output.storage_offset()) if bases else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call, index, used = ctx.link
        return None, None, gradient, *call.gradients_of_uses(index, gradient, used)


def with_history(
    outputs: list[Tensor],
    uses: OutputUses,
    views: Mapping[int, OutputView],
    edges: Sequence[Tensor],
    backward_pass: CuttableBackwardPass,
) -> Sequence[Tensor]:
    """Return the outputs with a history that leads to the tensors in `edges`, and to each other as `uses` says."""
    if not uses:
        return behind_one_node(outputs, edges, backward_pass)
    call = _LinkedCall(backward_pass, len(outputs))
    attached = list(behind_one_node(outputs, edges, call))
    for index, used in uses:
        bases = [attached[views[index].base]] if index in views else []
        inputs = attached[index], *(attached[other] for other in used)
        attached[index] = _OutputLink.apply((call, index, used), bases, *inputs)
        if bases:
            set_view_kind(attached[index], views[index].kind)
    call.requests = GradientRequests([attached[index] for index in {other for _, used in uses for other in used}])
    return attached
