"""What every way of running a step offers."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ..planning.plan import Launch

# Called on an operation's lane, after its waits and just before it runs.
LaunchHook = Callable[[Launch], None]


class Executor(Protocol):
    def step(self) -> None:
        """Train on the batch that is in the trainer's input tensors. On a GPU this only queues work."""

    def outputs(self) -> list[Tensor | None]:
        """The last step's loss, then each parameter's gradient. The next step may overwrite them."""

    def close(self) -> None:
        """Give back threads and memory."""
