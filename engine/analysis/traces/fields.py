"""Convert the fields of trace events. A tool that rewrote the file may have turned 7 into 7.0, or into "7"."""

import re
import sys
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any


def to_nanoseconds(value: Any) -> int | None:
    """Convert a time, or return None if it is invalid. Times are in microseconds, whatever `displayTimeUnit` says."""
    try:
        exact: Any = Decimal(value) if isinstance(value, str) else value
        return round(exact * 1000) if -(10**19) <= exact < 10**19 else None
    except (TypeError, InvalidOperation):
        return None


def to_integer(value: Any) -> int | None:
    """Return `value` as a non-negative 64-bit integer, or None if it is not one."""
    if type(value) is int or value is None:  # The usual case comes first, as this runs a dozen times per kernel.
        return value if value is None or 0 <= value < 2**63 else None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.0+)?", value):
        value = Decimal(value)
    return int(value) if isinstance(value, int | Decimal) and 0 <= value < 2**63 and value % 1 == 0 else None


def to_identifier(value: Any) -> str:
    """Return the id of a process, thread, device or stream in one spelling: 7, 7.0 and "stream 7" all become "7"."""
    return _canonical_spelling(value if isinstance(value, int | Decimal) else str(value))


@lru_cache(maxsize=4096)
def _canonical_spelling(value: int | Decimal | str) -> str:
    integer = to_integer(value)
    return sys.intern(str(value if integer is None else integer).removeprefix("stream "))


def to_dimensions(value: Any) -> tuple[int, ...] | None:
    """Return a grid's or block's sizes, or None unless they are up to three positive integers."""
    if not isinstance(value, list) or len(value) > 3:
        return None
    sizes = tuple(to_integer(size) or 0 for size in value)
    return sizes if all(sizes) else None


def to_printable(text: str) -> str:
    """Replace lone surrogates, which JSON allows but which cannot be encoded."""
    return text.encode(errors="replace").decode()
