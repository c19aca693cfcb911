"""How a caller follows a measurement while it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ..runs.run import NvmlSample, Run

Progress = Callable[[float, str], None]  # Gets the share that is done, and what is being done.


@dataclass(frozen=True)
class Listener:
    """Losses and NVML readings come with the name of their schedule. Readings come from another thread."""

    on_progress: Progress = lambda done, doing: None
    on_partial: Callable[[Run], None] = lambda run: None
    on_loss: Callable[[str, float], None] = lambda schedule, loss: None
    on_reading: Callable[[str, NvmlSample], None] = lambda schedule, sample: None


def part_of(progress: Progress, start: float, share: float, subject: str | None = None) -> Progress:
    """Return a Progress for a task that covers `share` of the whole, from `start` on."""
    return lambda done, doing: progress(start + share * done, f"{subject}: {doing}" if subject else doing)
