"""Takes apart what a module returns, so that a replay can build the same objects around its own tensors.

Besides nested containers, a module may return objects that it has made, such as a dataclass, a distribution or a cache
of keys and values. A plain Python object is built again from its class and its attributes.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..device.torch_private import register_pytree_node, tree_flatten, tree_unflatten
from .arguments import is_mutable
from .templates import VALUE_TYPES, ArgumentContainer, ByIdentity

_NEVER_NEW = (type, ModuleType, BuiltinFunctionType, nn.Parameter)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


@dataclass(frozen=True)
class _Constant:
    """A pytree without leaves. Building it gives the value itself."""

    value: object


@dataclass(frozen=True)
class _NewObject:
    """A pytree of an object's attributes. Building it gives a new object of the class."""

    cls: type
    attributes: dict[str, Any]


def _build_constant(_: Any, value: Any) -> Any:
    return value.value if isinstance(value, ByIdentity) else value


def _build_object(values: Any, context: tuple[type, tuple[str, ...]]) -> Any:
    cls, names = context
    instance: Any = object.__new__(cls)
    vars(instance).update(zip(names, values, strict=True))
    return instance


register_pytree_node(_Constant, lambda item: ([], item.value), _build_constant)
register_pytree_node(
    _NewObject, lambda item: (list(item.attributes.values()), (item.cls, tuple(item.attributes))), _build_object
)


class _Flattened:
    """A pytree that is already flattened. It stands for a container whose class would reject other leaves."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self.leaves = leaves
        self.structure = structure


register_pytree_node(_Flattened, lambda item: (item.leaves, item.structure), tree_unflatten)


def as_pytree(result: Any, existing: Container[int], containers: Sequence[object]) -> Any:
    """Return the result as a pytree whose leaves are tensors, and those objects that cannot be built again.

    `existing` has the ids of the objects that the call did not make. They are returned as they are. `containers` are
    those among the call's arguments.
    """
    seen: set[int] = set()
    indices = {id(container): index for index, container in enumerate(containers) if is_mutable(container)}

    def convert(value: Any) -> Any:
        if id(value) in indices:
            return ArgumentContainer(indices[id(value)])
        if isinstance(value, (*VALUE_TYPES, torch.Size)):
            return _Constant(value)
        if isinstance(value, _NEVER_NEW) or id(value) in existing:
            return _Constant(ByIdentity(value))
        if isinstance(value, Tensor):
            return value
        identity = id(value)  # The function outlives `tree_flatten` in a cycle, so it must not hold the value.
        leaves, structure = tree_flatten(value, lambda item: id(item) != identity)
        if not structure.is_leaf():
            return _Flattened(list(map(convert, leaves)), structure)
        if id(value) in seen or not _is_plain_object(value):
            return value
        seen.add(id(value))
        return _NewObject(type(value), {name: convert(item) for name, item in vars(value).items()})

    return convert(result)


def objects_in(result: Any) -> Iterator[object]:
    """Yield a result, and all that it holds in containers and in the attributes of plain objects."""
    seen: dict[int, object] = {}
    waiting = [result]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (*VALUE_TYPES, *_NEVER_NEW, nn.Module)):
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict):
            waiting += dict.values(value)
        elif isinstance(value, list | tuple):
            waiting += value
        elif _is_plain_object(value):
            waiting += vars(value).values()


def _is_plain_object(value: object) -> bool:
    """Return whether all of an object's state is in its `__dict__`."""
    cls = type(value)
    if isinstance(value, Tensor | FunctionType | nn.Module) or not cls.__dictoffset__ or hasattr(cls, "__del__"):
        return False
    bases = cls.__mro__[:-1]
    is_in_python = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in bases)
    return is_in_python and cls.__new__ is object.__new__
