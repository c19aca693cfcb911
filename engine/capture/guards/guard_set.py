"""Guards: the Python values that a step read when it was recorded. A replay holds only while they stay the same.

`crawler.py` finds them. `hold` runs before every replay, so it first compares everything by identity, in a few
loops that stay in C, and looks closer only if that fails.
"""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, call, is_
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...device.torch_private import TENSOR_HOOKS

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic, range, slice)
ABSENT = object()
_REQUIRES_GRAD = attrgetter("requires_grad")


@dataclass(frozen=True)
class Guard:
    label: str  # How the step reaches it, such as `self.config.dropout`.
    name: object  # The label's last word.
    read: Callable[[], Any]
    value: Any
    holder: dict[Any, Any] | None = None  # If set, `read` looks `name` up in this.
    is_random: bool = False  # It reads a random generator's state.


@dataclass
class Guards:
    entries: list[Guard] = field(default_factory=list)  # Of dictionaries, which objects' attributes are too.
    sizes: list[tuple[Sized, Guard]] = field(
        default_factory=list
    )  # While a container's length holds, so does its guard.
    tensors: list[tuple[Tensor, Guard]] = field(default_factory=list)
    lookups: list[Guard] = field(default_factory=list)  # Each reads an object from a class, a slot or a closure.
    hookless: list[Guard] = field(default_factory=list)  # They hold as long as no hook is registered anywhere.
    others: list[Guard] = field(default_factory=list)  # Each works a value out anew.
    streams: list[Guard] = field(
        default_factory=list
    )  # Iterators and random generators. Only the step may not use them.
    generators: list[torch.Generator] = field(default_factory=list)
    refresh: Callable[[], "Guards"] | None = None

    def __post_init__(self) -> None:
        self._holders = [guard.holder for guard in self.entries]
        self._names, self._values = [guard.name for guard in self.entries], [guard.value for guard in self.entries]
        self._reads, self._found = [guard.read for guard in self.lookups], [guard.value for guard in self.lookups]
        self._sized, self._tensors = [sized for sized, _ in self.sizes if sized], [tensor for tensor, _ in self.tensors]
        self._empty = [sized for sized, _ in self.sizes if not sized]
        self._facts, self._hooks_made = self._read_facts(), RemovableHandle.next_id

    def hold(self) -> bool:
        if (
            self._hooks_made == RemovableHandle.next_id
            and all(map(is_, map(dict.get, self._holders, self._names, repeat(ABSENT)), self._values))  # type: ignore[arg-type]
            and all(map(is_, map(call, self._reads), self._found))
            and self._read_facts() == self._facts
            and all(same(guard.read(), guard.value) for guard in self.others)
        ):
            return True
        if next(self.changed(), None):
            return False
        # What was replaced is equal. If it can change in place, it must be followed from now on.
        replaced = (value for guard in (*self.entries, *self.lookups) if (value := guard.read()) is not guard.value)
        if self.refresh and not (self._read_facts() == self._facts and all(map(_is_immutable, replaced))):
            vars(self).update(vars(self.refresh()))
        self._values, self._found = ([guard.read() for guard in some] for some in (self.entries, self.lookups))
        self._hooks_made = RemovableHandle.next_id
        return True

    def changed(self) -> Iterator[Guard]:
        every = (
            *self.entries,
            *(guard for _, guard in (*self.sizes, *self.tensors)),
            *self.lookups,
            *self.hookless,
            *self.others,
        )
        return (guard for guard in every if not same(guard.read(), guard.value))

    @contextmanager
    def watching_iterators(self) -> Iterator[list[Guard]]:
        """The list is filled, at the end, with those that the block advanced."""
        before, advanced = [guard.read() for guard in self.streams], list[Guard]()
        yield advanced
        advanced += [guard for guard, value in zip(self.streams, before, strict=True) if not same(guard.read(), value)]

    def _read_facts(self) -> tuple[object, ...]:
        tensors = self._tensors
        sizes = any(self._empty), list(map(len, self._sized))
        return sizes, list(map(Tensor.data_ptr, tensors)), list(map(_REQUIRES_GRAD, tensors))


def tensor_facts(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.requires_grad, *(bool(getattr(tensor, hooks)) for hooks in TENSOR_HOOKS)


def same(one: Any, other: Any) -> bool:
    """The very same object, or equal plain values in the same containers."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, (*PLAIN, frozenset, MethodType)):
        return bool(one == other or (one != one and other != other))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and (all(map(is_, one, other)) or all(map(same, one, other)))
    return type(one) is dict and same(list(one.items()), list(other.items()))


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, PLAIN)
