"""Errors whose message is written for the user and needs no traceback."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple


class LaneworkError(Exception):
    exit_status = 1


class InputError(LaneworkError):
    """A name, setting or file cannot be used as given."""

    exit_status = 2


class RunError(LaneworkError):
    """The input was accepted, but the run could not finish."""


class TapeError(RunError):
    """The step does something that a replay would not repeat exactly."""


class SourceLine(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}: {linecache.getline(self.path, self.number).strip()}".rstrip(": ")


@dataclass(frozen=True)
class GraphBreak:
    """One reason why a step cannot be replayed."""

    cause: str  # What it does and, in a further sentence, what to do instead.
    subject: str = "the step"  # Or a layer.
    lines: tuple[SourceLine, ...] = ()  # The user's line and, if the cause lies in a library, that one's.

    def __str__(self) -> str:
        return "\n  ".join([f"Cannot replay {self.subject}: {self.cause}.", *map(str, self.lines)])


class UnreplayableError(TapeError):
    def __init__(self, graph_breaks: Iterable[GraphBreak]) -> None:
        """A line that blocks in a loop, or in each of many layers, is listed once."""
        unique = {(one.cause, one.lines or one.subject): one for one in reversed(list(graph_breaks))}
        self.graph_breaks = tuple(reversed(unique.values()))
        super().__init__(self.graph_breaks)

    def __str__(self) -> str:
        """A layer's lines that block for one cause stand together."""
        lines: dict[tuple[str, str], list[SourceLine]] = {}
        for one in self.graph_breaks:
            lines.setdefault((one.cause, one.subject), []).extend(one.lines)
        return "\n".join(str(GraphBreak(*key, tuple(dict.fromkeys(found)))) for key, found in lines.items())


class RaceError(RunError):
    """A plan leaves two conflicting uses of memory unordered."""


class DeadlockError(InputError):
    """In a plan that a person wrote, each operation of `cycle` is held up by the next."""

    def __init__(self, message: str, cycle: tuple[int, ...]) -> None:
        super().__init__(message)
        self.cycle = cycle


class UnavailableError(LaneworkError):
    """An instrument is missing on this machine. The run goes on without it."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name: it lists the choices if few, and the nearest if many."""
    choices = list(known)
    if len(choices) <= 16:
        return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    nearest = get_close_matches(name, choices, n=3)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}")


def first_line(error: BaseException) -> str:
    """PyTorch's messages run to many lines of advice; the cause is in the first."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
