"""A call's arguments, split into their tensors and an input signature that a replay must match."""

import copy
import inspect
from collections import deque
from collections.abc import Container, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..device.torch_private import has_own_dispatch, storage_identity, tensor_hooks, tree_flatten, tree_unflatten
from ..errors import GraphBreak, UnreplayableError
from .draws.host_draws import CallDraws
from .state_tensors import StateTensors
from .templates import VALUE_TYPES, ByIdentity

ArgumentPath = tuple[object, ...]  # The indices, keys and field names that lead from (args, kwargs) to a value.
InputSignature = dict[ArgumentPath, object]

_COMPARED_BY_IDENTITY = (nn.Module, nn.Parameter, Optimizer, LRScheduler, torch.Generator)
_BUILT_IN_CONTAINERS = (tuple, list, dict)


class _FieldName(str):
    """A field or an attribute in a path. Unlike a dictionary key, the step cannot read one without naming it."""


class _InternalName(_FieldName):
    """A container's private attribute, which may hold anything, as a tokenizer's output holds its own objects."""


class _TensorDescription(tuple[object, ...]):
    """A tensor's entry in the input signature."""


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: StateTensors | None = None) -> None:
        """The tensors in `state` are passed as they are. A recorded call gets copies of all others."""
        self.args = args
        self.kwargs = kwargs
        self.tensors: list[Tensor] = []  # Each tensor that is copied, once, followed by its `.grad` if it has one.
        self.containers: list[Any] = []  # They include the dictionaries of attributes, such as a tensor's.
        self.objects: dict[str, Any] = {}  # What is passed as it is, by label. Guards follow these.
        self.draws = CallDraws()  # What guards have found out about the call's random numbers.
        self._state = state
        self._signature: InputSignature = {}
        self._unsupported: dict[ArgumentPath, object] = {}
        self._first_paths: dict[int, ArgumentPath] = {}  # Of tensors and mutable containers, by id.
        self._visit((0,), args)
        if kwargs:
            self._visit((1,), kwargs)

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)

    def signature(self, used_names: Container[str], *, strict: bool = True) -> InputSignature:
        """Return the input signature, without the fields and attributes that the step's code never names.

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
            if isinstance(entry, _TensorDescription) or len(path) < 3 or may_be_read(path)
        }

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """Return a copy of the arguments, in new containers, with `tensors` in place of their own."""
        replacements = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        rebuilt: dict[int, Any] = {}

        def rebuild(value: Any) -> Any:
            if id(value) in rebuilt:
                return rebuilt[id(value)]
            items = items_of(value)
            if items is None and id(value) not in replacements:
                return value
            if items is None:
                new: Any = replacements[id(value)]
                rebuilt[id(value)] = new
            elif isinstance(value, tuple):
                new = getattr(type(value), "_make", type(value))(map(rebuild, value))
            elif is_mutable(value) or _attributes_of(value):
                new = rebuilt[id(value)] = copy.copy(value)
            elif isinstance(value, Mapping):
                return {key: rebuild(item) for key, item in items.items()}
            else:
                return tree_unflatten(list(map(rebuild, items.values())), tree_flatten(value)[1])
            # The attributes come first: until then, a copy may keep its items in the original's dictionary.
            if attributes := _attributes_of(value):
                vars(new).update({name: rebuild(item) for name, item in attributes.items()})
            if items is not None and is_mutable(value):
                set_items(new, {key: rebuild(item) for key, item in items.items()})
            return new

        copied = type(self)(rebuild(self.args), rebuild(self.kwargs), self._state)
        # `rebuild` refers to itself, and so would keep the tensors until the next garbage collection.
        replacements.clear()
        rebuilt.clear()
        return copied

    def share_memory(self) -> bool:
        """Return whether two of the tensors are views of the same storage."""
        addresses = [tensor.untyped_storage().data_ptr() for tensor in self.tensors if tensor.numel()]
        return len(set(addresses)) < len(addresses)

    def _visit(self, path: ArgumentPath, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(path, value)
        elif type(value) is tuple:
            self._signature[path] = tuple, len(value)
            for index, item in enumerate(value):
                self._visit((*path, index), item)
        elif isinstance(value, VALUE_TYPES):
            self._signature[path] = type(value), value
        elif isinstance(value, _COMPARED_BY_IDENTITY) or (callable(value) and inspect.isroutine(value)):
            self._signature[path] = self._pass_as_it_is(value)
        elif (items := items_of(value)) is not None:
            self._visit_container(path, value, items)
        elif not any(isinstance(part, _InternalName) for part in path):
            self._unsupported[path] = value

    def _visit_container(self, path: ArgumentPath, container: Any, items: dict[Any, Any]) -> None:
        first_path = path if isinstance(container, tuple) else self._first_paths.setdefault(id(container), path)
        self._signature[path] = type(container), tuple(items), first_path
        if first_path is path:
            self.containers.append(container)
        elif first_path == path[: len(first_path)]:  # It holds itself.
            return
        for key, item in items.items():
            self._visit((*path, key), item)
        if type(container) not in _BUILT_IN_CONTAINERS:
            self._follow_class(container)
            if attributes := _attributes_of(container):
                self.containers.append(attributes)
                for name, item in attributes.items():
                    self._visit((*path, ".", _InternalName(name) if name.startswith("_") else _FieldName(name)), item)

    def _visit_tensor(self, path: ArgumentPath, tensor: Tensor) -> None:
        state = self._state
        if isinstance(tensor, nn.Parameter) or (state and state.holds(tensor)):
            self._signature[path] = ByIdentity(self._pass_as_it_is(tensor))
            return
        first_path = self._first_paths.setdefault(id(tensor), path)
        if first_path is not path:
            self._signature[path] = _TensorDescription((first_path,))
            if first_path != path[: len(first_path)]:  # The step may name only this way to its attributes.
                self._visit_attributes(path, tensor)
            return
        self._require_copyable(tensor)
        requires_grad = tensor.requires_grad
        description = type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, requires_grad
        if state and state.holds_memory_of(tensor):
            if requires_grad or vars(tensor):
                cause = "an argument with a gradient or attributes is a view of a tensor that the step changes"
                raise UnreplayableError([GraphBreak(f"{cause}. Pass a clone")])
            self._signature[path] = _TensorDescription(
                (*description, storage_identity(tensor), tensor.storage_offset())
            )
            self._pass_as_it_is(tensor)
            return
        self._signature[path] = _TensorDescription(description)
        self.tensors.append(tensor)
        self.containers.append(tensor.__dict__)
        self._visit_gradient(path, tensor)
        if type(tensor) is not Tensor:
            self._follow_class(tensor)
        self._visit_attributes(path, tensor)

    def _require_copyable(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.grad_fn:
            cause = "an argument is sparse, or its gradient would flow back out of the step. Pass a dense, detached one"
            raise UnreplayableError([GraphBreak(cause)])
        if type(tensor) is not Tensor and has_own_dispatch(tensor):
            cause = f"an argument is a {type(tensor).__name__}, whose operators cannot be recorded. Pass a plain tensor"
            raise UnreplayableError([GraphBreak(cause)])

    def _visit_gradient(self, path: ArgumentPath, tensor: Tensor) -> None:
        if tensor.grad is not None:
            self._visit_tensor((*path, "grad"), tensor.grad)
        if tensor.requires_grad:
            self._signature[(*path, "hooks")] = [list(map(self._pass_as_it_is, kind)) for kind in tensor_hooks(tensor)]

    def _visit_attributes(self, path: ArgumentPath, tensor: Tensor) -> None:
        for name, item in tensor.__dict__.items():
            self._visit((*path, ".", _FieldName(name)), item)

    def _pass_as_it_is(self, value: Any) -> Any:
        self.objects[f"argument {len(self.objects) + 1}"] = value
        return value

    def _follow_class(self, value: object) -> None:
        self.objects[f"class {type(value).__name__}"] = type(value)


def stand_in_for(tensor: Tensor, static: Tensor) -> Tensor:
    """Return a new view of a static buffer with this argument's class and hooks. `with_tensors` adds its attributes."""
    view = static.detach() if type(tensor) is Tensor else static.detach().as_subclass(type(tensor))
    if tensor.requires_grad:
        view.requires_grad_()
        gradient_hooks, accumulation_hooks = tensor_hooks(tensor)
        for hook in gradient_hooks:
            view.register_hook(hook)
        for hook in accumulation_hooks:
            view.register_post_accumulate_grad_hook(hook)
    return view


def without_sizes(signature: InputSignature) -> InputSignature:
    """Return a signature without its tensors' shapes and strides, or the integers that may state a length."""

    def general(entry: object) -> object:
        if isinstance(entry, _TensorDescription):
            shapes = [index for index, item in enumerate(entry) if isinstance(item, torch.Size)]
            return [item for index, item in enumerate(entry) if index not in shapes and index - 1 not in shapes]
        return int if type(entry) is tuple and entry[0] is int else entry

    return {path: general(entry) for path, entry in signature.items()}


def tensor_entries(signature: InputSignature) -> list[object]:
    return [entry for entry in signature.values() if isinstance(entry, _TensorDescription)]


def items_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by index, key or field name, or None if the value is not a container."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict | Mapping):
        return dict(value)
    if isinstance(value, (Tensor, *VALUE_TYPES, *_COMPARED_BY_IDENTITY)):
        return None
    if is_dataclass(value) and not isinstance(value, type):
        names = [*(field.name for field in fields(value)), *getattr(value, "__dict__", ())]
        return {_FieldName(name): getattr(value, name) for name in names}
    leaves, structure = tree_flatten(value)  # The class may be registered with PyTorch as a container.
    return None if structure.is_leaf() else dict(enumerate(leaves))


def is_mutable(container: Any) -> bool:
    return isinstance(container, MutableMapping | list | deque) or is_dataclass(container)


def set_items(container: Any, items: dict[Any, Any], removed: Sequence[Any] = ()) -> None:
    """Replace all the items of a list or a deque, or these items of any other mutable container."""
    if isinstance(container, list | deque):
        container.clear()
        container.extend(items.values())
    elif isinstance(container, MutableMapping):
        for key in removed:
            container.pop(key, None)
        for key, item in items.items():
            container[key] = item
    else:
        for name in removed:
            vars(container).pop(name, None)
        for name, item in items.items():
            object.__setattr__(container, name, item)


def _attributes_of(value: Any) -> dict[str, Any] | None:
    """Return the attributes that a tensor, a sequence or a mapping has besides its items."""
    if not isinstance(value, Tensor | Mapping | list | tuple | deque) or is_dataclass(value):
        return None
    attributes = getattr(value, "__dict__", None)
    return None if attributes is value else attributes  # Some dictionaries are their own `__dict__`.
