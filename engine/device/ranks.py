"""The processes of a data-parallel run. Outside torch.distributed there is one, and nothing to agree on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ..errors import RunError

LOST = "Another rank stopped or died, which ends the run on every rank. Its own output may say why."


_alone: ContextVar[bool] = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Within it, this process acts as if there were no other rank, so that none need be doing the same."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def active() -> bool:
    return not _alone.get() and dist.is_available() and dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if active() else 1


def own() -> int:
    return dist.get_rank() if active() else 0


def agreed(value: float) -> float:
    """The largest of the ranks' values.

    Every step all-reduces, so whatever decides how many steps follow must pass through here.
    """
    if count() == 1:
        return value
    held = torch.tensor(float(value), dtype=torch.float64)
    with reaching_others():
        dist.all_reduce(held, dist.ReduceOp.MAX, _host_group(dist.group.WORLD))
    return held.item()


@contextmanager
def reaching_others() -> Iterator[None]:
    """Gloo reports a closed connection as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise RunError(LOST) from error


@cache
def _host_group(world: dist.ProcessGroup) -> Any:
    """Keyed by the world, so that a later one gets a group of its own."""
    return dist.new_group(backend="gloo")
