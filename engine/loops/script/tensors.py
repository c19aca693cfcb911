"""The tensors among a module's arguments or results."""

from typing import Any

from torch import Tensor

from ...device.torch_private import tree_flatten
from ...runs.run import Shape


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def shapes_in(value: Any) -> tuple[Shape, ...]:
    """Return the shapes of the tensors, other than scalars and nested tensors."""
    return tuple(tuple(tensor.shape) for tensor in tensors_in(value) if tensor.dim() and not tensor.is_nested)
