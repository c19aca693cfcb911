"""Tracks which tensors hold real values, and computes a value only when Python reads it.

known      small tensors, such as labels and position ids. Operators on them really run.
deferred   large tensors that follow from known ones, such as images and masks. They are computed if they are read.
unknown    the trained weights, and all that follows from them. They have no memory of their own.

Python gets a placeholder if it reads an unknown value. A step that does so every time cannot be replayed anyway.
"""

import mmap
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT_BYTES = 64
_MIN_ARENA_BYTES = 2**28
_LINUX_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.


@dataclass(frozen=True, eq=False)
class _DeferredCall:
    run: Callable[[], None]
    reads: frozenset[UntypedStorage]
    writes: frozenset[UntypedStorage]


class ValueTracker:
    """Knows the state of each storage. One that it has not been told about is known."""

    def __init__(self) -> None:
        self.has_read_unknown = False
        self._unknown: WeakSet[UntypedStorage] = WeakSet()
        self._deferred: set[UntypedStorage] = set()
        self._calls: list[_DeferredCall] = []
        self._arena = UntypedStorage()
        self._arena_offset = 0

    def is_unknown(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._unknown

    def is_deferred(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._deferred

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Make these tensors, and all that share their memory, unknown from now on."""
        self._unknown.update(tensor.untyped_storage() for tensor in tensors)

    def defer(self, run: Callable[[], None], reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Keep a call, to run it if one of the tensors that it writes is ever read."""
        call = _DeferredCall(run, _storages_of(reads), _storages_of(writes))
        self._calls.append(call)
        self._deferred |= call.writes

    def compute(self, tensors: Iterable[Tensor]) -> None:
        """Run the deferred calls that these tensors depend on."""
        needed = {storage for storage in _storages_of(tensors) & self._deferred if storage not in self._unknown}
        if not needed:
            return
        due, remaining = [], []
        for call in reversed(self._calls):
            if needed.isdisjoint(call.writes):
                remaining.append(call)
            else:
                due.append(call)
                needed |= call.reads
        self._calls = remaining[::-1]
        self._deferred = {storage for call in remaining for storage in call.writes}
        for call in reversed(due):
            call.run()

    def unknown_storage(self, size_bytes: int) -> UntypedStorage:
        """Return a storage with an address of its own, which overlaps the others in memory that is never written."""
        self._arena_offset += _ALIGNMENT_BYTES
        if self._arena_offset + size_bytes > self._arena.nbytes():
            self._arena, self._arena_offset = _untouched_memory(max(2 * size_bytes, _MIN_ARENA_BYTES)), 0
        storage = self._arena[self._arena_offset : self._arena_offset + size_bytes]
        self._unknown.add(storage)
        return storage


def _storages_of(tensors: Iterable[Tensor]) -> frozenset[UntypedStorage]:
    return frozenset(tensor.untyped_storage() for tensor in tensors)


def _untouched_memory(size_bytes: int) -> UntypedStorage:
    """Return address space that reads as zeros. It may be larger than the machine's memory."""
    if sys.platform == "linux":
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE)
    else:
        pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
