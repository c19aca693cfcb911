"""Errors whose messages are written for the user, and are shown without a traceback."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

_MAX_LISTED_CHOICES = 16


class LaneworkError(Exception):
    """The base of Lanework's errors. The command line prints the message, and exits with `exit_status`."""

    exit_status = 1


class InputError(LaneworkError):
    """A name, setting or file cannot be used as given."""

    exit_status = 2


class RunError(LaneworkError):
    """The input was accepted, but the run could not finish."""


class TapeError(RunError):
    """The step does something that a replay would not repeat exactly."""


class SourceLine(NamedTuple):
    """A line of a Python file. `str()` gives its place and its text."""

    path: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}: {linecache.getline(self.path, self.number).strip()}".rstrip(": ")


@dataclass(frozen=True)
class GraphBreak:
    """One reason why a step cannot be replayed."""

    cause: str  # What the step does, and optionally a second sentence that says what to do instead.
    subject: str = "the step"  # Or the name of a layer.
    lines: tuple[SourceLine, ...] = ()  # The user's line, and then the library's if the cause is in a library.

    def __str__(self) -> str:
        return "\n  ".join([f"Cannot replay {self.subject}: {self.cause}.", *map(str, self.lines)])


class UnreplayableError(TapeError):
    """The step has graph breaks. A line that breaks the graph in a loop, or in many layers, is listed once."""

    def __init__(self, graph_breaks: Iterable[GraphBreak]) -> None:
        unique: dict[object, GraphBreak] = {}
        for graph_break in graph_breaks:
            unique.setdefault((graph_break.cause, graph_break.lines or graph_break.subject), graph_break)
        self.graph_breaks = tuple(unique.values())
        super().__init__(self.graph_breaks)

    def __str__(self) -> str:
        """List the graph breaks, grouping the lines that share a cause and a subject."""
        groups: dict[tuple[str, str], list[SourceLine]] = {}
        for graph_break in self.graph_breaks:
            groups.setdefault((graph_break.cause, graph_break.subject), []).extend(graph_break.lines)
        merged = [GraphBreak(cause, subject, tuple(dict.fromkeys(lines))) for (cause, subject), lines in groups.items()]
        return "\n".join(map(str, merged))


class RaceError(RunError):
    """A plan leaves two conflicting uses of memory unordered."""


class DeadlockError(InputError):
    """A hand-written plan can never finish, because each operation in `cycle` waits for the next."""

    def __init__(self, message: str, cycle: tuple[int, ...]) -> None:
        super().__init__(message)
        self.cycle = cycle


class UnavailableError(LaneworkError):
    """An optional tool, such as NVML or the profiler, is missing on this machine. The run goes on without it."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a misspelt name. It lists all the choices if there are few, and else the closest ones."""
    choices = list(known)
    if len(choices) <= _MAX_LISTED_CHOICES:
        return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    nearest = get_close_matches(name, choices, n=3)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message. PyTorch gives the cause there, and then many lines of advice."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def type_and_message(error: BaseException) -> str:
    """Return text such as "ValueError: no reader", to follow "failed with" within a sentence."""
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"
