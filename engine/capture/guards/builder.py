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

An object whose state the walk cannot read is listed as unguarded, which is a graph break.

Throughout, `label` is the path to a value, such as `config.loss.temperature`, and `name` is its last part.
"""

import builtins
import contextvars
import gc
import importlib.util
import logging
import os
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import EnumType
from functools import partial
from operator import attrgetter
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...device.patches import unpatched
from ...device.torch_private import (
    MODULE_HOOKS,
    MODULE_REGISTRIES,
    TENSOR_HOOKS,
    global_hooks,
    script_attribute_readers,
    tree_flatten,
)
from ..source_lines import STEP_OWNERS, Owner, owner_of, owner_of_module
from ..state_tensors import has_plain_memory
from . import native_objects, output_collector
from .bytecode import append_only_names, global_uses, strings_in
from .c_calls import is_console, package_of_class
from .code_tracer import CodeTracer
from .guard_set import ABSENT, PLAIN, Guard, Guards, Unguarded, cell_value, same, tensor_state
from .modes import active_handlers

# Checking more than this before every replay would take longer than most steps, so it is a graph break.
_MAX_ITEMS = 1_000_000
_MAX_BYTES = 64 * 2**20
_MAX_LABELLED_VALUES = 256  # A longer dictionary of plain values gets one guard, not one for each key.
# Attributes that every nn.Module has, and that no call depends on. A step that creates a module names them all.
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", *MODULE_REGISTRIES, *MODULE_HOOKS}
_RANDOM_GENERATORS = (random.Random, *native_objects.NUMPY_GENERATORS)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
# The walk does not look inside these.
_LEAF_TYPES = frozenset({*PLAIN, *np.sctypeDict.values(), CodeType, object} - {np.void})
_LOGGER_SETTINGS = frozenset({"level", "getEffectiveLevel", "disabled", "handlers", "hasHandlers"})
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_STANDARD_BUILTINS = frozenset(name for name, value in vars(builtins).items() if callable(value))


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return name not in _MODULE_INTERNALS


_ANY_NAME = _AnyName()


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A place where each call stores tensors that it made, as in `self.last_attention = weights`.

    The value is new after every call, so only its signature is guarded.
    """

    holder: dict[Any, Any]
    name: object
    guarded: bool = True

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
    builder.walk_from("a surrounding mode", active_handlers())
    if {"environ", "getenv", "expandvars", "expanduser"} & code.names(*STEP_OWNERS):
        builder.walk_from("os.environ", os.environ)
    for traced, scope in code.scopes.items():
        builder.guard_globals(traced, scope)
    builder.visit_queued()
    builder.guards.reached_arguments = builder.reached_arguments()
    for argument in code.objects():
        builder.walk_from(type(argument).__name__, argument, is_weak=True)
    builder.visit_unreached_closures()
    builder.guard_optimizer_settings()
    builder.guard_output_collectors()
    # `replace` also runs Guards.__post_init__ again, now that the lists are full.
    return replace(builder.guards, rebuild=partial(build_guards, code, roots, device, stored_tensors))


class _GuardBuilder:
    """The state of one walk. A `_visit_*` method handles one kind of object, and a `_guard_*` method adds guards."""

    def __init__(
        self, code: CodeTracer, device: torch.device, stored_tensors: Collection[StoredTensor], skip: Iterable[object]
    ) -> None:
        self.guards = Guards()
        self._device = device
        self._stored_tensors = {(id(stored.holder), stored.name): stored for stored in stored_tensors}
        self._traced_code = code.scopes
        self._may_skip_logs = code.may_skip_output
        self._all_names = code.names() - _MODULE_INTERNALS  # Used by any traced code, PyTorch's included.
        self._step_names = code.names(*STEP_OWNERS)  # Used by the user's code and by libraries.
        self._step_strings = code.strings()
        self._computed_names = code.computed_names
        self._passed_objects = set(map(id, code.objects()))  # They include each logger that was asked to log.
        # With any of these names, the user's code can read any attribute of any object.
        self._user_reads_any_attribute = any(
            owner_of(traced.co_filename) is Owner.USER
            and {"__dict__", "__getattribute__", "dir"} & set(traced.co_names)
            for traced in code.scopes
        )
        self._arguments = {id(value): value for value in skip}
        self._met_again: set[int] = set()  # The ids of objects that were reached after they had been marked visited.
        self._visited = dict(self._arguments)  # Holding the objects keeps their ids from being reused.
        self._guarded_entries: set[tuple[int, object]] = set()  # Each is a dictionary's id and a key.
        self._weakly_held: set[int] = set()  # The ids of objects that the guards must not keep alive.
        self._reached_code: set[CodeType] = set()
        self._guarded_scopes: set[tuple[CodeType, int]] = set()
        self._strings_seen: set[str] = set()  # Any of them may serve as a key.
        self._namespaces: dict[frozenset[str], tuple[str, dict[str, Any]]] = {}  # The first with each set of names.
        self._kernel_labels: list[str] = []  # A Triton kernel's caches hold the driver's objects, which are no state.
        self._optimizers: list[tuple[str, Optimizer]] = []
        self._output_collectors: list[tuple[str, object, contextvars.ContextVar[Any]]] = []
        self._queue: deque[tuple[str, object, Any]] = deque()  # Breadth first, which gives the shortest labels.

    def walk_from(self, label: str, root: Any, *, is_weak: bool = False) -> None:
        if is_weak:
            self._weakly_held.add(id(root))
        self._enqueue(label, label, root)
        self.visit_queued()

    def visit_queued(self) -> None:
        while self._queue:
            label, name, value = self._queue.popleft()
            if id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(label, name, value)

    def reached_arguments(self) -> list[object]:
        # Python has only one empty tuple.
        return [part for key, part in self._arguments.items() if key in self._met_again and key != id(())]

    def guard_globals(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Guard the globals that `code` names, and the modules that it imports."""
        if (code, id(scope)) in self._guarded_scopes:
            return
        self._guarded_scopes.add((code, id(scope)))
        owner = owner_of(code.co_filename)
        if owner is Owner.TORCH:
            for path in global_uses(code).paths:
                self._guard_patchable(scope, path)
        if owner not in STEP_OWNERS:
            return
        uses = global_uses(code)
        for name, *_ in sorted(uses.paths):
            is_builtin = name not in scope and name in _STANDARD_BUILTINS
            if owner is Owner.USER or not is_builtin:
                self._guard_entry(name, scope, name)
            if name not in scope and not is_builtin:
                self._guard_entry(name, vars(builtins), name)
        if uses.uses_any_global:
            self._guard_attributes("globals()", scope, {name for name in scope if not name.startswith("__")})
        for name in _imported_modules(code, scope, self._computed_names):
            if name in sys.modules:
                self._guard_entry(name, sys.modules, name)

    def visit_unreached_closures(self) -> None:
        """Find the closures that ran although the walk never met them, as when only C holds one."""
        made_by_the_step = {item for code in self._traced_code for item in code.co_consts if type(item) is CodeType}
        unreached = [
            code
            for code in self._traced_code.keys() - self._reached_code - made_by_the_step
            if set(code.co_freevars) - {"__class__"}
            and owner_of(code.co_filename) is Owner.USER
            and code.co_filename != "<string>"  # A dataclass's generated methods.
        ]
        if unreached:  # The search goes through the whole heap.
            for function in gc.get_referrers(*unreached):
                if type(function) is FunctionType:
                    self.walk_from(function.__name__, function)

    def guard_output_collectors(self) -> None:
        """Guard that transformers' hooks stay idle. One that is active is a graph break."""
        for label, name, variable in self._output_collectors:
            keys = output_collector.hook_keys(self._traced_code, self._visited.values())
            if keys is None:
                self._guard_lookup(label, name, partial(_context_value, variable))
                self.visit_queued()
                continue
            self._guard_computed(label, name, partial(output_collector.collects_any, variable, keys))
            if output_collector.collects_any(variable, keys):
                self.guards.unguarded.append(output_collector.ACTIVE_COLLECTOR)

    def guard_optimizer_settings(self) -> None:
        """Guard each optimizer's parameters, and only those settings and state that the step may read.

        A replay steps the optimizer with its current settings, so a new learning rate alone must not fail a guard.
        """
        while self._optimizers:
            label, optimizer = self._optimizers.pop()
            names = self._step_names | {"params"}
            if "param_groups" in names:
                names |= self._strings_seen
            for index in range(len(optimizer.param_groups)):
                self._guard_parameter_group(f"{label}.param_groups[{index}]", optimizer, index, names)
            if "state" in self._step_names:
                self._guard_optimizer_state(f"{label}.state", optimizer)
            self.visit_queued()

    def _guard_parameter_group(self, label: str, optimizer: Optimizer, index: int, names: set[str]) -> None:
        """`load_state_dict` replaces the groups with equal ones, so these guards start from the optimizer each time."""
        group = optimizer.param_groups[index]
        self._guard_computed(label, None, lambda: _names_present(names, _group_of(optimizer, index)))
        for name in sorted(_names_present(names, group)):
            if (id(group), name) in self._stored_tensors:
                self._guard_computed(label, name, lambda: _group_of(optimizer, index) is group)
                self._guard_entry(f"{label}.{name}", group, name)
            else:
                self._guard_lookup(f"{label}.{name}", name, partial(_setting_of, optimizer, index, name), group)

    def _guard_optimizer_state(self, label: str, optimizer: Optimizer) -> None:
        self._guard_size(label, optimizer.state, optimizer.state.__len__, "state")
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        for state in states:
            self._guard_attributes(f"{label}[…]", state, self._step_strings)
        if any(not self._step_strings.isdisjoint(state) for state in states):
            self.guards.lookups.append(Guard(label, "state", partial(attrgetter("state"), optimizer), optimizer.state))
            self._guard_items(label, "state", optimizer.state.values())

    def _enqueue(self, label: str, name: object, value: Any) -> None:
        cls = type(value)
        if cls is str:
            self._strings_seen.add(value)
        elif id(value) in self._visited:
            self._met_again.add(id(value))
        elif cls not in _LEAF_TYPES:
            self._queue.append((label, name, value))

    def _visit(self, label: str, name: object, value: Any) -> None:
        cls = type(value)  # isinstance would believe a proxy that claims another class.
        if cls in weakref.ProxyTypes or issubclass(cls, weakref.ref):
            self._visit_weak_reference(label, name, value)
        elif issubclass(cls, Tensor):
            self._visit_tensor(label, name, value)
        elif cls is FunctionType:
            self._visit_function(label, value)
        elif issubclass(cls, ModuleType):
            self._visit_module(label, value)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls.__module__ == "typing" or is_console(value) or owner_of_module(cls.__module__) is Owner.LANEWORK:
            return
        elif not self._visit_native(label, name, value):
            # One object can be several of these at once, as a dict subclass with attributes is.
            for wrapped in native_objects.wrapped_objects(value):
                self._enqueue(label, name, wrapped)
            if issubclass(cls, native_objects.CONTAINERS):
                self._visit_container(label, name, value)
            self._visit_instance(label, value)

    def _visit_native(self, label: str, name: object, value: Any) -> bool:
        """Guard the state that an object keeps in C. Return whether that is all the state that it has."""
        cls = type(value)
        if native_objects.is_script_that_lists_values(value):
            self.guards.unguarded.append(Unguarded(label, "whose TorchScript reads a tensor's values with .tolist()"))
        if issubclass(cls, nn.Module):
            if issubclass(cls, torch.jit.ScriptModule):
                self._visit_script_module(label, value)
            return False
        if cls in native_objects.CONTAINERS:
            return False
        if issubclass(cls, np.ndarray):
            self._visit_array(label, name, value)
        elif issubclass(cls, torch.Generator):
            if value.device.type == self._device.type:
                self.guards.generators.append(value)
        elif any(value is generator for generator in _GLOBAL_GENERATORS):
            pass  # The recorder watches these.
        elif issubclass(cls, logging.Logger):
            if id(value) in self._passed_objects or not _LOGGER_SETTINGS.isdisjoint(self._step_names):
                self._guard_computed(label, name, partial(native_objects.logger_state, value))
        elif native_objects.is_table(cls):
            size_bytes = int(np.sum(value.memory_usage()))
            self._guard_contents(label, name, size_bytes, partial(native_objects.table_fingerprint, value))
        elif read_position := native_objects.position_reader(value, self._traced_code):
            is_random = issubclass(cls, _RANDOM_GENERATORS)
            self.guards.iterators.append(Guard(label, name, read_position, value=None, is_random=is_random))
        elif (memory := native_objects.memory_of(value)) is not None:
            self._guard_contents(label, name, memory.nbytes, partial(native_objects.buffer_fingerprint, value))
        elif description := native_objects.unknown_state(value, self._step_names):
            if not label.startswith(tuple(self._kernel_labels)):
                self.guards.unguarded.append(Unguarded(label, f"{description}, whose state no guard can see"))
        elif cls is native_objects.CACHED_FUNCTION:
            self._visit_cached_function(label, name, value)
        elif cls is contextvars.ContextVar and output_collector.is_collector(value):
            self._output_collectors.append((label, name, value))
        elif cls is contextvars.ContextVar:
            self._guard_lookup(label, name, partial(_context_value, value))
        elif cls is CellType:
            self._guard_lookup(label, name, partial(cell_value, value))
        else:
            return False
        return owner_of_module(cls.__module__) not in STEP_OWNERS

    def _visit_weak_reference(self, label: str, name: object, reference: Any) -> None:
        target = native_objects.weak_target(reference)
        self._guard_computed(label, name, lambda: native_objects.weak_target(reference) is None)
        self._weakly_held.add(id(target))
        self._enqueue(label, name, target)

    def _visit_tensor(self, label: str, name: object, tensor: Tensor) -> None:
        if not has_plain_memory(tensor):
            return
        self.guards.tensors.append((tensor, Guard(label, name, partial(tensor_state, tensor), tensor_state(tensor))))
        if tensor.is_cpu and self._device.type != "cpu":  # A GPU tape holds a CPU tensor's values as a constant.
            self._guard_contents(label, name, tensor.nbytes, partial(native_objects.tensor_fingerprint, tensor))
        for hooks in TENSOR_HOOKS:
            self._enqueue(f"{label}'s hooks", name, getattr(tensor, hooks))
        self._guard_attributes(label, vars(tensor), self._step_names)
        self._enqueue(type(tensor).__name__, name, type(tensor))

    def _visit_array(self, label: str, name: object, array: np.ndarray[Any, Any]) -> None:
        if array.dtype.hasobject:
            self._guard_computed(label, name, array.tolist)
            self._enqueue(label, name, array.tolist())
        else:
            self._guard_contents(label, name, array.nbytes, partial(native_objects.array_fingerprint, array))

    def _visit_script_module(self, label: str, module: torch.jit.ScriptModule) -> None:
        """TorchScript's code is not traced, so guard every attribute, and follow every submodule."""
        for name, read in script_attribute_readers(module).items():
            if same(read(), read()):
                self._guard_computed(f"{label}.{name}", name, read)
                self._enqueue(f"{label}.{name}", name, read())
            else:
                self.guards.unguarded.append(Unguarded(f"{label}.{name}", "whose state only TorchScript can see"))
        for name, child in module.named_children():
            self._enqueue(f"{label}.{name}", name, child)

    def _visit_cached_function(self, label: str, name: object, function: Any) -> None:
        """Follow the results that the cache holds. Further results may join them, but it must not be cleared."""
        if owner_of_module(function.__module__) not in STEP_OWNERS:
            return
        table, results = native_objects.cache_contents(function)
        if table:
            key = next(reversed(table))
            self.guards.lookups.append(Guard(f"{label}'s cache", name, partial(table.get, key, ABSENT), table[key]))
        for result in results:
            self._enqueue(f"{label}()", name, result)
        self._enqueue(label, name, function.__wrapped__)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        """Follow a function's attributes and, if it ran, its code, closure, default arguments and globals."""
        code = function.__code__
        owner = owner_of(code.co_filename)
        is_step_code = owner in STEP_OWNERS
        if owner is Owner.USER or (is_step_code and not self._step_names.isdisjoint(vars(function))):
            self._guard_attributes(function.__name__, vars(function), self._step_names - {"__wrapped__"})
        if code not in self._traced_code:
            return
        self._reached_code.add(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = _default_arguments(function)
        if self._may_skip_logs and "hook" in label:
            for name in append_only_names(code):
                variables = defaults if name in defaults else function.__globals__
                self._skip_if_log(cell_value(cells[name]) if name in cells else variables.get(name))
        for name, default in defaults.items():
            if is_step_code:
                self._enqueue(name, name, default)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part) and (owner is Owner.USER or part == "__code__"):
                self._guard_lookup(f"{function.__qualname__}.{part}", part, partial(attrgetter(part), function))
        if not is_step_code:
            # PyTorch's and Python's own variables are not guarded, but this may be a decorator around the user's code.
            for inner in filter(callable, map(cell_value, cells.values())):
                self._enqueue(label, label, inner)
            return
        for name, cell in cells.items():
            self._guard_lookup(name, name, partial(cell_value, cell))
        self.guard_globals(code, function.__globals__)

    def _visit_module(self, label: str, module: ModuleType) -> None:
        attributes = vars(module)
        owner = owner_of_module(attributes.get("__name__"))
        if owner in STEP_OWNERS:
            self._guard_attributes(label, attributes, self._step_names)
            self._enqueue(label, label, type(module))
        elif owner is not Owner.LANEWORK:
            # Of PyTorch's and Python's modules, only the public names count. Their private state is their own affair.
            for name in sorted(self._step_names.intersection(attributes)):
                value = attributes[name]
                if name.startswith("_") or value is sys.modules or (value is not None and is_console(value)):
                    continue
                if issubclass(type(value), ModuleType):  # Its own submodules, and not all that it imports.
                    follow = value.__name__.partition(".")[0] == module.__name__.partition(".")[0]
                else:
                    follow = not _is_pure_callable(value)
                self._guard_entry(f"{label}.{name}", attributes, name, follow=follow)

    def _guard_patchable(self, scope: dict[str, Any], path: tuple[str, ...]) -> None:
        """Guard a function that PyTorch's code finds by a path such as `F.relu`, since users replace those."""
        for depth, name in enumerate(path, 1):
            value = scope.get(name)
            if callable(value):
                self._guard_entry(".".join(path[:depth]), scope, name, follow=not _is_pure_callable(value))
            if not issubclass(type(value), ModuleType):
                return
            scope = vars(value)

    def _visit_class(self, cls: type) -> None:
        """Guard the methods that ran and the class attributes that the code names, here and in the base classes."""
        owner = owner_of_module(cls.__module__)
        if cls.__flags__ & _IMMUTABLE_TYPE or owner is Owner.LANEWORK:
            return
        for base in (*cls.__bases__, type(cls)):
            self._enqueue(base.__name__, base.__name__, base)
        if isinstance(cls, EnumType) and owner is Owner.USER:
            for name, member in cls.__members__.items():  # type: ignore[var-annotated]
                self._enqueue(f"{cls.__name__}.{name}", name, member)
        attributes = vars(cls)
        self._guard_size(cls.__name__, attributes, partial(_class_names_present, self._all_names, attributes))
        for name, value in list(attributes.items()):
            value = unpatched(value, ABSENT)
            if code := _code_of(value):
                is_used = code in self._traced_code
            elif name.startswith("__"):
                is_used = owner in STEP_OWNERS and callable(value)
            elif owner in STEP_OWNERS:
                is_used = name in self._all_names
            else:
                is_used = name in self._step_names and not name.startswith("_")
            if is_used and value is not ABSENT:
                self._guard_lookup(f"{cls.__name__}.{name}", name, partial(attributes.get, name, ABSENT))

    def _visit_container(self, label: str, name: object, container: Any) -> None:
        """Guard and follow every item, since an index or a key may be computed."""
        base = next(base for base in native_objects.CONTAINERS if issubclass(type(container), base))
        length = base.__len__(container)
        if length > _MAX_ITEMS:
            self.guards.unguarded.append(Unguarded(label, f"whose {length:,} items are too many to check in each call"))
        elif base is dict:
            self._visit_dictionary(label, name, container)
        else:
            if base not in (tuple, frozenset):
                self._guard_items(label, name, container)
            for index, item in enumerate(base.__iter__(container)):
                if not (isinstance(container, Set) and isinstance(item, type)):  # A set of classes is only a registry.
                    self._enqueue(f"{label}[{index}]", name, item)

    def _visit_dictionary(self, label: str, name: object, dictionary: dict[Any, Any]) -> None:
        parent, _, last = label.rpartition(".")
        items = list(dict.items(dictionary))
        if len(items) < 2 or last in ("_parameters", "_buffers"):
            self._guard_size(label, dictionary, dictionary.__len__, name)
        else:  # The order matters too.
            self._guard_items(label, name, dictionary)
        if len(items) > _MAX_LABELLED_VALUES and all(type(value) in _LEAF_TYPES for _, value in items):
            self._guard_items(label, name, dict.values(dictionary))
            return
        for key, _ in items:
            if last in MODULE_REGISTRIES:  # The user writes `model.fc`, not `model._modules['fc']`.
                self._guard_entry(f"{parent}.{key}", dictionary, key)
            else:
                self._guard_entry(f"{label}[{repr(key) if type(key) in _LEAF_TYPES else '…'}]", dictionary, key)
                self._enqueue(f"a key of {label}", name, key)

    def _visit_instance(self, label: str, instance: Any) -> None:
        """Follow an object's class, and the slots and attributes that the code names."""
        cls = type(instance)
        self._enqueue(cls.__name__, cls.__name__, cls)
        if package_of_class(cls) == "triton":
            self._kernel_labels.append(f"{label}.")
        may_hold = id(instance) not in self._weakly_held
        if may_hold and not cls.__flags__ & _IMMUTABLE_TYPE:
            self.guards.classes.append((instance, Guard(f"{label}'s class", None, partial(type, instance), cls)))
        for base in cls.__mro__:
            if "__slots__" in vars(base):
                for name, slot in vars(base).items():
                    if name in self._all_names and isinstance(slot, MemberDescriptorType):
                        self._guard_lookup(f"{label}.{name}", name, partial(_slot_value, slot, instance))
        # This does not run the class's own __getattr__. A thread-local has a dictionary for each thread.
        base = threading.local if issubclass(cls, threading.local) else object
        read_attributes = partial(base.__getattribute__, instance, "__dict__")
        try:
            attributes = read_attributes()
        except (AttributeError, TypeError):
            return
        if not isinstance(attributes, dict) or attributes is instance:  # Some dicts are their own __dict__.
            return
        if issubclass(cls, Optimizer):
            self._optimizers.append((label, instance))
            self._guard_attributes(label, attributes, self._step_names - {"param_groups", "state"})
            return
        names = _ANY_NAME if self._user_reads_any_attribute else self._all_names
        if issubclass(cls, SimpleNamespace):
            # Two with the same attributes may be compared with ==, which reads them all without naming any.
            twin_label, twin = self._namespaces.setdefault(frozenset(attributes), (label, attributes))
            if twin is not attributes:
                names = _ANY_NAME
                self._guard_attributes(twin_label, twin, names)
        is_module = issubclass(cls, nn.Module)
        if may_hold and not is_module:
            self.guards.lookups.append(Guard(label, None, read_attributes, attributes))
        self._guard_attributes(label, attributes, names, by_keys=not is_module)

    def _guard_attributes(
        self, label: str, attributes: dict[str, Any], names: Container[str], *, by_keys: bool = False
    ) -> None:
        """Guard which of `names` exist, as `hasattr` could tell, and the value of each that does."""
        read_names = partial(_names_present, names, attributes)
        if by_keys and attributes:  # This also notices one attribute taking the place of another.
            self.guards.items.append((attributes, Guard(label, None, read_names, read_names())))
        else:
            self._guard_size(label, attributes, read_names)
        for name, value in list(attributes.items()):
            if name not in names or name in ("__dict__", "__builtins__", "__spec__", "__loader__"):
                continue
            path = f"{label}.{name}"
            # Most of a model's dictionaries are empty, and guarding each in full would double the cost of a check.
            if name in MODULE_HOOKS and not value:
                self.guards.empty_hooks.append(
                    Guard(path, name, partial(_is_filled, attributes, name), False, attributes)
                )
            elif type(value) is defaultdict and not value:
                # This is scratch space. A GradScaler, for example, fills and replaces its own in each step.
                self._guard_computed(path, name, partial(_is_filled, attributes, name))
            elif name in MODULE_REGISTRIES and not value:
                self._guard_size(path, value, value.__len__, name)
            else:
                self._guard_entry(path, attributes, name)

    def _guard_entry(self, label: str, holder: dict[Any, Any], name: object, *, follow: bool = True) -> None:
        """Guard `holder[name]`, which need not exist, and queue its value."""
        place = id(holder), name
        is_new = place not in self._guarded_entries
        self._guarded_entries.add(place)
        if stored := self._stored_tensors.get(place):
            if stored.guarded and is_new:
                self._guard_computed(label, name, stored.signature)
            return
        read = partial(dict.get, holder, name, ABSENT)
        value = unpatched(read(), ABSENT)
        if is_new:
            self.guards.entries.append(Guard(label, name, read, value, holder))
        if follow:
            self._enqueue(label, name, value)

    def _guard_size(self, label: str, container: Collection[Any], read: Callable[[], Any], name: object = None) -> None:
        """Guard `read()`, which stays the same while the container keeps its length."""
        self.guards.sizes.append((container, Guard(label, name, read, read())))

    def _guard_items(self, label: str, name: object, container: Collection[Any]) -> None:
        """Guard what iterating over the container gives."""
        read = partial(frozenset if isinstance(container, set) else tuple, container)
        self.guards.items.append((container, Guard(label, name, read, read())))

    def _guard_lookup(
        self, label: str, name: object, read: Callable[[], Any], holder: dict[Any, Any] | None = None
    ) -> None:
        """Guard the existing object that `read` returns, and queue it."""
        value = unpatched(read(), ABSENT)
        self.guards.lookups.append(Guard(label, name, read, value, holder))
        self._enqueue(label, name, value)

    def _guard_computed(self, label: str, name: object, read: Callable[[], Any]) -> None:
        self.guards.computed.append(Guard(label, name, read, read()))

    def _guard_contents(self, label: str, name: object, size_bytes: int, fingerprint: Callable[[], Any]) -> None:
        if size_bytes <= _MAX_BYTES:
            self._guard_computed(label, name, fingerprint)
        else:
            description = f"whose {size_bytes / 2**20:,.0f} MiB on the host are too much to check in each call"
            self.guards.unguarded.append(Unguarded(label, description))

    def _skip_if_log(self, value: Any) -> None:
        """Leave unguarded a list of plain values that a hook appends to and never reads.

        Such a list only logs the hook's calls. As with printing, that stops once the step is replayed.
        """
        if type(value) is list and all(isinstance(item, PLAIN) for item in value):
            self._visited[id(value)] = value


def _is_pure_callable(value: Any) -> bool:
    """Return whether this is a callable object of PyTorch's or NumPy's own, such as an operator or a ufunc."""
    cls = type(value)
    return callable(value) and not issubclass(cls, type) and package_of_class(cls) in ("torch", "numpy")


def _imported_modules(code: CodeType, scope: dict[str, Any], computed_names: set[str]) -> list[str]:
    """Return the names of the modules that the code imports, or may look up by name."""
    names = set()
    for name in global_uses(code).imports:
        with suppress(ImportError):  # A relative import outside a package fails in the step too.
            absolute = importlib.util.resolve_name(name, scope.get("__package__"))
            names |= {absolute, absolute.partition(".")[0]}
    used = set(code.co_names)
    if {"sys", "modules"} <= used or {"import_module", "__import__"} & used:
        names.update(strings_in(code.co_consts), computed_names, strings_in(map(scope.get, used)))
    return sorted(names)


def _code_of(attribute: Any) -> CodeType | None:
    """Return the code of a method, a static or class method, or a property that has only a getter."""
    cls = type(attribute)
    if cls is property and attribute.fset is None:
        return _code_of(attribute.fget)
    if cls in (staticmethod, classmethod):
        return _code_of(attribute.__func__)
    return attribute.__code__ if cls is FunctionType else None


def _default_arguments(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})


def _slot_value(slot: MemberDescriptorType, instance: object) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return ABSENT


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _group_of(optimizer: Optimizer, index: int) -> dict[str, Any]:
    groups = optimizer.param_groups
    return groups[index] if index < len(groups) else {}


def _setting_of(optimizer: Optimizer, index: int, name: str) -> Any:
    return _group_of(optimizer, index).get(name, ABSENT)


def _is_filled(attributes: Mapping[str, Any], name: str) -> bool:
    return bool(attributes.get(name))


def _names_present(names: Container[str], attributes: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name in list(attributes) if name in names and not _is_bookkeeping(name))


def _class_names_present(names: set[str], attributes: Mapping[str, Any]) -> frozenset[str]:
    """Return which of `names` a class defines, and its special methods, which Python calls without naming them."""
    return frozenset(
        name
        for name, value in list(attributes.items())
        if (callable(value) if name.startswith("__") else name in names) and unpatched(value, ABSENT) is not ABSENT
    )


def _is_bookkeeping(name: str) -> bool:
    """Python adds these to a namespace by itself."""
    return name in ("__warningregistry__", "__annotations__")
