"""Python values that a recorded call made, in a form from which each replay builds its own."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from ..device.torch_private import TreeSpec, tree_flatten, tree_unflatten
from .guards.guard_set import PLAIN

VALUE_TYPES = (*PLAIN, Enum)  # Immutable, and compared by value.


class ByIdentity:
    """Wraps an object to compare it with `is`. On tensors, `==` would compare the values."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


@dataclass(frozen=True)
class ArgumentContainer:
    """A placeholder for one of the call's own containers, such as a batch that a module adds to and returns."""

    index: int


@dataclass(frozen=True)
class Template:
    """Nested lists, tuples and dictionaries, with a placeholder for each tensor. Other objects are kept as they are."""

    leaves: tuple[Any, ...]
    structure: TreeSpec

    @classmethod
    def of(
        cls, value: Any, placeholder_for: Callable[[Tensor], object], is_kept: Callable[[Any], bool] | None = None
    ) -> "Template":
        """`is_kept` picks the containers that are not to be built anew."""

        def convert(leaf: Any) -> object:
            if isinstance(leaf, ArgumentContainer):
                return leaf
            return placeholder_for(leaf) if isinstance(leaf, Tensor) else comparable(leaf)

        leaves, structure = tree_flatten(value, is_kept)
        return cls(tuple(map(convert, leaves)), structure)

    def build(self, tensor_for: Callable[[Any], Tensor]) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, ByIdentity):
                return leaf.value
            return leaf if isinstance(leaf, VALUE_TYPES) else tensor_for(leaf)

        return tree_unflatten(list(map(convert, self.leaves)), self.structure)


def comparable(value: object) -> object:
    """Return the value itself if `==` tells whether a step could use one for the other, and else a ByIdentity."""
    return value if isinstance(value, VALUE_TYPES) else ByIdentity(value)


def plain_tensor(tensor: Tensor) -> Tensor:
    """Return a view of the tensor on which no subclass's `__torch_function__` runs."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
