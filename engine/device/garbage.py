"""Contexts that hold back Python's garbage collector, where it would be slow or unsafe."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from .patches import SharedContext

_YOUNG_THRESHOLD = 200_000
_NEVER = 10**9


@contextmanager
def _raising_threshold(generation: int, threshold: int) -> Iterator[None]:
    def set_to(value: int) -> None:
        gc.set_threshold(*(value if index == generation else old for index, old in enumerate(gc.get_threshold())))

    before = gc.get_threshold()[generation]
    if before:  # Zero turns collection off.
        set_to(max(before, threshold))
    try:
        yield
    finally:
        set_to(before)


@contextmanager
def _pausing_collector() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


no_collections = SharedContext(_pausing_collector)
# A compilation keeps millions of objects alive, and Python would spend a sixth of the time visiting them.
rare_collections = SharedContext(lambda: _raising_threshold(0, _YOUNG_THRESHOLD))
# A full collection takes most of a second beside a large network. Young garbage, which may hold tensors, still goes.
no_full_collections = SharedContext(lambda: _raising_threshold(2, _NEVER))
