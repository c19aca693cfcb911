"""A call's arguments: their tensors, and an outline of the rest that a replay must match."""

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

from ..capture.guards.guard_set import PLAIN
from ..device.torch_private import tree_flatten, tree_unflatten
from ..errors import GraphBreak, UnreplayableError

Path = tuple[object, ...]
_BY_IDENTITY = (nn.Module, nn.Parameter, Optimizer, LRScheduler, torch.Generator)


class _Field(str):
    """A dataclass's, in a path. Unlike a key, the step cannot read it without naming it."""


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        self.tensors: list[Tensor] = []  # Each once. A gradient that one of them brings along follows it.
        self.containers: list[Any] = []
        self.objects: dict[str, Any] = {}  # Modules and the like, which guards follow.
        self._outline: dict[Path, object] = {}
        self._opaque: dict[Path, object] = {}
        self._walk((), self.given)

    def outline(self, names: Container[str], *, strict: bool = True) -> dict[Path, object]:
        """Without the fields that the step's code never names, such as file names.

        If `strict`, it raises UnreplayableError for anything else that is neither a tensor nor a plain value.
        """

        def is_read(path: Path) -> bool:
            return all(step in names for step in path if isinstance(step, _Field))

        for value in (value for path, value in self._opaque.items() if strict and is_read(path)):
            cause = f"an argument is a {type(value).__name__}, whose contents a replay cannot follow"
            raise UnreplayableError(
                [GraphBreak(f"{cause}. Pass tensors, in tuples, lists, dictionaries or dataclasses")]
            )
        return {path: one for path, one in self._outline.items() if isinstance(one, list) or is_read(path)}

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """The same, in new containers, with these in place of its tensors."""
        instead = {id(own): other for own, other in zip(self.tensors, tensors, strict=True)}

        def rebuilt(value: Any) -> Any:
            if (items := items_of(value)) is None:
                return instead.get(id(value), value)
            items = {key: rebuilt(item) for key, item in items.items()}
            if isinstance(value, tuple):
                return getattr(type(value), "_make", type(value))(items.values())
            if is_mutable(value):
                return filled(copy.copy(value), items)
            return items if isinstance(value, Mapping) else tree_unflatten(items.values(), tree_flatten(value)[1])

        return Arguments(*rebuilt(self.given))

    def overlap(self) -> bool:
        addresses = [tensor.untyped_storage().data_ptr() for tensor in self.tensors if tensor.numel()]
        return len(set(addresses)) < len(addresses)

    def _walk(self, path: Path, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._outline[path] = list(self._describe(value))
        elif isinstance(value, _BY_IDENTITY) or (callable(value) and inspect.isroutine(value)):
            self._outline[path] = _Identity(value) if isinstance(value, Tensor) else value
            self.objects[f"argument {len(self.objects) + 1}"] = value
        elif isinstance(value, PLAIN):
            self._outline[path] = type(value), value
        elif (items := items_of(value)) is None:
            self._opaque[path] = value
        else:
            self._outline[path] = type(value), tuple(items)
            self.containers.append(value)
            for key, item in items.items():
                self._walk((*path, key), item)

    def _describe(self, tensor: Tensor) -> Iterator[object]:
        if tensor.layout != torch.strided or tensor.grad_fn:
            cause = "an argument is sparse, or its gradient would flow back out of the step. Pass a dense, detached one"
            raise UnreplayableError([GraphBreak(cause)])
        place = next((at for at, other in enumerate(self.tensors) if other is tensor), len(self.tensors))
        self.tensors[place : place + 1] = [tensor]
        yield from (place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)
        if tensor.grad is not None:
            yield from self._describe(tensor.grad)


class _Identity:
    """Comparing tensors would compare their values."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def items_of(value: Any) -> dict[Any, Any] | None:
    """None for what is no container."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict | Mapping):
        return dict(value)
    if isinstance(value, (Tensor, *PLAIN, *_BY_IDENTITY)):
        return None
    if is_dataclass(value) and not isinstance(value, type):
        names = [*(field.name for field in fields(value)), *getattr(value, "__dict__", ())]
        return {_Field(name): getattr(value, name) for name in names}
    leaves, structure = tree_flatten(value)  # A class may be registered with PyTorch as a container.
    return None if structure.is_leaf() else dict(enumerate(leaves))


def is_mutable(container: Any) -> bool:
    return isinstance(container, MutableMapping | list | deque) or is_dataclass(container)


def filled(container: Any, items: dict[Any, Any]) -> Any:
    """The same container, now holding these."""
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
