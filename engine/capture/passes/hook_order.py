"""Makes the hooks of a replayed module's parameters run in eager's order.

One node gives all parameters their gradients at once, and autograd then takes them in no useful order. But of the nodes
that are ready, it runs the newest first. So if there are hooks, each edge gets an alias, made in reverse order:

    last layer's weight  ◀─ alias, made last  ◀─┬─ one node
    first layer's weight ◀─ alias, made first ◀─┘
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ...device.torch_private import set_autograd_number, tensor_hooks
from ..specialization import Specialization
from .autocast_region import AutocastRegion
from .forward import sources_of

_LEAF_NUMBER = 2**64 - 1  # What autograd gives every leaf's node, so that it runs as soon as it can.


class HookOrder:
    """Notes the order in which the next real backward pass reaches a call's leaves, if any of them has a hook."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self._order: dict[int, None] = {}  # An ordered set of the sources' indices.
        self._watching = ExitStack()
        self._nodes = []  # A leaf holds its node only weakly.
        leaves = {index: source for index, source in enumerate(sources) if source.is_leaf and source.requires_grad}
        if not any(any(tensor_hooks(leaf)) for leaf in leaves.values()):
            return
        for index, leaf in leaves.items():
            self._nodes.append(get_gradient_edge(leaf).node)
            # Only a tensor's hooks run under `autograd.grad`, but giving a tensor its first would fail a guard.
            register = leaf.register_hook if tensor_hooks(leaf)[0] else self._nodes[-1].register_prehook
            self._watching.enter_context(register(partial(self._note, index)))

    @property
    def is_awaited(self) -> bool:
        return bool(self._nodes) and not self._order

    def finish(self) -> tuple[int, ...]:
        """Stop watching, and return the sources' indices in order. There are none if no leaf has a hook."""
        self._watching.close()
        self._nodes = []
        return tuple(self._order)

    def _note(self, index: int, _gradients: object) -> None:
        self._order[index] = None


class EdgeTargets:
    """Gives the tensors that the edges of a call's one node lead to."""

    def __init__(self, specialization: Specialization, edges: Sequence[int], hook_order: Sequence[int]) -> None:
        """Each of `edges` is an index in `sources_of`, or beyond that in the specialization's `shared_casts`."""
        self._edges = edges
        self._parameters = sources_of(specialization, ())
        self._cast_weights = specialization.shared_casts
        self._hook_order = hook_order

    def __call__(self, arguments: Sequence[Tensor], region: AutocastRegion) -> list[Tensor]:
        sources = [*arguments, *self._parameters]
        if self._hook_order:
            return self._in_hook_order(sources, region)
        if self._cast_weights:
            sources += region.casts_of(self._cast_weights)
        return list(map(sources.__getitem__, self._edges))

    def _in_hook_order(self, sources: list[Tensor], region: AutocastRegion) -> list[Tensor]:
        ranks = {id(sources[index]): rank for rank, index in enumerate(self._hook_order)}
        targets = list(map([*sources, *self._cast_weights].__getitem__, self._edges))
        order = sorted((ranks.get(id(target), len(ranks)), position) for position, target in enumerate(targets))
        for _, position in reversed(order):
            target = targets[position]
            if self._edges[position] >= len(sources):
                (targets[position],) = region.casts_of([target])
            elif target.is_leaf:
                targets[position] = target[...]
        return targets


class LateHooks:
    """Orders hooks that the script registers between the passes, when it is too late for aliases."""

    def __init__(self, specialization: Specialization, arguments: Sequence[Tensor]) -> None:
        """Make it when the forward pass ends."""
        self._specialization = specialization
        self._arguments = arguments
        self._hook_counter = RemovableHandle.next_id  # PyTorch increments it for every hook that is registered.

    def put_in_order(self, hook_order: Sequence[int], arrival_order: Sequence[int]) -> None:
        """Call it in the backward pass. Unless there are aliases, it numbers the leaves' own nodes in this order."""
        if hook_order or self._hook_counter == RemovableHandle.next_id:
            return
        sources = sources_of(self._specialization, self._arguments)
        ranks = {index: rank for rank, index in enumerate(arrival_order) if index < len(sources)}  # The last counts.
        leaves = {index: sources[index] for index in ranks if sources[index].is_leaf and sources[index].requires_grad}
        if any(any(tensor_hooks(leaf)) for leaf in leaves.values()):
            for index, leaf in leaves.items():
                set_autograd_number(get_gradient_edge(leaf).node, _LEAF_NUMBER - ranks[index])
