"""How a caller follows an experiment while it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ..runs.run import NvmlSample, Run

Progress = Callable[[float, str], None]  # The share done, and what is being done.


@dataclass(frozen=True)
class Listener:
    """Losses and readings come with their schedule's name. Readings come from another thread."""

    on_progress: Progress = lambda done, doing: None
    on_partial: Callable[[Run], None] = lambda run: None
    on_loss: Callable[[str, float], None] = lambda schedule, loss: None
    on_reading: Callable[[str, NvmlSample], None] = lambda schedule, sample: None
