"""Find the blocks that a network repeats one after another, such as a transformer's layers."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from .layer_shapes import modules_around

MIN_FOLDED_CALLS = 6  # Folding fewer calls away would save less room than the frame around the block takes.
MAX_PERIOD = 48  # The most sibling modules that one block may consist of.


@dataclass(frozen=True)
class CallSignature:
    """What decides whether two layer calls are alike."""

    layer: str
    traits: Hashable  # Everything but the name and the inputs: its class, parameter count and output shape.
    inputs: tuple[int, ...]  # The positions of the calls that it reads from.


@dataclass(frozen=True)
class Repeat:
    """`count` identical blocks of `length` calls, from position `start`. Each reads from the one before it."""

    parent: str  # The module that contains them, or "" for the network itself.
    start: int
    length: int
    count: int


@dataclass(frozen=True)
class _Child:
    """Consecutive calls in one submodule, or a single call of the parent's own code."""

    module: str | None
    start: int
    stop: int


def find_repeats(calls: Sequence[CallSignature], kinds: Mapping[str, str]) -> list[Repeat]:
    """Return the repeats among calls in forward order, each before those inside it. `kinds` has each module's class."""
    paths = [[*modules_around(call.layer), call.layer] for call in calls]

    def search(parent: str, depth: int, positions: range) -> Iterator[Repeat]:
        children = list(_children(paths, depth, positions))
        signatures = [_signature(child, calls, kinds) for child in children]
        numbers = {signature: number for number, signature in enumerate(signatures)}
        yield from _repeats_among(parent, children, [numbers[signature] for signature in signatures], calls)
        for child in children:
            if child.module is not None and child.stop - child.start > MIN_FOLDED_CALLS:
                yield from search(child.module, depth + 1, range(child.start, child.stop))

    return list(search("", 0, range(len(calls))))


def _children(paths: Sequence[Sequence[str]], depth: int, positions: range) -> Iterator[_Child]:
    def submodule(position: int) -> str | None:
        return paths[position][depth] if depth < len(paths[position]) else None

    for module, grouped in groupby(positions, submodule):
        members = list(grouped)
        if all(len(paths[position]) <= depth + 1 for position in members):
            yield from (_Child(module, position, position + 1) for position in members)
        else:
            yield _Child(module, members[0], members[-1] + 1)


def _signature(child: _Child, calls: Sequence[CallSignature], kinds: Mapping[str, str]) -> Hashable:
    """Return what two children share if they differ only in their own names."""
    prefix = child.module or ""
    contents = tuple((call.layer.removeprefix(prefix), call.traits) for call in calls[child.start : child.stop])
    return kinds.get(prefix), contents


def _repeats_among(
    parent: str, children: Sequence[_Child], numbers: Sequence[int], calls: Sequence[CallSignature]
) -> Iterator[Repeat]:
    """Yield the repeats of one or several consecutive children. Children that are alike have the same number."""

    def repeat_at(first: int, period: int) -> Repeat:
        start = children[first].start
        length = children[first + period - 1].stop - start
        count = 1
        block = numbers[first : first + period]
        while numbers[first + count * period : first + (count + 1) * period] == block:
            if not _continues(calls, start + count * length, length):
                break
            count += 1
        return Repeat(parent, start, length, count)

    def folded_calls(repeat: Repeat) -> int:
        return (repeat.count - 1) * repeat.length

    def entering(repeat: Repeat) -> int:
        second = repeat.start + repeat.length
        sources = {source for call in calls[second : second + repeat.length] for source in call.inputs}
        return sum(source < second for source in sources)

    first = 0
    while first + 1 < len(children):
        periods = range(1, min(MAX_PERIOD, (len(children) - first) // 2) + 1)
        candidates = {period: repeat_at(first, period) for period in periods}
        period = max(candidates, key=lambda period: folded_calls(candidates[period]))
        if folded_calls(candidates[period]) < MIN_FOLDED_CALLS:
            first += 1
            continue
        # In a flat list of layers, a block could begin at any of them. Begin it where the fewest edges enter.
        count = candidates[period].count
        shifted = {start: repeat_at(start, period) for start in range(first, first + period)}
        first = min(
            (start for start in shifted if shifted[start].count == count), key=lambda start: entering(shifted[start])
        )
        yield shifted[first]
        first += period * count


def _continues(calls: Sequence[CallSignature], start: int, length: int) -> bool:
    """Return whether the block at `start` reads from the one before it, and is wired like it.

    Identical blocks that do not read from each other are parallel branches, which the graph exists to show.
    """

    def wiring(first: int) -> list[list[int]]:
        block = range(first, first + length)
        return [[source - first for source in calls[position].inputs if source in block] for position in block]

    previous = start - length
    reads_previous = any(previous <= source < start for call in calls[start : start + length] for source in call.inputs)
    return reads_previous and wiring(start) == wiring(previous)
