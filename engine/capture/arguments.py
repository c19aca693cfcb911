"""A call's arguments, split into their tensors and an input signature that a replay must match."""

import copy
import inspect
from collections import deque
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..device.torch_private import tree_flatten, tree_unflatten
from ..errors import GraphBreak, UnreplayableError
from .guards.guard_set import PLAIN

ArgumentPath = tuple[object, ...]  # The indices, keys and field names that lead from (args, kwargs) to a value.
InputSignature = dict[ArgumentPath, object]

_COMPARED_BY_IDENTITY = (nn.Module, nn.Parameter, Optimizer, LRScheduler, torch.Generator)


class _FieldName(str):
    """A dataclass field in a path. Unlike a dictionary key, the step cannot read a field without naming it."""


class _TensorDescription(tuple[object, ...]):
    """A tensor's entry in the input signature."""


class _ByIdentity:
    """Wraps a parameter in the input signature, as `==` on tensors would compare their values."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.tensors: list[Tensor] = []  # Each tensor once, followed by its `.grad` if it has one.
        self.containers: list[Any] = []
        self.objects: dict[str, Any] = {}  # Modules, optimizers and functions, by label. Guards follow these.
        self._signature: InputSignature = {}
        self._unsupported: dict[ArgumentPath, object] = {}
        self._visit((), (args, kwargs))

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)

    def signature(self, used_names: Container[str], *, strict: bool = True) -> InputSignature:
        """Return the input signature, without the dataclass fields that the step's code never names.

        If `strict`, raise UnreplayableError for any other value that is neither a tensor nor a plain Python value.
        """

        def may_be_read(path: ArgumentPath) -> bool:
            return all(part in used_names for part in path if isinstance(part, _FieldName))

        for path, value in self._unsupported.items():
            if strict and may_be_read(path):
                cause = f"an argument is a {type(value).__name__}, whose contents a replay cannot follow"
                advice = "Pass tensors, in tuples, lists, dictionaries or dataclasses"
                raise UnreplayableError([GraphBreak(f"{cause}. {advice}")])
        return {
            path: entry
            for path, entry in self._signature.items()
            if isinstance(entry, _TensorDescription) or may_be_read(path)
        }

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """Return a copy of the arguments, in new containers, with `tensors` in place of their own."""
        replacements = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}

        def rebuild(value: Any) -> Any:
            items = items_of(value)
            if items is None:
                return replacements.get(id(value), value)
            items = {key: rebuild(item) for key, item in items.items()}
            if isinstance(value, tuple):
                return getattr(type(value), "_make", type(value))(items.values())
            if is_mutable(value):
                return set_items(copy.copy(value), items)
            if isinstance(value, Mapping):
                return items
            return tree_unflatten(items.values(), tree_flatten(value)[1])

        return Arguments(*rebuild((self.args, self.kwargs)))

    def share_memory(self) -> bool:
        """Return whether two of the tensors are views of the same storage."""
        addresses = [tensor.untyped_storage().data_ptr() for tensor in self.tensors if tensor.numel()]
        return len(set(addresses)) < len(addresses)

    def _visit(self, path: ArgumentPath, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._signature[path] = _TensorDescription(self._describe(value))
        elif isinstance(value, _COMPARED_BY_IDENTITY) or (callable(value) and inspect.isroutine(value)):
            self._signature[path] = _ByIdentity(value) if isinstance(value, Tensor) else value
            self.objects[f"argument {len(self.objects) + 1}"] = value
        elif isinstance(value, PLAIN):
            self._signature[path] = type(value), value
        elif (items := items_of(value)) is None:
            self._unsupported[path] = value
        else:
            self._signature[path] = type(value), tuple(items)
            self.containers.append(value)
            for key, item in items.items():
                self._visit((*path, key), item)

    def _describe(self, tensor: Tensor) -> Iterator[object]:
        if tensor.layout != torch.strided or tensor.grad_fn:
            cause = "an argument is sparse, or its gradient would flow back out of the step. Pass a dense, detached one"
            raise UnreplayableError([GraphBreak(cause)])
        index = next((index for index, other in enumerate(self.tensors) if other is tensor), None)
        if index is None:
            index = len(self.tensors)
            self.tensors.append(tensor)
        yield from (index, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)
        if tensor.grad is not None:
            yield from self._describe(tensor.grad)


def without_sizes(signature: InputSignature) -> InputSignature:
    """Return a signature without its tensors' shapes and strides, or the integers that may state a length."""

    def general(entry: object) -> object:
        if isinstance(entry, _TensorDescription):
            shapes = [index for index, item in enumerate(entry) if isinstance(item, torch.Size)]
            return [item for index, item in enumerate(entry) if index not in shapes and index - 1 not in shapes]
        return int if type(entry) is tuple and entry[0] is int else entry

    return {path: general(entry) for path, entry in signature.items()}


def items_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by index, key or field name, or None if the value is not a container."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict | Mapping):
        return dict(value)
    if isinstance(value, (Tensor, *PLAIN, *_COMPARED_BY_IDENTITY)):
        return None
    if is_dataclass(value) and not isinstance(value, type):
        names = [*(field.name for field in fields(value)), *getattr(value, "__dict__", ())]
        return {_FieldName(name): getattr(value, name) for name in names}
    leaves, structure = tree_flatten(value)  # The class may be registered with PyTorch as a container.
    return None if structure.is_leaf() else dict(enumerate(leaves))


def is_mutable(container: Any) -> bool:
    return isinstance(container, MutableMapping | list | deque) or is_dataclass(container)


def set_items(container: Any, items: dict[Any, Any]) -> Any:
    """Replace a mutable container's items in place, and return the container."""
    if isinstance(container, list | deque):
        container.clear()
        container.extend(items.values())
    elif isinstance(container, MutableMapping):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(container, name, item)
    return container
