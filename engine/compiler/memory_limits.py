"""How much GPU memory auto may spend on speed, and how it says that memory decided its choice."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..device import ranks
from ..device.hardware import MIB, available_bytes
from ..errors import UnavailableError
from ..planning.plan import Launch
from ..runs.run import Attempt
from ..runtime.executor import LaunchHook

_MAX_MEMORY_OVER_SERIAL = 1.25
ALWAYS_ALLOWED_MIB = 512
_MAX_MEMORY_OVER_LOOP = 1.22
_AMPLE_SHARE = 0.5  # The rest is left for evaluation, larger batches and other programs.
_SPEEDUP_FOR_MORE_MEMORY = 1.05
_LAUNCHES_PER_MEMORY_READING = 8


class OverMemoryCeiling(UnavailableError):
    """A candidate's capture was abandoned, because it took too much memory."""


@dataclass(frozen=True)
class MemoryLimits:
    """Limits on all the memory that the process reserves while a candidate runs."""

    usual_mib: float  # Up to here, the fastest candidate wins.
    ample_mib: float  # Up to here the GPU has ample room, so a clearly faster candidate may use more than usual.
    # In a user's own loop, a capture is abandoned once it passes this. Otherwise the search would raise the peak.
    ceiling_mib: float | None = None

    @classmethod
    def of(
        cls, *, serial_mib: float, available_mib: float, in_flight: int = 1, loop_peak_mib: float | None = None
    ) -> "MemoryLimits":
        ample_mib = _AMPLE_SHARE * available_mib
        ceiling_mib = None
        if loop_peak_mib is not None:
            # Each stream has a cuBLAS workspace and cached blocks of its own, which outweigh a small loop's share.
            with_allowance_mib = min(loop_peak_mib + ALWAYS_ALLOWED_MIB, ample_mib)
            ceiling_mib = max(_MAX_MEMORY_OVER_LOOP * loop_peak_mib, with_allowance_mib, serial_mib, ALWAYS_ALLOWED_MIB)
        return cls(max(_MAX_MEMORY_OVER_SERIAL * in_flight * serial_mib, ALWAYS_ALLOWED_MIB), ample_mib, ceiling_mib)

    @property
    def max_mib(self) -> float:
        return max(self.usual_mib, self.ample_mib)

    def allows(self, attempt: Attempt) -> bool:
        return (attempt.memory_mib or 0) <= self.max_mib

    def cost(self, attempt: Attempt) -> float:
        """Return the step's time, with too much memory counted as slowness, so that a search can find its way back."""
        memory_mib = attempt.memory_mib or 0
        handicap = _SPEEDUP_FOR_MORE_MEMORY if memory_mib > self.usual_mib else 1.0
        return (attempt.step_ms or math.inf) * handicap * max(memory_mib / self.max_mib, 1.0) ** 4


def describe_memory_choice(chosen: Attempt, attempts: Sequence[Attempt], usual_mib: float) -> str | None:
    """Return what memory had to do with the choice, if anything. The first attempt is the baseline."""
    chosen_ms, chosen_mib = chosen.step_ms or math.inf, chosen.memory_mib or 0
    larger = [attempt for attempt in attempts if (attempt.memory_mib or 0) > max(chosen_mib, usual_mib)]
    fastest = min(larger, key=lambda attempt: attempt.step_ms or math.inf, default=None)
    if fastest and fastest.step_ms and fastest.step_ms * 1.01 < chosen_ms:
        return (
            f"Memory decided auto's choice: {_name(fastest)} was {chosen_ms / fastest.step_ms:.2f}× as fast as "
            f"{_name(chosen)}, but needs {fastest.memory_mib:,.0f} MiB in place of {chosen_mib:,.0f}."
        )
    if chosen_mib > usual_mib:
        return (
            f"auto chose {_name(chosen)} although it needs {chosen_mib:,.0f} MiB, where {_name(attempts[0])} needs "
            f"{attempts[0].memory_mib:,.0f}. It is clearly faster than any that needs less, and the GPU has ample room."
        )
    if untimed := [attempt for attempt in attempts if attempt.exceeded_memory and attempt.step_ms is None]:
        return f"Memory limited auto's choice: it could not time {_name(untimed[0])}, because {untimed[0].ruled_out}."
    return None


def needs_more_than(limit_mib: float) -> str:
    return f"it needs more than {limit_mib:,.0f} MiB"


def memory_watch(ceiling_mib: float, device: torch.device) -> LaunchHook:
    """Return a hook that abandons a capture once the process has reserved more than the ceiling."""
    launches = itertools.count(1)

    def before_launch(_: Launch) -> None:
        if (
            next(launches) % _LAUNCHES_PER_MEMORY_READING == 0
            and torch.cuda.memory_reserved(device) > ceiling_mib * MIB
        ):
            raise OverMemoryCeiling(needs_more_than(ceiling_mib))

    return before_launch


def reserved_memory_mib(device: torch.device) -> float | None:
    """Return the GPU memory that the rank with the most of it has reserved, or None on a CPU."""
    return ranks.max_over_ranks(torch.cuda.memory_reserved(device) / MIB) if device.type == "cuda" else None


def available_memory_mib(device: torch.device) -> float:
    """Return the GPU memory that the rank with the least of it may use."""
    return -ranks.max_over_ranks(-available_bytes(device) / MIB) if device.type == "cuda" else 0.0


def _name(attempt: Attempt) -> str:
    lanes = attempt.lanes_used or attempt.lanes
    if lanes is None and attempt.step_ms is None:
        return f"{attempt.schedule} on all its streams"
    return f"{attempt.schedule} on {lanes} streams" if lanes and lanes > 1 else attempt.schedule
