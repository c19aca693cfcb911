"""A plan that a person wrote, and its text, which fits a URL and a command line unquoted.

    0-1-4w3_2w0-3

Lane 0 runs operations 0, 1 and 4, and lane 1 runs 2 and 3. Operation 2 waits for 0, and 4 for 3.
"""

import re
from collections import Counter
from dataclasses import dataclass

from ..errors import InputError

_ENTRY = r"[0-9]{1,6}(w[0-9]{1,6})*"
_LANE = re.compile(rf"({_ENTRY}(-{_ENTRY})*)?")


@dataclass(frozen=True, order=True)
class Wait:
    operation: int
    awaited: int


@dataclass(frozen=True)
class HandPlan:
    lanes: tuple[tuple[int, ...], ...]  # Each lane's operations in order, by their numbers on the tape.
    waits: frozenset[Wait] = frozenset()

    @classmethod
    def parse(cls, text: str, most_lanes: int) -> "HandPlan":
        parts = text.strip().rstrip("_").split("_")
        if not (all(map(_LANE.fullmatch, parts)) and any(parts)):
            raise InputError(
                f"Bad plan {text[:60]!r}: expected operations' numbers joined by -, lanes joined by _, "
                "and w before each number to wait for, as in 0-1-4w3_2w0-3."
            )
        if len(parts) > most_lanes:
            raise InputError(f"The plan has {len(parts)} lanes, and may have {most_lanes} at most.")
        entries = [[list(map(int, entry.split("w"))) for entry in part.split("-") if entry] for part in parts]
        return cls(
            tuple(tuple(operation for operation, *_ in lane) for lane in entries),
            frozenset(Wait(own, other) for lane in entries for own, *awaited in lane for other in awaited),
        )

    def __str__(self) -> str:
        lanes = ("-".join("w".join(map(str, (own, *self.awaited_by(own)))) for own in lane) for lane in self.lanes)
        return "_".join(lanes).rstrip("_")

    def awaited_by(self, operation: int) -> tuple[int, ...]:
        return tuple(sorted(wait.awaited for wait in self.waits if wait.operation == operation))

    def require_operations(self, count: int) -> None:
        """It must place each of so many operations once, and name no other."""
        placed = Counter(operation for lane in self.lanes for operation in lane)
        if unknown := [n for n in (*placed, *(wait.awaited for wait in self.waits)) if n >= count]:
            raise InputError(f"The plan names operation {min(unknown)}, but this step's are 0 to {count - 1}.")
        if wrong := [n for n in range(count) if placed[n] != 1]:
            fault = "more than once" if placed[wrong[0]] else "nowhere"
            raise InputError(f"The plan places operation {wrong[0]} {fault}. Each of 0 to {count - 1} needs one place.")
