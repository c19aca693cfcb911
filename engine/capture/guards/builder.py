"""Finds the guards for a step, from the code that it ran.

It starts at the step, its arguments, and the globals of that code. It follows closures, containers, objects, classes
and modules, but only those attributes whose names occur in the code. So in

    loss = model(x) / config.loss.temperature

it guards `config`, `config.loss` and `config.loss.temperature`, and leaves `config.epoch` alone.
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
from .guard_set import ABSENT, PLAIN, Guard, Guards, tensor_facts

# Beyond these, something is data. Its size is guarded, and the audit watches the rest.
_MOST_ITEMS, _MOST_BYTES = 20_000, 4 * 2**20
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# What every module has, less what a call of it depends on. Making a module in the step would name all of these.
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_REGISTRIES, *MODULE_HOOKS}
_NUMPY_RANDOM = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_RANDOM = (random.Random, *_NUMPY_RANDOM)
_NOT_FOLLOWED = (*PLAIN, Enum, CodeType, logging.Logger, io.IOBase)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A place where each call leaves tensors that it made, as in `self.last_attention = weights`."""

    holder: dict[Any, Any]
    name: object
    guarded: bool = True

    def is_at(self, holder: object, name: object) -> bool:
        return holder is self.holder and name == self.name

    def outline(self) -> object:
        """The step could tell this much of the last call's, without using their values."""
        leaves, structure = tree_flatten(self.holder.get(self.name))
        return str(structure), [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in leaves]


def build_guards(
    code: CodeTracer,
    roots: Mapping[str, Any],
    device: torch.device,
    stashes: Collection[StoredTensor],
    skip: Iterable[object] = (),
) -> Guards:
    """`skip` holds a call's own arguments, which the next call replaces."""
    crawler = _Crawler(code, device, stashes, skip)
    for label, root in roots.items():
        crawler.crawl(label, root)
    for hooks in global_hooks():
        crawler.crawl("a global hook", list(hooks.values()))
    if {"environ", "getenv"} & code.names(*STEP_OWNERS):
        crawler.crawl("os.environ", os.environ)
    for ran, scope in code.scopes.items():
        crawler.follow_globals(ran, scope)
    for found in code.objects():
        crawler.crawl(type(found).__name__, found)
    crawler.crawl("", None)
    return replace(crawler.guards, refresh=partial(build_guards, code, roots, device, stashes))


class _Crawler:
    def __init__(
        self, code: CodeTracer, device: torch.device, stashes: Collection[StoredTensor], skip: Iterable[object]
    ) -> None:
        self.guards = Guards()
        self._ran, self._names, self._own_names = code.scopes, code.names() - _BOOKKEEPING, code.names(*STEP_OWNERS)
        self._device, self._stashes, self._strings = device, stashes, code.strings()
        self._seen = {id(one): one for one in skip}
        self._entered: set[tuple[int, object]] = set()
        self._waiting: deque[tuple[str, object, Any]] = deque()  # Nearest first, which gives the shortest labels.

    def crawl(self, label: str, root: Any) -> None:
        self._waiting.append((label, label, root))
        while self._waiting:
            label, name, value = self._waiting.popleft()
            if id(value) not in self._seen and not isinstance(value, _NOT_FOLLOWED):
                self._seen[id(value)] = value
                self._visit(label, name, value)

    def follow_globals(self, code: CodeType, scope: dict[str, Any], tallies: Collection[str] = ()) -> None:
        if owner_of(code.co_filename) in STEP_OWNERS:
            for one in _instructions(code):
                if one.opname.endswith("_GLOBAL") and one.argval in tallies:
                    self._tally(one.argval, scope.get(one.argval))
                if one.opname.endswith("_GLOBAL"):
                    self._entry(one.argval, scope, one.argval)
                elif one.opname == "IMPORT_NAME":
                    self._waiting.append((one.argval, one.argval, sys.modules.get(one.argval)))

    def _visit(self, label: str, name: object, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(label, name, value)
        elif isinstance(value, np.ndarray):
            self._other(label, name, partial(_contents, value))
        elif isinstance(value, torch.Generator):
            self.guards.generators += [value] * (value.device.type == self._device.type)
        elif position := self._position_of(value):
            self.guards.streams.append(Guard(label, name, position, None, is_random=isinstance(value, _RANDOM)))
        elif isinstance(value, FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, type | ModuleType):
            self._visit_namespace(label, value)
        elif _owner_of_module(type(value).__module__) is not Owner.LANEWORK:
            self._waiting.extend((label, name, part) for part in _parts_of(value))
            self._visit_container(label, name, value)
            self._visit_object(label, value)

    def _visit_tensor(self, label: str, name: object, tensor: Tensor) -> None:
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or has_own_dispatch(tensor)
            or nn.parameter.is_lazy(tensor)
        ):
            return
        self.guards.tensors.append((tensor, Guard(label, name, partial(tensor_facts, tensor), tensor_facts(tensor))))
        if tensor.is_cpu and self._device.type != "cpu":  # A GPU's tape freezes what it takes from the host.
            self._other(label, name, lambda: _contents(tensor.detach().reshape(-1).view(torch.uint8).numpy()))
        self._waiting.extend((f"{label}'s hooks", name, getattr(tensor, hooks)) for hooks in TENSOR_HOOKS)
        for attribute in self._own_names.intersection(vars(tensor)):
            self._entry(f"{label}.{attribute}", vars(tensor), attribute)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        code = function.__code__
        if code not in self._ran:
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        defaults |= function.__kwdefaults__ or {}
        tallies = _only_appended_to(code) if "hook" in label else ()
        for name in tallies:
            self._tally(name, _inside(cells[name]) if name in cells else defaults.get(name))
        if owner_of(code.co_filename) not in STEP_OWNERS:  # A decorator, perhaps, around the user's function.
            self._waiting.extend((label, label, inner) for cell in cells.values() if callable(inner := _inside(cell)))
            return
        for name, cell in cells.items():
            self._lookup(name, name, partial(_inside, cell))
        self._waiting.extend((name, name, value) for name, value in defaults.items())
        self.follow_globals(code, function.__globals__, tallies)
        for attribute in self._own_names.intersection(vars(function)):
            self._entry(f"{function.__name__}.{attribute}", vars(function), attribute)

    def _visit_namespace(self, label: str, space: type | ModuleType) -> None:
        if isinstance(space, EnumType):
            return
        if isinstance(space, ModuleType):
            if _owner_of_module(space.__name__) in STEP_OWNERS:
                self._attributes(label, vars(space), self._own_names)
            return
        self._waiting.extend((base.__name__, base.__name__, base) for base in space.__bases__)
        if _owner_of_module(space.__module__) in STEP_OWNERS:
            attributes = vars(space)
            self._size(space.__name__, attributes, partial(_named_among, self._own_names, attributes))
            for name, value in attributes.items():
                code = getattr(value.fget if isinstance(value, property) else value, "__code__", None)
                if code in self._ran if code else name in self._names and not name.startswith("__"):
                    self._lookup(f"{space.__name__}.{name}", name, partial(attributes.get, name, ABSENT))

    def _visit_container(self, label: str, name: object, value: Any) -> None:
        if not isinstance(value, dict | list | tuple | deque | set | frozenset | bytearray):
            return
        if isinstance(value, dict) or len(value) > _MOST_ITEMS:
            self._size(label, value, value.__len__, name)
        if len(value) > _MOST_ITEMS:
            return
        if isinstance(value, dict):
            for key in list(value):
                owner, _, last = label.rpartition(".")
                registered = last in _REGISTRIES
                self._entry(f"{owner}.{key}" if registered else f"{label}[{key!r}]", value, key)
            return
        if not isinstance(value, tuple | frozenset):
            self._other(label, name, partial(frozenset if isinstance(value, set) else tuple, value))
        items = (entry for entry in enumerate(value) if not (isinstance(value, Set) and isinstance(entry[1], type)))
        self._waiting.extend((f"{label}[{index}]", name, item) for index, item in items)  # Not a registry of classes.

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        self._waiting.append((kind.__name__, kind.__name__, kind))
        if isinstance(value, Optimizer):
            self._visit_optimizer(label, value)
            return
        if isinstance(value, contextvars.ContextVar):
            self._lookup(label, label, partial(value.get, None))
        for name in (name for base in kind.__mro__ if "__slots__" in vars(base) for name in vars(base)):
            if name in self._names and isinstance(getattr(kind, name, None), MemberDescriptorType):
                self._lookup(f"{label}.{name}", name, partial(getattr, value, name, ABSENT))
        with suppress(AttributeError):
            if (attributes := object.__getattribute__(value, "__dict__")) is not value and isinstance(attributes, dict):
                self._attributes(
                    label,
                    attributes,
                    attributes.keys() - _BOOKKEEPING | self._names if self._reads_all else self._names,
                )

    def _visit_optimizer(self, label: str, optimizer: Optimizer) -> None:
        """It steps for real in every replay, so a learning rate or a count matters only if the step asks for it."""
        self._attributes(label, vars(optimizer), self._own_names - {"param_groups", "state"})
        for index, group in enumerate(optimizer.param_groups):
            self._attributes(f"{label}.param_groups[{index}]", group, self._own_names | {"params"})
        for state in optimizer.state.values() if "state" in self._own_names else ():
            if isinstance(state, dict):
                self._attributes(f"{label}.state[…]", state, self._strings)

    @cached_property
    def _reads_all(self) -> bool:
        return any("__dict__" in code.co_names and owner_of(code.co_filename) is Owner.USER for code in self._ran)

    def _position_of(self, value: Any) -> Callable[[], object] | None:
        """For what moves on when it is used, how to tell how far it is."""
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return value.getstate
        if isinstance(value, _NUMPY_RANDOM):
            return partial(pickle.dumps, value)
        if isinstance(value, itertools.count):
            return value.__repr__
        if isinstance(value, GeneratorType) and value.gi_code in self._ran:
            return object  # Its code ran, so it counts as moved.
        if isinstance(value, Iterator) and type(value).__module__ == "builtins":
            return partial(length_hint, value)
        return None

    def _attributes(self, label: str, attributes: dict[str, Any], names: set[str]) -> None:
        self._size(label, attributes, partial(_named_among, names, attributes))
        for name in [name for name in attributes if name in names and name not in ("__dict__", "__builtins__")]:
            # Most of a model's dictionaries are empty, and guarding each in full would double the cost of a call.
            if name in MODULE_HOOKS and not attributes[name]:
                self.guards.hookless.append(
                    Guard(f"{label}.{name}", name, partial(_is_filled, attributes, name), False)
                )
            elif isinstance(attributes[name], defaultdict) and not attributes[name]:
                # It is scratch space, which a GradScaler, for one, fills and replaces in each step.
                self._other(f"{label}.{name}", name, partial(_is_filled, attributes, name))
            elif name in _REGISTRIES and not attributes[name]:
                self._size(f"{label}.{name}", attributes[name], attributes[name].__len__, name)
            else:
                self._entry(f"{label}.{name}", attributes, name)

    def _entry(self, label: str, holder: dict[Any, Any], name: object) -> None:
        if (id(holder), name) in self._entered:
            return
        self._entered.add((id(holder), name))
        if stash := next((stash for stash in self._stashes if stash.is_at(holder, name)), None):
            if stash.guarded:
                self._other(label, name, stash.outline)
            return
        read = partial(dict.get, holder, name, ABSENT)
        self.guards.entries.append(Guard(label, name, read, read(), holder))
        self._waiting.append((label, name, read()))

    def _size(self, label: str, container: Collection[Any], read: Callable[[], Any], name: object = None) -> None:
        self.guards.sizes.append((container, Guard(label, name, read, read())))

    def _lookup(self, label: str, name: object, read: Callable[[], Any]) -> None:
        self.guards.lookups.append(Guard(label, name, read, read()))
        self._waiting.append((label, name, read()))

    def _other(self, label: str, name: object, read: Callable[[], Any]) -> None:
        self.guards.others.append(Guard(label, name, read, read()))

    def _tally(self, name: str, value: Any) -> None:
        """A hook may count its calls in a list that it never reads. Like printing, that stops with the replay."""
        if type(value) is list and id(value) not in self._seen and all(isinstance(item, PLAIN) for item in value):
            self._seen[id(value)] = value


def _parts_of(value: Any) -> list[Any]:
    """What a wrapper holds where no attribute dictionary shows it."""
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
    return [value()] if isinstance(value, weakref.ref) else []


def _is_filled(attributes: Mapping[str, Any], name: str) -> bool:
    return bool(attributes.get(name))


def _named_among(names: set[str], attributes: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name in attributes if name in names)


def _contents(array: np.ndarray[Any, Any]) -> object:
    small = array.nbytes <= _MOST_BYTES
    return array.shape, str(array.dtype), zlib.crc32(array.tobytes()) if small else None


def _inside(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has no value yet.
        return ABSENT


def _owner_of_module(name: str) -> Owner:
    module = sys.modules.get(name)
    if module and (path := vars(module).get("__file__")):
        return owner_of(path)
    # With no file, it is either built in or from a notebook, or a module that was made at run time.
    return Owner.PYTHON if name.partition(".")[0] in (*sys.stdlib_module_names, "torch") else Owner.USER


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if isinstance(one.argval, str | tuple)]


def _only_appended_to(code: CodeType) -> set[str]:
    uses = [(one.argval, following.argval) for one, following in itertools.pairwise([*_instructions(code)] * 2)]
    return {name for name, use in uses if use == "append"} - {name for name, use in uses if use != "append"}
