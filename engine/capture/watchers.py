"""Further care that a recording can take of the memory that its operations touch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..device.torch_private import StorageWeakRef
from ..errors import GraphBreak, SourceLine
from ..tape.tape import Operation

_PATTERN = 0x5A
_UNSEEN = (
    "something outside PyTorch's dispatcher, such as a C++ extension that uses data_ptr(), writes {what}, "
    "and that cannot be recorded. Register it with torch.library.custom_op, and name what it changes in mutates_args"
)


class Watcher:
    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """The operation is about to run."""

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """It has run."""

    def end_segment(self) -> None:
        """A host call comes next, or the step is over."""

    def begin_segment(self) -> None:
        """A host call has returned."""


class Undo(Watcher):
    """Copies what the step writes, though it was there before and is no known part of the state."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        self._passed = {_key(tensor) for tensor in known}
        self._copies: list[tuple[Tensor, Tensor]] = []

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in written:
            if _key(tensor) not in self._passed:
                self._passed.add(_key(tensor))
                self._copies.append((_bytes(tensor), _bytes(tensor).clone()))

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        self._passed.update(map(_key, made))

    def undo(self) -> None:
        for memory, copy in self._copies:
            memory[: len(copy)].copy_(copy)


@dataclass(frozen=True)
class _Checksum:
    value: Tensor
    lines: tuple[SourceLine, ...] = ()  # Of the operation that last touched the memory.


class HiddenWrites(Watcher):
    """Finds memory that changed between two operations, by a checksum of it. `lasting` is checked even if untouched."""

    def __init__(self, lasting: Iterable[Tensor]) -> None:
        self._lasting = list(lasting)
        self._sums: dict[StorageWeakRef, _Checksum] = {}
        self._suspicions: list[tuple[Tensor, GraphBreak]] = []  # A GPU is asked only at the end.
        self.begin_segment()

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in touched:
            self._compare(tensor, f"a tensor that {operation.kind} then reads", str(operation.origin), operation.lines)

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in (*made, *written):
            if "empty" in operation.kind:  # It may hold the last step's result, which a write would not change.
                _bytes(tensor).fill_(_PATTERN)
            self._sums[_key(tensor)] = _Checksum(_checksum(tensor), operation.lines)

    def end_segment(self) -> None:
        for tensor in self._lasting:
            self._compare(tensor, f"a tensor of shape {tuple(tensor.shape)}", "the step", ())

    def begin_segment(self) -> None:
        self._sums = {_key(tensor): _Checksum(_checksum(tensor)) for tensor in self._lasting}

    def graph_breaks(self) -> list[GraphBreak]:
        return [blocker for changed, blocker in self._suspicions if changed]

    def _compare(self, tensor: Tensor, what: str, subject: str, lines: tuple[SourceLine, ...]) -> None:
        last, now = self._sums.get(_key(tensor)), _Checksum(_checksum(tensor), lines)
        if last:
            between = tuple(dict.fromkeys((*last.lines[:1], *lines[:1])))
            what += ", between these lines" * (len(between) > 1)
            self._suspicions.append((last.value != now.value, GraphBreak(_UNSEEN.format(what=what), subject, between)))
        self._sums[_key(tensor)] = now


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> Tensor:
    memory = _bytes(tensor)
    return (memory if len(memory) % 4 else memory.view(torch.int32)).sum(
        dtype=torch.int32
    )  # It wraps around, and copies nothing.
