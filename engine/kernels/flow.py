"""An editable tape with its data flow: which operation wrote a value, which ones read it, and what may be merged."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import torch

from ..planning.graph import Access
from ..tape.effects import accesses
from ..tape.tape import ExternKernel, Operation, Tape, View, map_leaves

# (7,) is the tape's operation 7. Two operations that replace it are (7, 0) and (7, 1), so sorting keeps the order.
Position = tuple[int, ...]


class Flow:
    """A tape's operations by position, indexed by the buffers that they use. Kernel rules edit it in place."""

    def __init__(self, tape: Tape) -> None:
        self.reset(tape)

    def reset(self, tape: Tape) -> None:
        """Discard all edits, and start from this tape."""
        self.device = tape.device
        self.added: list[Operation] = []  # Every operation that an edit has put in, in the order of the edits.
        self._buffer_bytes = dict(tape.buffer_bytes)
        self._tape = replace(tape, buffer_bytes=self._buffer_bytes)
        self._outliving_buffers = tape.kept.union(tape.persistent)
        self._operations: dict[Position, Operation] = {}
        self._accesses: dict[Position, tuple[Access, ...]] = {}
        self._users: dict[int, dict[Position, bool]] = defaultdict(dict)  # By buffer: whether each user writes to it.
        for index, operation in enumerate(tape.operations):
            self._insert((index,), operation)

    def __getitem__(self, position: Position) -> Operation:
        return self._operations[position]

    def __contains__(self, position: Position) -> bool:
        return position in self._operations

    def kind(self, position: Position) -> str | None:
        """Return the ATen operator's name. Any other gives None, since a user's kernel may have the same name.

        So does an operation that must keep its kernel, which hides it from the rules.
        """
        operation = self[position]
        if operation.origin.keeps_kernel:
            return None
        if isinstance(operation.operator, ExternKernel) or operation.operator.namespace != "aten":
            return None
        return operation.kind

    def result(self, position: Position) -> View:
        """Return the operation's first result, which must be a tensor."""
        result = self[position].results[0]
        assert result
        return result

    def positions(self) -> list[Position]:
        return sorted(self._operations)

    def as_tape(self) -> Tape:
        operations = tuple(self[position] for position in self.positions())
        return replace(self._tape, operations=operations, buffer_bytes=dict(self._buffer_bytes))

    def outlives_step(self, view: View) -> bool:
        """Return whether the view's buffer is persistent or an output."""
        return view.buffer in self._outliving_buffers

    def is_persistent(self, view: View) -> bool:
        return view.buffer in self._tape.persistent

    def is_on_device(self, view: View) -> bool:
        """Return whether the view is on the tape's device. A GPU step may keep a scalar on the host."""
        return not self.is_persistent(view) or self._tape.persistent[view.buffer].device == self.device

    def fills_buffer(self, view: View) -> bool:
        return view.is_dense and view.byte_range == (0, self._buffer_bytes[view.buffer])

    def users(self, view: View) -> list[Position]:
        """Return the operations that read or write the view's buffer, in order."""
        return sorted(self._users[view.buffer])

    def writers(self, view: View) -> list[Position]:
        """Return the operations that write to the view's buffer, in order."""
        return [user for user in self.users(view) if self._users[view.buffer][user]]

    def last_writer(self, view: View, before: Position) -> Position | None:
        return max((writer for writer in self.writers(view) if writer < before), default=None)

    def producer(self, view: View, before: Position, kinds: Collection[str]) -> Position | None:
        """Return the buffer's last writer, if it is of one of these kinds and has exactly this view as a result."""
        writer = self.last_writer(view, before)
        if writer and self.kind(writer) in kinds and view in self[writer].results:
            return writer
        return None

    def readers(self, view: View, after: Position) -> Iterator[Position]:
        """Yield the buffer's users after a position, up to and including the next one that writes to it."""
        for user in self.users(view):
            if user > after:
                yield user
                if self._users[view.buffer][user]:
                    return

    def earlier_calls(self, operator: ExternKernel, first_argument: View, before: Position) -> Iterator[Operation]:
        """Yield the operator's earlier calls with this first argument, if that has not been written to since."""
        for user in self.users(first_argument):
            operation = self[user]
            is_same_call = user < before and operation.operator is operator and operation.args[0] == first_argument
            if is_same_call and self.unchanged(first_argument, user, before):
                yield operation

    def unchanged(self, view: View, start: Position, stop: Position) -> bool:
        """Return whether nothing writes to the view's buffer strictly between two positions."""
        return not any(start < writer < stop for writer in self.writers(view))

    def is_needed(self, view: View, ignoring: Collection[Position]) -> bool:
        """Return whether the view's buffer outlives the step, or has users besides those to ignore."""
        return self.outlives_step(view) or any(user not in ignoring for user in self._users[view.buffer])

    def new_view(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> View:
        """Return a view of a new buffer."""
        view = View(max(self._buffer_bytes) + 1, 0, tuple(sizes), tuple(strides), dtype)
        self.resize(view)
        return view

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> View:
        """Return a row-major matrix in a new buffer."""
        return self.new_view((rows, columns), (columns, 1), dtype)

    def resize(self, view: View) -> None:
        """Make the view's buffer just large enough for the view."""
        self._buffer_bytes[view.buffer] = view.byte_range[1]

    def put(self, position: Position, *operations: Operation) -> None:
        """Replace whatever is at this position with the operations, without any check."""
        self.remove(position)
        for index, operation in enumerate(operations):
            self._insert(position if len(operations) == 1 else (*position, index), operation)
        self.added += operations

    def remove(self, position: Position) -> None:
        """Remove whatever is at this position, without any check."""
        self._operations.pop(position, None)
        for access in self._accesses.pop(position, ()):
            self._users[access.buffer].pop(position, None)

    def redirect(self, old: View, buffer: int, after: Position) -> None:
        """Make the later users of a view's buffer use another buffer, without any check."""
        self.remap(old, lambda view: replace(view, buffer=buffer), after)

    def remap(self, old: View, convert: Callable[[View], View], after: Position) -> None:
        """Convert each view of this buffer that its later users or the tape's outputs have, without any check."""

        def redirected(view: View) -> View:
            return convert(view) if view.buffer == old.buffer else view

        if self.outlives_step(old):
            outputs = {key: redirected(view) for key, view in self._tape.outputs.items()}
            self._tape = replace(self._tape, outputs=outputs)
            self._outliving_buffers = self._tape.kept.union(self._tape.persistent)
        for position in self.users(old):
            if position > after:
                user = self[position]
                args, results = map_leaves((user.args, user.results), View, redirected)
                kwargs = {name: map_leaves(value, View, redirected) for name, value in user.kwargs.items()}
                self.put(position, replace(user, args=args, kwargs=kwargs, results=results))

    def can_move(self, members: Collection[Position], to: Position) -> bool:
        """Return whether no operation on the way uses what the members write, or writes what they read."""
        for member in members:
            start, stop = sorted((member, to))
            for access in self._accesses[member]:
                for other, writes in self._users[access.buffer].items():
                    if start < other < stop and other not in members and (writes or access.writes):
                        return False
        return True

    def merge(self, members: Collection[Position], position: Position, *operations: Operation) -> bool:
        """Replace the members with `operations`, at one member's position. Return False if that would change a result.

            0  b1 = batch_norm(b0)
            1  b3 = convolution(b2)
            2  b1 = add_(b1, b3)

        0 and 2 can merge at 2, but not at 0, where b3 does not exist yet. If 1 read b1, they could not merge at all.
        """
        written_before = {access.buffer for member in members for access in self._accesses[member] if access.writes}
        written_after = {
            access.buffer for operation in operations for access in accesses(operation, self._tape) if access.writes
        }
        for buffer in written_before - written_after:
            if buffer in self._outliving_buffers or any(user not in members for user in self._users[buffer]):
                return False
        if not self.can_move(members, position):
            return False
        for member in members:
            self.remove(member)
        self.put(position, *operations)
        return True

    def _insert(self, position: Position, operation: Operation) -> None:
        self._operations[position] = operation
        self._accesses[position] = accesses(operation, self._tape)
        for access in self._accesses[position]:
            users = self._users[access.buffer]
            users[position] = users.get(position, False) or access.writes
