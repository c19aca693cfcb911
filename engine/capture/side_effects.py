"""What a call leaves behind in Python, in a form that a replay can reproduce."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..device.torch_private import TreeSpec, tree_flatten, tree_unflatten
from ..errors import GraphBreak
from ..tape.tape import LOSS_KEY, Key, Tensors
from .arguments import Arguments, is_mutable, items_of, set_items
from .guards.builder import StoredTensor
from .guards.guard_set import PLAIN


@dataclass(frozen=True)
class _ArgumentTensor:
    """A placeholder for one of the call's own tensor arguments."""

    index: int


@dataclass(frozen=True)
class SideEffects:
    """A call's return value, its changes to its arguments and their gradients, and the tensors that it stores."""

    leaves: tuple[Any, ...]  # Those four things, flattened, with a Key in place of each tensor that the call made.
    structure: TreeSpec
    stored: tuple[StoredTensor, ...]

    def apply(self, arguments: Arguments, tensor_for: Callable[[Key], Tensor]) -> Any:
        """Reproduce the side effects, and return the call's result.

        Tensors are cloned, because the next replay writes to the same memory.
        """

        def value_of(leaf: Any) -> Any:
            if isinstance(leaf, _ArgumentTensor):
                return arguments.tensors[leaf.index]
            return tensor_for(leaf).detach().clone() if isinstance(leaf, Key) else leaf

        result, containers, gradients, stored_values = tree_unflatten(list(map(value_of, self.leaves)), self.structure)
        for index, items in containers.items():
            set_items(arguments.containers[index], items)
        for index, gradient in gradients.items():
            tensor = arguments.tensors[index].requires_grad_()
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        for place, value in zip(self.stored, stored_values, strict=True):
            place.holder[place.name] = value
        return result


class SideEffectTracker:
    """Finds a call's side effects, by comparing its arguments before and after it."""

    def __init__(self, passed: Arguments, original: Arguments) -> None:
        """`passed` is what the recorded call gets: a copy of the caller's `original` arguments, on static buffers."""
        self._passed = passed
        self._original = original
        self._items_before = [items_of(container) or {} for container in passed.containers]
        self._layouts_before = self._layouts()
        self.graph_breaks: list[GraphBreak] = []

    def finish(self, result: Any, stored: Sequence[StoredTensor]) -> tuple[SideEffects, Tensors]:
        """Return the side effects, and the tensors in them that the call made. The first scalar counts as the loss."""
        containers = self._changed_containers()
        self._find_graph_breaks(result, containers)
        gradients = {index: tensor.grad for index, tensor in enumerate(self._passed.tensors) if tensor.requires_grad}
        stored_values = [place.holder[place.name] for place in stored]
        leaves, structure = tree_flatten((result, containers, gradients, stored_values))
        placeholders = {
            id(passed): _ArgumentTensor(index)
            for index, (passed, original) in enumerate(zip(self._passed.tensors, self._original.tensors, strict=True))
            if passed.device == original.device
        }
        loss = loss_in(result)
        made: Tensors = {}
        for position, leaf in enumerate(leaves):
            if id(leaf) in placeholders:
                leaves[position] = placeholders[id(leaf)]
            elif isinstance(leaf, Tensor):
                key = LOSS_KEY if leaf is loss else Key("result", str(position))
                leaves[position] = key
                made[key] = leaf
        return SideEffects(tuple(leaves), structure, tuple(stored)), made

    def _layouts(self) -> list[tuple[object, ...]]:
        return [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in self._passed.tensors]

    def _changed_containers(self) -> dict[int, dict[Any, Any]]:
        changed = {}
        for index, (container, before) in enumerate(zip(self._passed.containers, self._items_before, strict=True)):
            items = items_of(container) or {}
            if is_mutable(container) and _identities(items) != _identities(before):
                changed[index] = items
        return changed

    def _find_graph_breaks(self, result: Any, containers: dict[int, dict[Any, Any]]) -> None:
        causes = []
        if self._layouts() != self._layouts_before:
            causes.append("it changes an argument's shape in place, as unsqueeze_ does. Make a new view")
        unsupported = [leaf for leaf in tree_flatten(result)[0] if not isinstance(leaf, Tensor | int | str | None)]
        if unsupported:
            causes.append(f"it returns a {type(unsupported[0]).__name__}, which a replay would freeze. Return tensors")
        if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in tree_flatten(containers)[0]):
            causes.append("it changes an argument that holds other objects than tensors and numbers")
        self.graph_breaks += map(GraphBreak, causes)


def loss_in(result: Any) -> Tensor | None:
    """Return the first floating-point scalar tensor in a call's result."""
    for leaf in tree_flatten(result)[0]:
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() == 0:
            return leaf
    return None


def _identities(items: Mapping[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in items.items()]
