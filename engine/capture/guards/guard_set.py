"""Guards: the Python values that a step read when it was recorded. A replay is valid only while they stay the same.

`builder.py` finds them. `Guards.hold` runs before every replay, and a large model has thousands of guards. So it first
checks that nothing at all was replaced, in a few loops that stay in C, and compares values only if that check fails.
"""

from collections.abc import Callable, Collection, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter, call, is_
from types import CellType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...device.patches import unpatched
from ...device.torch_private import TENSOR_HOOKS, StorageWeakRef

# Immutable types that are compared by value.
PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic, range, slice)
ABSENT = object()  # The value of a key or an attribute that does not exist.
_REQUIRES_GRAD, _DTYPE, _SHAPE = map(attrgetter, ("requires_grad", "dtype", "shape"))


@dataclass(frozen=True)
class Guard:
    """One value that the step depends on. The guard holds while `read()` gives the same as `value`."""

    label: str  # How the step reaches the value, such as `self.config.dropout`.
    name: object  # The last attribute or key in the label.
    read: Callable[[], Any]
    value: Any
    holder: dict[Any, Any] | None = None  # If set, `read` looks `name` up in this dictionary.
    is_random: bool = False  # Whether `read` gives a random generator's state.


@dataclass(frozen=True)
class Unguarded:
    """An object that the step uses, and that no guard can cover. It is a graph break."""

    label: str
    description: str  # What the object is, and why that is a problem.
    advice: str = "Read it outside the step, and pass in what the step needs as a tensor"


@dataclass
class Guards:
    """All of a step's guards, grouped by the cheapest way to tell that they still hold."""

    # Dictionary entries, which include the attributes of most objects. Checked by identity.
    entries: list[Guard] = field(default_factory=list)
    # Guards that hold as long as their container keeps its length.
    sizes: list[tuple[Sized, Guard]] = field(default_factory=list)
    # Guards that hold as long as iterating over their container gives the same objects.
    items: list[tuple[Collection[Any], Guard]] = field(default_factory=list)
    # Guards that hold as long as their object keeps its class.
    classes: list[tuple[object, Guard]] = field(default_factory=list)
    # Checked by address and layout. A tensor's values may change, since a replay reads its memory.
    tensors: list[tuple[Tensor, Guard]] = field(default_factory=list)
    # Class attributes, slots and closure cells. Read through a function, and checked by identity.
    lookups: list[Guard] = field(default_factory=list)
    # Modules' empty hook dictionaries. They hold as long as the entry is still empty.
    empty_hooks: list[Guard] = field(default_factory=list)
    # Values that must be computed anew for every check, such as an array's checksum.
    computed: list[Guard] = field(default_factory=list)
    # Iterators, files and Python's random generators. `hold` ignores them: only the step itself must not advance them.
    iterators: list[Guard] = field(default_factory=list)
    # The torch generators that the step can reach. They are not guarded; the recorder follows their state.
    generators: list[torch.Generator] = field(default_factory=list)
    unguarded: list[Unguarded] = field(default_factory=list)
    # The call's own tensors and containers that the step can also reach through its state.
    reached_arguments: list[object] = field(default_factory=list)
    # Builds the guards again from the objects as they are now.
    rebuild: Callable[[], "Guards"] | None = None

    def __post_init__(self) -> None:
        """Lay the guards out as parallel lists for `hold`. Guards that are appended later are not in them."""
        self._entry_holders = [guard.holder for guard in self.entries]
        self._entry_names = [guard.name for guard in self.entries]
        self._entry_values = [guard.value for guard in self.entries]
        self._lookup_reads = [guard.read for guard in self.lookups]
        self._lookup_values = [guard.value for guard in self.lookups]
        self._filled_containers = [container for container, _ in self.sizes if container]
        self._filled_containers += [container for container, _ in self.items]
        self._empty_containers = [container for container, _ in self.sizes if not container]
        self._iterated = [container for container, _ in self.items]
        self._items = list(chain.from_iterable(self._iterated))
        self._instances = [instance for instance, _ in self.classes]
        self._tensors = [tensor for tensor, _ in self.tensors]
        self._strided_tensors = [tensor for tensor in self._tensors if tensor.dim() > 1]
        self._sizes_and_addresses = self._read_sizes_and_addresses()
        self._tensor_hooks = self._read_tensor_hooks()
        self._hook_holders = [guard.holder for guard in self.empty_hooks]
        self._hook_names = [guard.name for guard in self.empty_hooks]
        self._hook_counter = RemovableHandle.next_id  # PyTorch increments it for every hook that is registered.

    def hold(self) -> bool:
        """Return whether every guarded value is the same as when the step was recorded."""
        if (
            (self._hook_counter == RemovableHandle.next_id or self._hooks_hold())
            and not any(map(dict.get, self._hook_holders, self._hook_names))  # type: ignore[arg-type]
            and all(map(is_, self._read_entries(), self._entry_values))
            and all(map(is_, map(call, self._lookup_reads), self._lookup_values))
            and self._read_sizes_and_addresses() == self._sizes_and_addresses
            and all(map(is_, chain.from_iterable(self._iterated), self._items))
            and all(same(guard.read(), guard.value) for guard in self.computed)
        ):
            return True
        if next(self.changed(), None):
            return False
        self._accept_equal_replacements()
        return True

    def changed(self) -> Iterator[Guard]:
        """Yield the guards that no longer hold. This is the slow, exact check."""
        guards = (
            *self.entries,
            *(guard for _, guard in self.sizes),
            *(guard for _, guard in self.items),
            *(guard for _, guard in self.classes),
            *(guard for _, guard in self.tensors),
            *self.lookups,
            *self.empty_hooks,
            *self.computed,
        )
        return (guard for guard in guards if not same(unpatched(guard.read(), ABSENT), guard.value))

    @contextmanager
    def watching_iterators(self) -> Iterator[list[Guard]]:
        """Yield a list that, once the block has ended, holds the iterators and generators that it advanced."""
        positions = [guard.read() for guard in self.iterators]
        advanced: list[Guard] = []
        yield advanced
        for guard, position in zip(self.iterators, positions, strict=True):
            if not same(guard.read(), position):
                advanced.append(guard)

    def _hooks_hold(self) -> bool:
        """After a hook was registered somewhere, as every recording does, check that no tensor has got its first."""
        if self._read_tensor_hooks() != self._tensor_hooks:
            return False
        self._hook_counter = RemovableHandle.next_id
        return True

    def _read_tensor_hooks(self) -> list[list[bool]]:
        return [list(map(bool, map(attrgetter(kind), self._tensors))) for kind in TENSOR_HOOKS]

    def _accept_equal_replacements(self) -> None:
        """Make the fast check pass again after objects were replaced with equal ones."""
        if self.rebuild and self._needs_rebuild():
            vars(self).update(vars(self.rebuild()))
        self._entry_values = list(self._read_entries())
        self._items = list(chain.from_iterable(self._iterated))
        self._lookup_values = [guard.read() for guard in self.lookups]
        self._hook_counter = RemovableHandle.next_id

    def _needs_rebuild(self) -> bool:
        """A new list or dictionary can change in place later, so it needs guards of its own."""
        if self._read_sizes_and_addresses() != self._sizes_and_addresses:
            return True
        for guard in chain(self.entries, self.lookups):
            value = unpatched(guard.read(), ABSENT)
            if value is not guard.value and not _is_immutable(value):
                return True
        items = zip(chain.from_iterable(self._iterated), self._items, strict=True)
        return any(item is not old and not _is_immutable(item) for item, old in items)

    def _read_entries(self) -> Iterator[Any]:
        return map(dict.get, self._entry_holders, self._entry_names, repeat(ABSENT))  # type: ignore[arg-type]

    def _read_sizes_and_addresses(self) -> tuple[object, ...]:
        return (
            any(self._empty_containers),
            list(map(len, self._filled_containers)),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_REQUIRES_GRAD, self._tensors)),
            list(map(_DTYPE, self._tensors)),
            list(map(_SHAPE, self._tensors)),
            list(map(Tensor.stride, self._strided_tensors)),
            list(map(type, self._instances)),
        )


def tensor_state(tensor: Tensor) -> tuple[object, ...]:
    """Return what a tensor's guard compares: its address and layout, and whether it has each kind of hook."""
    has_hooks = [bool(getattr(tensor, hooks)) for hooks in TENSOR_HOOKS]
    location: object = tensor.data_ptr()
    if tensor.is_cpu:  # A replay follows the storage there, whose address changes if it moves to shared memory.
        location = StorageWeakRef(tensor.untyped_storage()).cdata, tensor.storage_offset()
    return location, tensor.requires_grad, tensor.dtype, tuple(tensor.shape), tensor.stride(), *has_hooks


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return ABSENT


def same(left: Any, right: Any) -> bool:
    """Return whether these are one object, equal plain values, or lists, tuples or dicts of such. NaN equals NaN."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if issubclass(type(left), (*PLAIN, frozenset, MethodType)):
        return bool(left == right or (left != left and right != right))
    if issubclass(type(left), list | tuple):
        return len(left) == len(right) and (all(map(is_, left, right)) or all(map(same, left, right)))
    return type(left) is dict and same(list(left.items()), list(right.items()))


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, PLAIN)
