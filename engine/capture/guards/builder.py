"""Builds a step's guards, by walking the Python objects that its code can reach.

A replay skips the step's Python, so it is valid only while everything that this Python read stays the same. Guarding
every reachable object would be slow, and would fail whenever something unrelated changed. So the walk is limited by
what `CodeTracer` saw:

1. It starts from the step, from the globals that the traced code names, and from the arguments that this code got.
2. It goes breadth first through closures, containers, objects, classes and modules.
3. It follows every item of a container, but only those attributes whose names occur in the traced code.

For example, in

    loss = model(x) / config.loss.temperature

it guards `config`, `config.loss` and `config.loss.temperature`, and leaves `config.epoch` alone. Names are matched
regardless of the object, so the walk may guard more than the step read, which at worst costs a cache miss.

Throughout, `label` is the path to a value, such as `config.loss.temperature`, and `name` is its last part.
"""

import contextvars
import dis
import io
import itertools
import logging
import os
import pickle
import random
import sys
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, EnumType
from functools import cache, cached_property, partial
from operator import length_hint
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...device.torch_private import MODULE_HOOKS, TENSOR_HOOKS, global_hooks, has_own_dispatch, tree_flatten
from ..source_lines import STEP_OWNERS, Owner, owner_of
from .code_tracer import CodeTracer
from .guard_set import ABSENT, PLAIN, Guard, Guards, tensor_state

# A larger container or array counts as data. Only its size is guarded, and the audit has to catch other changes.
_MAX_ITEMS = 20_000
_MAX_ARRAY_BYTES = 4 * 2**20
# The dictionaries in which an nn.Module keeps what looks like its attributes.
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Attributes that every nn.Module has, and that no call depends on. A step that creates a module names them all.
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", *_MODULE_REGISTRIES, *MODULE_HOOKS}
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_RANDOM_GENERATORS = (random.Random, *_NUMPY_GENERATORS)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, bytearray)
_LEAF_TYPES = (*PLAIN, Enum, CodeType, logging.Logger, io.IOBase)  # The walk does not look inside these.


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A place where each call stores tensors that it made, as in `self.last_attention = weights`.

    The value is new after every call, so only its signature is guarded.
    """

    holder: dict[Any, Any]
    name: object
    guarded: bool = True

    def is_at(self, holder: object, name: object) -> bool:
        return holder is self.holder and name == self.name

    def signature(self) -> object:
        """Return what a step can tell about the stored value without reading the tensors' contents."""
        leaves, structure = tree_flatten(self.holder.get(self.name))
        described = [(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return str(structure), described


def build_guards(
    code: CodeTracer,
    roots: Mapping[str, Any],
    device: torch.device,
    stored_tensors: Collection[StoredTensor],
    skip: Iterable[object] = (),
) -> Guards:
    """Return guards on everything that the traced code may have read.

    `roots` maps labels to the objects to start from, such as the step function. `skip` holds objects not to look into:
    a call's own arguments, which the next call replaces.
    """
    builder = _GuardBuilder(code, device, stored_tensors, skip)
    for label, root in roots.items():
        builder.walk_from(label, root)
    for hooks in global_hooks():
        builder.walk_from("a global hook", list(hooks.values()))
    if {"environ", "getenv"} & code.names(*STEP_OWNERS):
        builder.walk_from("os.environ", os.environ)
    for traced, scope in code.scopes.items():
        builder.guard_globals(traced, scope)
    builder.visit_queued()
    for argument in code.objects():
        builder.walk_from(type(argument).__name__, argument)
    # `replace` also runs Guards.__post_init__ again, now that the lists are full.
    return replace(builder.guards, rebuild=partial(build_guards, code, roots, device, stored_tensors))


class _GuardBuilder:
    """The state of one walk. A `_visit_*` method handles one kind of object, and a `_guard_*` method adds guards."""

    def __init__(
        self, code: CodeTracer, device: torch.device, stored_tensors: Collection[StoredTensor], skip: Iterable[object]
    ) -> None:
        self.guards = Guards()
        self._device = device
        self._stored_tensors = stored_tensors
        self._traced_code = code.scopes
        self._all_names = code.names() - _MODULE_INTERNALS  # Used by any traced code, PyTorch's included.
        self._step_names = code.names(*STEP_OWNERS)  # Used by the user's code and by libraries.
        self._step_strings = code.strings()
        self._visited = {id(value): value for value in skip}  # Holding the objects keeps their ids from being reused.
        self._guarded_entries: set[tuple[int, object]] = set()  # Each is a dictionary's id and a key.
        self._queue: deque[tuple[str, object, Any]] = deque()  # Breadth first, which gives the shortest labels.

    def walk_from(self, label: str, root: Any) -> None:
        self._enqueue(label, label, root)
        self.visit_queued()

    def visit_queued(self) -> None:
        while self._queue:
            label, name, value = self._queue.popleft()
            if id(value) not in self._visited and not isinstance(value, _LEAF_TYPES):
                self._visited[id(value)] = value
                self._visit(label, name, value)

    def guard_globals(self, code: CodeType, scope: dict[str, Any], append_only: Collection[str] = ()) -> None:
        """Guard the globals that `code` names, and queue the modules that it imports."""
        if owner_of(code.co_filename) not in STEP_OWNERS:
            return
        for instruction in _named_instructions(code):
            name = instruction.argval
            if instruction.opname.endswith("_GLOBAL"):
                if name in append_only:
                    self._skip_if_log(scope.get(name))
                self._guard_entry(name, scope, name)
            elif instruction.opname == "IMPORT_NAME":
                self._enqueue(name, name, sys.modules.get(name))

    def _enqueue(self, label: str, name: object, value: Any) -> None:
        self._queue.append((label, name, value))

    def _visit(self, label: str, name: object, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(label, name, value)
        elif isinstance(value, np.ndarray):
            self._guard_computed(label, name, partial(_array_fingerprint, value))
        elif isinstance(value, torch.Generator):
            if value.device.type == self._device.type:
                self.guards.generators.append(value)
        elif read_position := self._position_reader(value):
            is_random = isinstance(value, _RANDOM_GENERATORS)
            self.guards.iterators.append(Guard(label, name, read_position, value=None, is_random=is_random))
        elif isinstance(value, FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, ModuleType):
            if _owner_of_module(value.__name__) in STEP_OWNERS:
                self._guard_attributes(label, vars(value), self._step_names)
        elif isinstance(value, type):
            self._visit_class(value)
        elif _owner_of_module(type(value).__module__) is not Owner.LANEWORK:
            # One object can be several of these at once, as a dict subclass with attributes is.
            for wrapped in _wrapped_objects(value):
                self._enqueue(label, name, wrapped)
            if isinstance(value, _CONTAINERS):
                self._visit_container(label, name, value)
            self._visit_instance(label, value)

    def _visit_tensor(self, label: str, name: object, tensor: Tensor) -> None:
        if not _has_plain_memory(tensor):
            return
        self.guards.tensors.append((tensor, Guard(label, name, partial(tensor_state, tensor), tensor_state(tensor))))
        if tensor.is_cpu and self._device.type != "cpu":  # A GPU tape holds a CPU tensor's values as a constant.
            self._guard_computed(label, name, partial(_tensor_fingerprint, tensor))
        for hooks in TENSOR_HOOKS:
            self._enqueue(f"{label}'s hooks", name, getattr(tensor, hooks))
        for attribute in self._step_names.intersection(vars(tensor)):
            self._guard_entry(f"{label}.{attribute}", vars(tensor), attribute)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        """Follow the closure, default arguments, globals and attributes of a function that ran."""
        code = function.__code__
        if code not in self._traced_code:
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = _default_arguments(function)
        append_only = _append_only_names(code) if "hook" in label else ()
        for name in append_only:
            self._skip_if_log(_cell_value(cells[name]) if name in cells else defaults.get(name))
        if owner_of(code.co_filename) not in STEP_OWNERS:
            # PyTorch's and Python's functions are not guarded, but this may be a decorator around the user's.
            for inner in filter(callable, map(_cell_value, cells.values())):
                self._enqueue(label, label, inner)
            return
        for name, cell in cells.items():
            self._guard_lookup(name, name, partial(_cell_value, cell))
        for name, default in defaults.items():
            self._enqueue(name, name, default)
        self.guard_globals(code, function.__globals__, append_only)
        for attribute in self._step_names.intersection(vars(function)):
            self._guard_entry(f"{function.__name__}.{attribute}", vars(function), attribute)

    def _visit_class(self, cls: type) -> None:
        """Guard the methods that ran and the class attributes that the code names, here and in the base classes."""
        if isinstance(cls, EnumType):
            return
        for base in cls.__bases__:
            self._enqueue(base.__name__, base.__name__, base)
        if _owner_of_module(cls.__module__) not in STEP_OWNERS:
            return
        attributes = vars(cls)
        self._guard_size(cls.__name__, attributes, partial(_names_present, self._step_names, attributes))
        for name, value in attributes.items():
            function = value.fget if isinstance(value, property) else value
            if code := getattr(function, "__code__", None):
                is_used = code in self._traced_code
            else:
                is_used = name in self._all_names and not name.startswith("__")
            if is_used:
                self._guard_lookup(f"{cls.__name__}.{name}", name, partial(attributes.get, name, ABSENT))

    def _visit_container(self, label: str, name: object, container: Any) -> None:
        """Guard and follow every item, since an index or a key may be computed."""
        if len(container) > _MAX_ITEMS:
            self._guard_size(label, container, container.__len__, name)
            return
        if isinstance(container, dict):
            self._guard_size(label, container, container.__len__, name)
            parent, _, last = label.rpartition(".")
            for key in list(container):
                # The user writes `model.fc`, not `model._modules['fc']`.
                item_label = f"{parent}.{key}" if last in _MODULE_REGISTRIES else f"{label}[{key!r}]"
                self._guard_entry(item_label, container, key)
            return
        if not isinstance(container, tuple | frozenset):
            copy = frozenset if isinstance(container, set) else tuple
            self._guard_computed(label, name, partial(copy, container))
        for index, item in enumerate(container):
            if not (isinstance(container, Set) and isinstance(item, type)):  # A set of classes is only a registry.
                self._enqueue(f"{label}[{index}]", name, item)

    def _visit_instance(self, label: str, instance: Any) -> None:
        """Follow an object's class, and the slots and attributes that the code names."""
        cls = type(instance)
        self._enqueue(cls.__name__, cls.__name__, cls)
        if isinstance(instance, Optimizer):
            self._visit_optimizer(label, instance)
            return
        if isinstance(instance, contextvars.ContextVar):
            self._guard_lookup(label, label, partial(instance.get, None))
        for name in _names_in_slotted_classes(cls):
            if name in self._all_names and isinstance(getattr(cls, name, None), MemberDescriptorType):
                self._guard_lookup(f"{label}.{name}", name, partial(getattr, instance, name, ABSENT))
        with suppress(AttributeError):
            attributes = object.__getattribute__(instance, "__dict__")  # Without running the class's own __getattr__.
            if isinstance(attributes, dict) and attributes is not instance:  # Some dicts are their own __dict__.
                names = self._all_names
                if self._user_reads_dunder_dict:
                    names = names | (attributes.keys() - _MODULE_INTERNALS)
                self._guard_attributes(label, attributes, names)

    def _visit_optimizer(self, label: str, optimizer: Optimizer) -> None:
        """Guard the optimizer's parameters, and only those settings and state that the step's own code names.

        A replay steps the optimizer with its current settings, so a new learning rate alone must not fail a guard.
        """
        self._guard_attributes(label, vars(optimizer), self._step_names - {"param_groups", "state"})
        for index, group in enumerate(optimizer.param_groups):
            self._guard_attributes(f"{label}.param_groups[{index}]", group, self._step_names | {"params"})
        if "state" in self._step_names:
            for state in optimizer.state.values():
                if isinstance(state, dict):
                    self._guard_attributes(f"{label}.state[…]", state, self._step_strings)

    @cached_property
    def _user_reads_dunder_dict(self) -> bool:
        """Whether the user's code names `__dict__`, through which it can read any attribute of any object."""
        return any(
            "__dict__" in code.co_names and owner_of(code.co_filename) is Owner.USER for code in self._traced_code
        )

    def _position_reader(self, value: Any) -> Callable[[], object] | None:
        """For an iterator or a random generator, return a function that tells how far it has advanced."""
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return value.getstate
        if isinstance(value, _NUMPY_GENERATORS):
            return partial(pickle.dumps, value)
        if isinstance(value, itertools.count):
            return value.__repr__
        if isinstance(value, GeneratorType) and value.gi_code in self._traced_code:
            return object  # Its code ran, so it counts as advanced: each call gives a new object.
        if isinstance(value, Iterator) and type(value).__module__ == "builtins":
            return partial(length_hint, value)
        return None

    def _guard_attributes(self, label: str, attributes: dict[str, Any], names: set[str]) -> None:
        """Guard which of `names` exist, as `hasattr` could tell, and the value of each that does."""
        self._guard_size(label, attributes, partial(_names_present, names, attributes))
        for name, value in list(attributes.items()):
            if name not in names or name in ("__dict__", "__builtins__"):
                continue
            path = f"{label}.{name}"
            # Most of a model's dictionaries are empty, and guarding each in full would double the cost of a check.
            if name in MODULE_HOOKS and not value:
                self.guards.empty_hooks.append(Guard(path, name, partial(_is_filled, attributes, name), value=False))
            elif isinstance(value, defaultdict) and not value:
                # This is scratch space. A GradScaler, for example, fills and replaces its own in each step.
                self._guard_computed(path, name, partial(_is_filled, attributes, name))
            elif name in _MODULE_REGISTRIES and not value:
                self._guard_size(path, value, value.__len__, name)
            else:
                self._guard_entry(path, attributes, name)

    def _guard_entry(self, label: str, holder: dict[Any, Any], name: object) -> None:
        """Guard `holder[name]`, which need not exist, and queue its value."""
        if (id(holder), name) in self._guarded_entries:
            return
        self._guarded_entries.add((id(holder), name))
        for stored in self._stored_tensors:
            if stored.is_at(holder, name):
                if stored.guarded:
                    self._guard_computed(label, name, stored.signature)
                return
        read = partial(dict.get, holder, name, ABSENT)
        value = read()
        self.guards.entries.append(Guard(label, name, read, value, holder))
        self._enqueue(label, name, value)

    def _guard_size(self, label: str, container: Collection[Any], read: Callable[[], Any], name: object = None) -> None:
        """Guard `read()`, which is assumed to stay the same while the container keeps its length."""
        self.guards.sizes.append((container, Guard(label, name, read, read())))

    def _guard_lookup(self, label: str, name: object, read: Callable[[], Any]) -> None:
        """Guard the existing object that `read` returns, and queue it."""
        value = read()
        self.guards.lookups.append(Guard(label, name, read, value))
        self._enqueue(label, name, value)

    def _guard_computed(self, label: str, name: object, read: Callable[[], Any]) -> None:
        self.guards.computed.append(Guard(label, name, read, read()))

    def _skip_if_log(self, value: Any) -> None:
        """Leave unguarded a list of plain values that a hook appends to and never reads.

        Such a list only logs the hook's calls. As with printing, that stops once the step is replayed.
        """
        if type(value) is list and all(isinstance(item, PLAIN) for item in value):
            self._visited[id(value)] = value


def _has_plain_memory(tensor: Tensor) -> bool:
    """Return whether the tensor has an address to guard."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not has_own_dispatch(tensor) and not nn.parameter.is_lazy(tensor)


def _wrapped_objects(value: Any) -> list[Any]:
    """Return what a wrapper holds outside any attribute dictionary."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, weakref.ref):
        return [value()]
    return []


def _default_arguments(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})


def _names_in_slotted_classes(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            yield from vars(base)


def _is_filled(attributes: Mapping[str, Any], name: str) -> bool:
    return bool(attributes.get(name))


def _names_present(names: set[str], attributes: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name in attributes if name in names)


def _array_fingerprint(array: np.ndarray[Any, Any]) -> object:
    """Return the shape, the dtype and, unless the array is large, a checksum."""
    checksum = zlib.crc32(array.tobytes()) if array.nbytes <= _MAX_ARRAY_BYTES else None
    return array.shape, str(array.dtype), checksum


def _tensor_fingerprint(tensor: Tensor) -> object:
    return _array_fingerprint(tensor.detach().reshape(-1).view(torch.uint8).numpy())


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return ABSENT


def _owner_of_module(name: str) -> Owner:
    module = sys.modules.get(name)
    if module and (path := vars(module).get("__file__")):
        return owner_of(path)
    # A module without a file is built in, a notebook, or made at run time.
    return Owner.PYTHON if name.partition(".")[0] in (*sys.stdlib_module_names, "torch") else Owner.USER


@cache
def _named_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions whose argument is a name or a string, or a tuple of them."""
    return [instruction for instruction in dis.get_instructions(code) if isinstance(instruction.argval, str | tuple)]


def _append_only_names(code: CodeType) -> set[str]:
    """Return the variables that the code uses only as `name.append(...)`."""
    names = [instruction.argval for instruction in _named_instructions(code)]
    appended_to, used_otherwise = set(), set()
    for name, following in itertools.pairwise([*names, ""]):
        if following == "append":
            appended_to.add(name)
        else:
            used_otherwise.add(name)
    return appended_to - used_otherwise
