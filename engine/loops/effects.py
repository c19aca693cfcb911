"""What a call leaves behind in Python, in a form that a replay can leave again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..capture.guards.builder import StoredTensor
from ..capture.guards.guard_set import PLAIN
from ..device.torch_private import TreeSpec, tree_flatten, tree_unflatten
from ..errors import GraphBreak
from ..tape.tape import Key, Tensors
from .arguments import Arguments, filled, is_mutable, items_of


@dataclass(frozen=True)
class _Given:
    """Stands for one of the call's own tensor arguments."""

    place: int


@dataclass(frozen=True)
class Effects:
    """Its result, the containers among its arguments that it changed, their tensors' gradients, and its stashes."""

    leaves: tuple[Any, ...]  # With a Key in the place of each tensor that the call made.
    structure: TreeSpec
    stashes: tuple[StoredTensor, ...]

    def apply(self, arguments: Arguments, tensor_for: Callable[[Key], Tensor]) -> Any:
        """Gives the result. Tensors are copied, since the next replay writes to the same memory."""

        def value_of(leaf: Any) -> Any:
            if isinstance(leaf, _Given):
                return arguments.tensors[leaf.place]
            return tensor_for(leaf).detach().clone() if isinstance(leaf, Key) else leaf

        result, containers, gradients, stashed = tree_unflatten(list(map(value_of, self.leaves)), self.structure)
        for place, items in containers.items():
            filled(arguments.containers[place], items)
        for place, gradient in gradients.items():
            tensor = arguments.tensors[place].requires_grad_()
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        for stash, value in zip(self.stashes, stashed, strict=True):
            stash.holder[stash.name] = value
        return result


class EffectsWatch:
    """Made before the call, on the arguments that it really gets."""

    def __init__(self, passed: Arguments, given: Arguments) -> None:
        self._passed, self._given = passed, given
        self._items = [items_of(container) or {} for container in passed.containers]
        self._layouts = [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in passed.tensors]
        self.graph_breaks: list[GraphBreak] = []

    def after(self, result: Any, stashes: Sequence[StoredTensor]) -> tuple[Effects, Tensors]:
        """Also gives the tensors that the call made, by their keys."""
        passed = self._passed
        if self._layouts != [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in passed.tensors]:
            self.graph_breaks.append(
                GraphBreak("it changes an argument's shape in place, as unsqueeze_ does. Make a new view")
            )
        if strange := [x for x in tree_flatten(result)[0] if not isinstance(x, Tensor | int | str | None)]:
            self.graph_breaks.append(
                GraphBreak(f"it returns a {type(strange[0]).__name__}, which a replay would freeze. Return tensors")
            )
        containers = {
            place: now
            for place, (container, before) in enumerate(zip(passed.containers, self._items, strict=True))
            if is_mutable(container) and _identities(now := items_of(container) or {}) != _identities(before)
        }
        if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in tree_flatten(containers)[0]):
            self.graph_breaks.append(
                GraphBreak("it changes an argument that holds other objects than tensors and numbers")
            )
        gradients = {place: tensor.grad for place, tensor in enumerate(passed.tensors) if tensor.requires_grad}
        leaves, structure = tree_flatten((result, containers, gradients, [one.holder[one.name] for one in stashes]))
        pairs = enumerate(zip(passed.tensors, self._given.tensors, strict=True))
        places = {id(ours): _Given(place) for place, (ours, theirs) in pairs if ours.device == theirs.device}
        made: Tensors = {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[at] = places.get(id(leaf), Key("result", str(at)))
                made |= {leaves[at]: leaf} if isinstance(leaves[at], Key) else {}
        return Effects(tuple(leaves), structure, tuple(stashes)), made


def _identities(items: Mapping[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in items.items()]
