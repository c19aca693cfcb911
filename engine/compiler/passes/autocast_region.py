"""Tells whether two calls are in the same autocast region.

Within a region, autocast casts each weight once and caches the result. Two calls then share that cast, and their
gradients are added in 16 bits before they are cast back. A replay makes casts of its own, and would round differently.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ...device.torch_private import autocast_depth, cached_cast_of

SHARES_CASTS = (
    "its weights are used again in the same autocast region, where a replay would round their gradients differently. "
    "Give each use a region of its own, or allow other rounding with fusion"
)


class AutocastRegion:
    def __init__(self) -> None:
        self._weight = torch.zeros(1, device="cpu", dtype=torch.float32, requires_grad=True)
        self._cast: Callable[[], Tensor | None] = lambda: None  # A weak reference, which dies with autocast's cache.

    @property
    def is_still_open(self) -> bool:
        return self._cast() is not None

    def note(self) -> None:
        """Remember the region around the caller, if there is one."""
        if autocast_depth() and torch.is_autocast_cache_enabled():
            self._cast = weakref.ref(cached_cast_of(self._weight))
