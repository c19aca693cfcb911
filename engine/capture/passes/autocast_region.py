"""Follows the autocast region around a module's calls, whose cache of casts they may share.

Within a region, autocast casts each weight once. The gradients of its uses are added in 16 bits, and then cast back.
If a region holds only one call, the casts and those sums are part of its replay. If it holds more, they must not be:

    weight ◀─ autocast's cached cast ◀─┬─ first call
                                       └─ second call

Such a call is recorded with the cache off, so that its tape still makes the casts that it computes with. But its node's
edges lead to the cached casts, and carry 16-bit gradients.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...device.torch_private import autocast_depth, cached_cast_of


class AutocastRegion:
    def __init__(self) -> None:
        self.is_shared = False  # Whether other code than one call has been seen to use the casts.
        self._weight = torch.zeros(1, device="cpu", dtype=torch.float32, requires_grad=True)
        self._cast: Callable[[], Tensor | None] = lambda: None  # A weak reference, which dies with autocast's cache.
        self._casts: dict[int, weakref.ref[Tensor]] = {}  # By the id of the weight.
        self._has_seen_backward = False

    @property
    def is_still_open(self) -> bool:
        """Whether the caller is in the region that `note` saw last."""
        return self._cast() is not None

    @property
    def may_be_stale(self) -> bool:
        """Whether an optimizer may have stepped since the casts were made. Eager code then uses the old weights."""
        return self._has_seen_backward and self.is_still_open

    def note(self) -> None:
        """Remember the region around the caller, if there is one."""
        if not self.is_still_open and autocast_depth() and torch.is_autocast_cache_enabled():
            self._cast = weakref.ref(cached_cast_of(self._weight))
            self._casts = {}
            self._has_seen_backward = False

    def casts_of(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the cached casts of these weights, making those that autocast has not made yet."""
        if weights:
            self.note()
        casts = []
        for weight in weights:
            cast = self._casts[id(weight)]() if id(weight) in self._casts else None
            if cast is None:
                cast = cached_cast_of(weight)
                if not self._casts:
                    cast.register_hook(self._on_backward)
                self._casts[id(weight)] = weakref.ref(cast)
            casts.append(cast)
        return casts

    def _on_backward(self, _gradient: Tensor) -> None:
        self._has_seen_backward = True


def is_caching_casts(device: torch.device) -> bool:
    return torch.is_autocast_enabled(device.type) and torch.is_autocast_cache_enabled() and autocast_depth() > 0


@contextmanager
def casting_anew(weights: Sequence[Tensor]) -> Iterator[None]:
    """If there are weights whose casts are shared, keep autocast from using its cache within the block."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(was_enabled and not weights)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
