"""Checks that a tape is well formed. The tests run it after every rewrite."""

from collections.abc import Iterable, Iterator

from ..errors import TapeError
from .tape import Tape, View


def verify(tape: Tape) -> None:
    """Raise a TapeError that lists every fault."""
    if faults := list(_faults(tape)):
        raise TapeError(f"The tape is malformed after {', '.join(tape.rewrites) or 'recording'}: {'; '.join(faults)}.")


def _faults(tape: Tape) -> Iterator[str]:
    existing = set(tape.persistent)
    for position, operation in enumerate(tape.operations):
        subject = f"operation {position}, {operation.label},"
        created = {view.buffer for view in operation.creates}
        made = created | {view.buffer for view in operation.results if view}
        if len(operation.named_arguments()) != len(operation.args) + len(operation.kwargs):
            yield f"{subject} has more arguments than its operator takes"
        yield from _bad_views(subject, operation.views(), existing | created, tape)
        for buffer in operation.allocates:
            if buffer in existing:
                yield f"{subject} allocates buffer {buffer}, which exists already"
            if buffer not in made:
                yield f"{subject} allocates buffer {buffer}, which is none of its results"
        existing.update(operation.allocates)
        yield from _bad_views(subject, (*filter(None, operation.results), *operation.creates), existing, tape)
    for key, view in tape.outputs.items():
        yield from _bad_views(f"the {key.kind} {key.name!r}", [view], existing, tape)


def _bad_views(subject: str, views: Iterable[View], existing: set[int], tape: Tape) -> Iterator[str]:
    for view in views:
        if view.buffer not in existing:
            yield f"{subject} uses buffer {view.buffer}, which nothing has allocated"
        elif view.count and view.byte_range[1] > (size := tape.buffer_bytes.get(view.buffer, 0)):
            yield f"{subject} reaches byte {view.byte_range[1]} of buffer {view.buffer}, which has {size}"
