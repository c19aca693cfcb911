"""The Python state that a host call can read, and what the step stores there before that call.

    optimizer.loss = loss.detach()      a store, which a replay must repeat before
    optimizer.step()                    this host call, since it reads `self.loss`

A host call's code may take another path in any call, so it is not traced. The search follows every name that the
stepper's code holds, through attributes, containers, closures and globals, and the code that these lead to.
"""

import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import ProxyTypes, ref

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..device.torch_private import MODULE_REGISTRIES, storage_identity, user_step_hooks
from .guards.guard_set import ABSENT, same
from .source_lines import STEP_OWNERS, Owner, owner_of, owner_of_module
from .state_tensors import has_plain_memory
from .templates import VALUE_TYPES, ByIdentity, comparable

SCALER_ATTRIBUTES = ("grad_scale", "found_inf")  # A GradScaler sets these on a fused optimizer during its step.

_SEQUENCES = (list, deque, set)
_CONTENTS = "contents"  # The one key of a sequence.
_NAMES_IN_PYTORCH = {"param_groups", "state", "optimizer", "lr_lambdas", "_schedulers", "__call__", "__getitem__"}


@dataclass(frozen=True)
class Place:
    """A dictionary's entry, an object's attribute, or all that a list holds."""

    holder: ByIdentity
    key: object  # As `comparable` gives it.

    @property
    def name(self) -> Any:
        return self.key.value if isinstance(self.key, ByIdentity) else self.key

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.holder.value, Tensor) and self.key == "grad"

    def read(self) -> Any:
        holder = self.holder.value
        if isinstance(holder, dict):
            return dict.get(holder, self.name, ABSENT)
        return tuple(holder) if isinstance(holder, _SEQUENCES) else _attribute(holder, self.name)

    def write(self, value: Any) -> None:
        holder = self.holder.value
        if isinstance(holder, _SEQUENCES):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)
        elif isinstance(holder, dict):
            if value is ABSENT:
                holder.pop(self.name, None)
            else:
                holder[self.name] = value
        elif value is not ABSENT:
            setattr(holder, self.name, value)
        elif self.read() is not ABSENT:
            delattr(holder, self.name)


class HostState:
    """Follows what some steppers can read, through one call of the step."""

    def __init__(self, steppers: Iterable[Any]) -> None:
        self._reaches = {id(stepper): Reach(stepper) for stepper in steppers}
        # What a replay would find in each holder at this point of the call, by the holder's id.
        self._expected: dict[int, dict[Any, Any]] = {}
        self._fingerprints: dict[int, object] = {}
        for reach in self._reaches.values():
            self._accept(reach)

    def names_used_by(self, stepper: object) -> set[str]:
        reach = self._reaches.get(id(stepper))
        return reach.names if reach else set()

    def existed_before(self, value: object) -> bool:
        return id(value) in self._expected

    def stores_for(self, stepper: object, own_parameters: Iterable[Tensor]) -> dict[Place, Any]:
        """Return what the step has stored where this stepper can read it, and the gradients of others' parameters."""
        reach = self._reaches.get(id(stepper))
        if reach is None:
            return {}
        stores = self._stores_in(reach)
        own = set(map(id, own_parameters))
        for tensor in reach.tensors if "grad" in reach.names else ():
            if tensor.is_leaf and tensor.requires_grad and id(tensor) not in own:
                stores[Place(ByIdentity(tensor), "grad")] = tensor.grad
        return stores

    def untracked_changes(self, stepper: object) -> list[object]:
        """Return the stepper's tensors to which the step has given other memory, and the arrays that it has changed."""
        reach = self._reaches.get(id(stepper))
        values = (*reach.tensors, *reach.arrays) if reach else ()
        return [value for value in values if _fingerprint(value) != self._fingerprints[id(value)]]

    def note_host_call(self, stepper: object) -> None:
        """Accept what the stepper can reach as it is now. A replay repeats the stores, and makes the same call."""
        if reach := self._reaches.get(id(stepper)):
            self._accept(reach)

    def remaining_stores(self) -> dict[Place, Any]:
        """Return the stores that no host call has followed."""
        return {place: value for reach in self._reaches.values() for place, value in self._stores_in(reach).items()}

    def _accept(self, reach: "Reach") -> None:
        self._expected |= {id(holder): _entries_of(holder) for holder, _ in reach.holders}
        self._fingerprints |= {id(value): _fingerprint(value) for value in (*reach.tensors, *reach.arrays)}

    def _stores_in(self, reach: "Reach") -> dict[Place, Any]:
        stores = {}
        for holder, is_read in reach.holders:
            before, now = self._expected[id(holder)], _entries_of(holder)
            for key in before | now:
                value = now.get(key, ABSENT)
                if not _is_unchanged(before.get(key, ABSENT), value) and is_read(key):
                    stores[Place(ByIdentity(holder), comparable(key))] = value
        return stores


class Reach:
    """What one stepper's code can reach. Each pass may find more code, whose names the next pass follows."""

    def __init__(self, stepper: Any) -> None:
        self.names = set(_NAMES_IN_PYTORCH)
        self.holders: list[tuple[Any, Callable[[Any], bool]]] = []  # Each with a test of which keys may be read.
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.plain_dictionaries: set[int] = set()  # The ids of the holders whose keys are no attributes.
        self._stepper = stepper
        self.codes: set[CodeType] = set()  # The user's and libraries'.
        roots = [stepper, *(method for cls in _own_classes(type(stepper)) for method in vars(cls).values())]
        if isinstance(stepper, Optimizer):
            roots += user_step_hooks(stepper)
        name_count = 0
        while name_count != len(self.names):
            name_count = len(self.names)
            self.holders, self.tensors, self.arrays = [], [], []
            self._walk(roots)

    def _is_named(self, key: object) -> bool:
        reads_any = "vars" in self.names or "__dict__" in self.names
        return key not in SCALER_ATTRIBUTES and (reads_any or key in self.names)

    def _may_be_computed(self, key: object) -> bool:
        return self._is_named(key) or (key not in SCALER_ATTRIBUTES and "getattr" in self.names)

    def _walk(self, roots: list[Any]) -> None:
        seen: dict[int, object] = {}
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) in ProxyTypes:
                with suppress(ReferenceError):
                    waiting.append(getattr(value.__repr__, "__self__", None))  # The method is bound to the referent.
            elif type(value) is str and "getattr" in self.names:
                self.names.add(value)
            elif id(value) not in seen and not isinstance(value, VALUE_TYPES):
                seen[id(value)] = value
                waiting += self._visit(value)

    def _watch(self, holder: Any, is_read: Callable[[Any], bool] = lambda key: True) -> list[Any]:
        self.holders.append((holder, is_read))
        return [value for key, value in _entries_of(holder).items() if is_read(key)]

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, ref):
            yield value()
        elif isinstance(value, ModuleType):
            if owner_of_module(value.__name__) in STEP_OWNERS:
                yield from self._watch(vars(value), self.names.__contains__)
        elif isinstance(value, type):
            for cls in _own_classes(value):
                yield from self._watch(cls, self.names.__contains__)
        elif owner_of_module(type(value).__module__) is not Owner.LANEWORK:
            yield from self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        owner = owner_of(function.__code__.co_filename)
        if owner in STEP_OWNERS:
            names = names_in(function.__code__)
            self.names |= names
            self.codes.add(function.__code__)
            yield from (function.__defaults__, function.__kwdefaults__)
            yield from self._watch(function.__globals__, names.__contains__)
            for cell in function.__closure__ or ():
                yield from self._watch(cell)
        elif owner is not Owner.LANEWORK:  # It may be a decorator, such as no_grad.
            yield getattr(function, "__wrapped__", None)

    def _visit_instance(self, value: Any) -> Iterator[Any]:
        if isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, (dict, *_SEQUENCES)):
            self.plain_dictionaries.add(id(value))
            yield from self._watch(value)
            yield from value if isinstance(value, dict) else ()
        elif isinstance(value, Tensor):
            if has_plain_memory(value):
                self.tensors.append(value)
            if "requires_grad" in self.names:
                self._watch(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif _slot_names(type(value)):
            yield from self._watch(value, self._is_named)
        yield type(value)
        with suppress(AttributeError):
            is_local = isinstance(value, threading.local)  # Only its own lookup finds this thread's attributes.
            attributes = vars(value) if is_local else object.__getattribute__(value, "__dict__")
            if attributes is not value:
                is_near = value is self._stepper or isinstance(value, Tensor)
                yield from self._watch(attributes, self._may_be_computed if is_near else self._is_named)
            if isinstance(value, nn.Module):
                yield from (attributes[registry] for registry in MODULE_REGISTRIES)


def _entries_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, _SEQUENCES):
        return {_CONTENTS: tuple(holder)}
    if isinstance(holder, type):
        return dict(vars(holder))
    if isinstance(holder, Tensor):
        return {"requires_grad": holder.requires_grad}
    names = ("cell_contents",) if isinstance(holder, CellType) else _slot_names(type(holder))
    return {name: _attribute(holder, name) for name in names}


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return ABSENT


def _is_unchanged(before: Any, now: Any) -> bool:
    """An equal list or dictionary is still a change, since a host call may keep or fill the new one."""
    if type(before) is tuple and type(now) is tuple:
        return len(before) == len(now) and all(map(_is_unchanged, before, now))
    return before is now or (isinstance(now, VALUE_TYPES) and same(before, now))


def _fingerprint(value: Any) -> object:
    """Return where a tensor's values are, since the tape has the changes to them, or a checksum of an array's."""
    if isinstance(value, Tensor):
        return storage_identity(value), value.storage_offset(), value.shape, value.stride()
    return value.shape, zlib.crc32(value.tobytes())


def _own_classes(cls: type) -> list[type]:
    """Return the class and its bases, except for PyTorch's and Python's."""
    return [base for base in cls.__mro__ if owner_of_module(base.__module__) in STEP_OWNERS]


def _slot_names(cls: type) -> list[str]:
    slotted = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for base in slotted for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Return the names and strings in the code, and in the functions and comprehensions inside it."""
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(strings, *inner)
