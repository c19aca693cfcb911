"""Group tensors into buckets, each of which one multi-tensor kernel launch handles."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_GROWTH = 3


def split_into_buckets(
    items: Iterable[T], *, max_items: int, max_size: float = math.inf, size_of: Callable[[T], int] = lambda item: 0
) -> list[list[T]]:
    """Split the items, in order, into buckets of 3, 9, 27 and so on, up to `max_items`.

    Pass the most urgent items first: the first bucket is the smallest, because nothing can overlap it. A bucket also
    ends before it would exceed `max_size`, unless it holds a single item.
    """
    buckets: list[list[T]] = []
    capacity = 1
    total_size = 0
    for item in items:
        if not buckets or len(buckets[-1]) >= capacity or total_size + size_of(item) > max_size:
            buckets.append([])
            capacity = min(capacity * _GROWTH, max_items)
            total_size = 0
        buckets[-1].append(item)
        total_size += size_of(item)
    return buckets
