"""The ranks of a data-parallel run. Without torch.distributed, these functions act as for a single rank."""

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
    """Act as the only rank within the block, for work that the other ranks are not doing."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def active() -> bool:
    """Return whether this process is one rank of a process group."""
    return not _alone.get() and dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """Return the number of ranks."""
    return dist.get_world_size() if active() else 1


def rank() -> int:
    """Return this process's rank."""
    return dist.get_rank() if active() else 0


def max_over_ranks(value: float) -> float:
    """Return the maximum of `value` over all ranks.

    Each step has an all-reduce, so all ranks must run the same number of steps. Any value that decides that number,
    such as a measured time, must pass through here.
    """
    if world_size() == 1:
        return value
    maximum = torch.tensor(float(value), dtype=torch.float64)
    try:
        dist.all_reduce(maximum, dist.ReduceOp.MAX, _host_group(dist.group.WORLD))
    except RuntimeError as error:  # Gloo has no exception class for a closed connection.
        raise RunError(LOST) from error
    return maximum.item()


@cache
def _host_group(world: dist.ProcessGroup) -> Any:
    """Return a Gloo group for CPU tensors. `world` is the cache key, so a new default group gets a new one."""
    return dist.new_group(backend="gloo")
