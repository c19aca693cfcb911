"""A plan written by hand, and its text form, which needs no quoting in a URL or on a command line.

    0-1-4w3_2w0-3

Lane 0 runs operations 0, 1 and 4, and lane 1 runs 2 and 3. Operation 2 waits for 0, and operation 4 waits for 3.
"""

import re
from collections import Counter
from dataclasses import dataclass

from ..errors import InputError

_ENTRY_PATTERN = r"[0-9]{1,6}(w[0-9]{1,6})*"
_LANE_PATTERN = re.compile(rf"({_ENTRY_PATTERN}(-{_ENTRY_PATTERN})*)?")


@dataclass(frozen=True, order=True)
class Wait:
    """`operation` may not start until `awaited` has finished."""

    operation: int
    awaited: int


@dataclass(frozen=True)
class HandPlan:
    """The operations of each lane, in order and numbered as on the tape, and the waits between them."""

    lanes: tuple[tuple[int, ...], ...]
    waits: frozenset[Wait] = frozenset()

    @classmethod
    def parse(cls, text: str, max_lanes: int) -> "HandPlan":
        """Read a plan's text form, or raise InputError."""
        lane_texts = text.strip().rstrip("_").split("_")
        if not any(lane_texts) or not all(_LANE_PATTERN.fullmatch(lane_text) for lane_text in lane_texts):
            raise InputError(
                f"Bad plan {text[:60]!r}: expected operation numbers joined by -, lanes joined by _, "
                "and w before each operation to wait for, as in 0-1-4w3_2w0-3."
            )
        if len(lane_texts) > max_lanes:
            raise InputError(f"The plan has {len(lane_texts)} lanes, but the limit is {max_lanes}.")
        lanes: list[tuple[int, ...]] = []
        waits: set[Wait] = set()
        for lane_text in lane_texts:
            operations = []
            for entry in filter(None, lane_text.split("-")):
                operation, *awaited = map(int, entry.split("w"))
                operations.append(operation)
                waits.update(Wait(operation, other) for other in awaited)
            lanes.append(tuple(operations))
        return cls(tuple(lanes), frozenset(waits))

    def __str__(self) -> str:
        def entry(operation: int) -> str:
            return "w".join(str(number) for number in (operation, *self.awaited_by(operation)))

        return "_".join("-".join(map(entry, lane)) for lane in self.lanes).rstrip("_")

    def awaited_by(self, operation: int) -> tuple[int, ...]:
        """Return the operations that `operation` waits for."""
        return tuple(sorted(wait.awaited for wait in self.waits if wait.operation == operation))

    def require_operations(self, count: int) -> None:
        """Raise InputError unless the plan places each of `count` operations exactly once, and names no other."""
        times_placed = Counter(operation for lane in self.lanes for operation in lane)
        named = [*times_placed, *(wait.awaited for wait in self.waits)]
        unknown = [operation for operation in named if operation >= count]
        if unknown:
            raise InputError(f"The plan names operation {min(unknown)}, but this step's are 0 to {count - 1}.")
        for operation in range(count):
            if times_placed[operation] != 1:
                where = "more than once" if times_placed[operation] else "nowhere"
                raise InputError(
                    f"The plan places operation {operation} {where}. Each of 0 to {count - 1} must appear exactly once."
                )
