"""Checks that a tape is well formed. The tests run this after every rewrite."""

from collections.abc import Iterable, Iterator

from ..errors import TapeError
from .tape import Tape, View


def verify(tape: Tape) -> None:
    """Raise a TapeError that lists every problem, if the tape has any."""
    if problems := list(_find_problems(tape)):
        rewrites = ", ".join(tape.rewrites) or "recording"
        raise TapeError(f"The tape is malformed after {rewrites}: {'; '.join(problems)}.")


def _find_problems(tape: Tape) -> Iterator[str]:
    existing = set(tape.persistent)
    for position, operation in enumerate(tape.operations):
        subject = f"operation {position}, {operation.label},"
        results = [view for view in operation.results if view]
        created = {view.buffer for view in operation.creates}
        produced = created | {view.buffer for view in results}
        if len(operation.named_arguments()) != len(operation.args) + len(operation.kwargs):
            yield f"{subject} has more arguments than its operator takes"
        yield from _check_views(subject, operation.views(), existing | created, tape)
        for buffer in operation.allocates:
            if buffer in existing:
                yield f"{subject} allocates buffer {buffer}, which exists already"
            if buffer not in produced:
                yield f"{subject} allocates buffer {buffer}, which is none of its results"
        existing.update(operation.allocates)
        yield from _check_views(subject, (*results, *operation.creates), existing, tape)
    for key, view in tape.outputs.items():
        yield from _check_views(f"the {key.kind} {key.name!r}", [view], existing, tape)


def _check_views(subject: str, views: Iterable[View], existing: set[int], tape: Tape) -> Iterator[str]:
    """Yield a problem for each view whose buffer does not exist, or is too small for it."""
    for view in views:
        size = tape.buffer_bytes.get(view.buffer, 0)
        _, stop = view.byte_range
        if view.buffer not in existing:
            yield f"{subject} uses buffer {view.buffer}, which nothing has allocated"
        elif view.count and stop > size:
            yield f"{subject} reaches byte {stop} of buffer {view.buffer}, which has {size}"
