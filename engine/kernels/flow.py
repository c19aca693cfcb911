"""A tape while kernel rules edit it: who made a value, who reads it, and whether operations may be merged."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from ..planning.graph import Access
from ..tape.effects import accesses
from ..tape.tape import ExternKernel, Operation, Tape, View

# (7,) is the tape's operation 7. Two operations that take its place are (7, 0) and (7, 1), so the order holds.
Position = tuple[int, ...]


class Flow:
    def __init__(self, tape: Tape) -> None:
        self._bytes = dict(tape.buffer_bytes)
        self._tape = replace(tape, buffer_bytes=self._bytes)
        self._lasting = tape.kept.union(tape.persistent)
        self._operations: dict[Position, Operation] = {}
        self._accesses: dict[Position, tuple[Access, ...]] = {}
        self._users: dict[int, dict[Position, bool]] = defaultdict(dict)  # By buffer: whether each one writes.
        self.device = tape.device
        for index, operation in enumerate(tape.operations):
            self.put((index,), operation)

    def __getitem__(self, at: Position) -> Operation:
        return self._operations[at]

    def __contains__(self, at: Position) -> bool:
        return at in self._operations

    def kind(self, at: Position) -> str | None:
        """None unless it is one of PyTorch's operators, since a user's own kernel may have any name."""
        operator = self[at].operator
        return None if isinstance(operator, ExternKernel) or operator.namespace != "aten" else self[at].kind

    def positions(self) -> list[Position]:
        return sorted(self._operations)

    def as_tape(self) -> Tape:
        return replace(self._tape, operations=tuple(map(self.__getitem__, self.positions())))

    def outlives_step(self, view: View) -> bool:
        return view.buffer in self._lasting

    def is_persistent(self, view: View) -> bool:
        return view.buffer in self._tape.persistent

    def is_on_device(self, view: View) -> bool:
        """A step on a GPU may keep a scalar on the host."""
        return not self.is_persistent(view) or self._tape.persistent[view.buffer].device == self.device

    def fills_buffer(self, view: View) -> bool:
        return view.is_dense and view.byte_range == (0, self._bytes[view.buffer])

    def users(self, view: View) -> list[Position]:
        """All that touch its buffer."""
        return sorted(self._users[view.buffer])

    def writers(self, view: View) -> list[Position]:
        return [at for at in self.users(view) if self._users[view.buffer][at]]

    def last_writer(self, view: View, before: Position) -> Position | None:
        return max((at for at in self.writers(view) if at < before), default=None)

    def maker(self, view: View, before: Position, kinds: Collection[str]) -> Position | None:
        """The operation whose result this very view is, if it is of one of these kinds."""
        at = self.last_writer(view, before)
        return at if at and self.kind(at) in kinds and view in self[at].results else None

    def readers(self, view: View, after: Position) -> Iterator[Position]:
        """Those that see the value that it has then, up to and with the one that changes it."""
        for at in self.users(view):
            if at > after:
                yield at
                if self._users[view.buffer][at]:
                    return

    def earlier_calls(self, routine: ExternKernel, first: View, before: Position) -> Iterator[Operation]:
        """Those with this first argument, which has not changed since."""
        for at in self.users(first):
            same = at < before and self[at].operator is routine and self[at].args[0] == first
            if same and self.unchanged(first, at, before):
                yield self[at]

    def unchanged(self, view: View, start: Position, stop: Position) -> bool:
        return not any(start < at < stop for at in self.writers(view))

    def is_needed(self, view: View, but_for: Collection[Position]) -> bool:
        return self.outlives_step(view) or any(at not in but_for for at in self._users[view.buffer])

    def new_view(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> View:
        """In a buffer of its own."""
        view = View(max(self._bytes) + 1, 0, tuple(sizes), tuple(strides), dtype)
        self.resize(view)
        return view

    def resize(self, view: View) -> None:
        """Its buffer now holds just this."""
        self._bytes[view.buffer] = view.byte_range[1]

    def put(self, at: Position, *operations: Operation) -> None:
        """In place of whatever is there. Nothing is checked."""
        self._operations.pop(at, None)
        for access in self._accesses.pop(at, ()):
            self._users[access.buffer].pop(at, None)
        for index, operation in enumerate(operations):
            own = at if len(operations) == 1 else (*at, index)
            self._operations[own], self._accesses[own] = operation, accesses(operation, self._tape)
            for access in self._accesses[own]:
                users = self._users[access.buffer]
                users[own] = users.get(own, False) or access.writes

    def can_move(self, members: Collection[Position], to: Position) -> bool:
        """No other operation on the way touches what they write, or writes what they read."""
        return not any(
            min(member, to) < other < max(member, to) and other not in members and (writes or access.writes)
            for member in members
            for access in self._accesses[member]
            for other, writes in self._users[access.buffer].items()
        )

    def merge(self, members: Collection[Position], at: Position, *operations: Operation) -> bool:
        """Put `operations` in place of `members`, at one of their positions, unless something else could tell.

            0  b1 = batch_norm(b0)
            1  b3 = convolution(b2)
            2  b1 = add_(b1, b3)

        0 and 2 merge at 2, but not at 0, as 2 would cross the making of b3. If 1 read b1, they would merge nowhere.
        """
        made = {access.buffer for one in operations for access in accesses(one, self._tape) if access.writes}
        lost = {access.buffer for member in members for access in self._accesses[member] if access.writes} - made
        missed = lost & self._lasting or any(user not in members for buffer in lost for user in self._users[buffer])
        if missed or not self.can_move(members, at):
            return False
        for member in members:
            self.put(member)
        self.put(at, *operations)
        return True
