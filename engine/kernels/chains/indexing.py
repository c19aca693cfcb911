"""Symbolic indices, which say which element of a tensor a kernel needs at each `row` and `col` of its grid.

An index is a constant plus multiples of digits, and a digit is `source // divisor % size`. Reshaping splits digits and
joins them again, so a view of a view of a contiguous tensor comes back as `768 * row + col`, which Triton vectorises.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

AxisName = Literal["row", "col"]
_CACHE_SIZE = 4096  # A network's layers ask the same questions.


class GridAxis(NamedTuple):
    name: AxisName
    limit: int

    def __str__(self) -> str:
        return self.name


class Digit(NamedTuple):
    source: "GridAxis | Index"
    divisor: int
    size: int

    def __str__(self) -> str:
        text = str(self.source) if isinstance(self.source, GridAxis) else f"({self.source})"
        if self.divisor > 1:
            text += f" // {self.divisor}"
        if self.divisor * self.size < self.source.limit:
            text += f" % {self.size}"
        return text


@dataclass(frozen=True)
class Index:
    """An integer that is never negative. Its text is a Triton expression."""

    constant: int = 0
    terms: frozenset[tuple[Digit, int]] = frozenset()  # Each digit with its factor.

    @classmethod
    def along(cls, name: AxisName, size: int) -> "Index":
        return _simplified(0, [(Digit(GridAxis(name, size), 1, size), 1)])

    @property
    def limit(self) -> int:
        """One more than the largest value."""
        return self.constant + sum((digit.size - 1) * factor for digit, factor in self.terms) + 1

    @property
    def axes(self) -> frozenset[AxisName]:
        """The axes of the grid along which the index varies."""
        sources = (digit.source for digit, _ in self.terms)
        return frozenset().union(*({s.name} if isinstance(s, GridAxis) else s.axes for s in sources))

    def __str__(self) -> str:
        terms = sorted(((factor, str(digit)) for digit, factor in self.terms), reverse=True)
        parts = [text if factor == 1 else f"{text} * {factor}" for factor, text in terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts)


Coordinates = tuple[Index, ...]


@lru_cache(_CACHE_SIZE)
def address_of(coordinates: Coordinates, strides: tuple[int, ...], offset: int = 0) -> Index:
    """Return offset + Σ coordinate * stride."""
    pairs = list(zip(coordinates, strides, strict=True))
    constant = offset + sum(index.constant * stride for index, stride in pairs)
    return _simplified(constant, [(digit, factor * stride) for index, stride in pairs for digit, factor in index.terms])


@lru_cache(_CACHE_SIZE)
def coordinates_at(place: Index, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Coordinates:
    """Return the coordinates of the element at `place` in memory order. In a dense tensor, that is its address."""
    coordinates = [Index()] * len(sizes)
    dims = sorted((dim for dim, size in enumerate(sizes) if size > 1), key=strides.__getitem__)
    for dim in dims[:-1]:
        place, coordinates[dim] = divide(place, sizes[dim])
    if dims:
        coordinates[dims[-1]] = place
    return tuple(coordinates)


def row_major_coordinates(place: Index, sizes: tuple[int, ...]) -> Coordinates:
    return coordinates_at(place, sizes, tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))))


def broadcast(coordinates: Coordinates, sizes: Sequence[int]) -> Coordinates:
    """Return the coordinates in a tensor of these sizes that is broadcast to the shape that `coordinates` are in."""
    last = coordinates[len(coordinates) - len(sizes) :]
    return tuple(index if size > 1 else Index() for index, size in zip(last, sizes, strict=True))


@lru_cache(_CACHE_SIZE)
def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """Return the quotient and the remainder."""
    quotient: list[tuple[Digit, int]] = []
    remainder: list[tuple[Digit, int]] = []
    for digit, factor in index.terms:
        low_size, uneven = divmod(divisor, factor)
        if factor % divisor == 0:
            quotient.append((digit, factor // divisor))
        elif not uneven and digit.size % low_size == 0:
            remainder.append((digit._replace(size=low_size), factor))
            quotient.append((Digit(digit.source, digit.divisor * low_size, digit.size // low_size), 1))
        else:
            remainder.append((digit, factor))
    rest = _simplified(index.constant % divisor, remainder)
    if rest.limit > divisor:  # It may carry, so the kernel has to divide it.
        quotient.append((Digit(rest, divisor, (rest.limit - 1) // divisor + 1), 1))
        rest = _simplified(0, [(Digit(rest, 1, divisor), 1)])
    return _simplified(index.constant // divisor, quotient), rest


def _simplified(constant: int, terms: Iterable[tuple[Digit, int]]) -> Index:
    """Collect equal digits, and join neighbouring ones: x % 4 + x // 4 % 3 * 4 is x % 12."""
    factors: Counter[Digit] = Counter()
    for digit, factor in terms:
        if digit.size > 1 and factor:
            factors[digit] += factor
    joined: list[tuple[Digit, int]] = []
    for digit, factor in sorted(factors.items(), key=lambda term: (term[0].divisor, term[0].size)):
        for number, (low, low_factor) in enumerate(joined):
            if (digit.source, digit.divisor, factor) == (low.source, low.divisor * low.size, low_factor * low.size):
                joined[number] = low._replace(size=low.size * digit.size), low_factor
                break
        else:
            joined.append((digit, factor))
    if len({digit for digit, _ in joined}) < len(joined):  # Joining made a digit that was there already.
        return _simplified(constant, joined)
    return Index(constant, frozenset(joined))
