"""Watchers, which the recorder calls around each operation with the real tensors that it touches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from ..device.torch_private import StorageWeakRef
from ..errors import GraphBreak, SourceLine
from ..runtime.generators import RandomGenerator
from ..runtime.snapshot import Snapshot, storage_bytes
from ..runtime.step import default_generators
from ..tape.tape import Operation

_FILL_BYTE = 0x5A
_HIDDEN_WRITE = (
    "something outside PyTorch's dispatcher, such as a C++ extension that uses data_ptr(), writes {what}, "
    "and that cannot be recorded. Register it with torch.library.custom_op, and name what it changes in mutates_args"
)


class Watcher:
    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Called just before an operation runs."""

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Called just after an operation has run."""

    def end_segment(self) -> None:
        """Called when recording pauses, as for a host call, and when the step ends."""

    def begin_segment(self) -> None:
        """Called when recording resumes."""


class UndoLog(Watcher):
    """Saves each existing storage just before the step first writes to it, and each generator before its first draw."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocated: set[StorageWeakRef] = set()
        self.snapshot = Snapshot(generators=default_generators(device))

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in written:
            if storage_key(tensor) not in self._allocated:
                self.snapshot.add_tensor(storage_bytes(tensor))
        generator = operation.argument("generator")
        if isinstance(generator, RandomGenerator):
            self.snapshot.add_generator(generator)

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        self._allocated.update(map(storage_key, made))


@dataclass(frozen=True)
class _Checksum:
    value: Tensor
    lines: tuple[SourceLine, ...] = ()  # Of the operation that last touched the storage.


class HiddenWriteDetector(Watcher):
    """Finds writes that bypass the dispatcher, by comparing a checksum of each storage between its operations."""

    def __init__(self, persistent: Iterable[Tensor]) -> None:
        """The tensors in `persistent` are checked even if no operation touches them."""
        self._persistent = list(persistent)
        self._checksums: dict[StorageWeakRef, _Checksum] = {}
        # Each comparison stays a tensor until the end, so that recording does not wait for the GPU.
        self._comparisons: list[tuple[Tensor, GraphBreak]] = []
        self.begin_segment()

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in touched:
            self._compare(tensor, f"a tensor that {operation.kind} then reads", str(operation.origin), operation.lines)

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in (*made, *written):
            if "empty" in operation.kind:  # The memory may hold last step's result, which a write would not change.
                storage_bytes(tensor).fill_(_FILL_BYTE)
            self._checksums[storage_key(tensor)] = _Checksum(_checksum(tensor), operation.lines)

    def end_segment(self) -> None:
        for tensor in self._persistent:
            self._compare(tensor, f"a tensor of shape {tuple(tensor.shape)}", "the step", ())

    def begin_segment(self) -> None:
        self._checksums = {storage_key(tensor): _Checksum(_checksum(tensor)) for tensor in self._persistent}

    def graph_breaks(self) -> list[GraphBreak]:
        if not self._comparisons:
            return []
        flags, graph_breaks = zip(*self._comparisons, strict=True)
        return list(compress(graph_breaks, torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()))

    def _compare(self, tensor: Tensor, what: str, subject: str, lines: tuple[SourceLine, ...]) -> None:
        previous = self._checksums.get(storage_key(tensor))
        current = self._checksums[storage_key(tensor)] = _Checksum(_checksum(tensor), lines)
        if previous is None:
            return
        surrounding_lines = tuple(dict.fromkeys((*previous.lines[:1], *lines[:1])))
        if len(surrounding_lines) > 1:
            what += ", between these lines"
        graph_break = GraphBreak(_HIDDEN_WRITE.format(what=what), subject, surrounding_lines)
        self._comparisons.append((previous.value != current.value, graph_break))


def storage_key(tensor: Tensor) -> StorageWeakRef:
    """Identify a tensor's storage without keeping it alive."""
    return StorageWeakRef(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> Tensor:
    memory = storage_bytes(tensor)
    words = memory if len(memory) % 4 else memory.view(torch.int32)
    return words.sum(dtype=torch.int32)  # The sum wraps around, and needs no wider copy.
