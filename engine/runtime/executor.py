"""What every way of running a step offers."""

from collections.abc import Callable
from typing import Protocol

from ..planning.plan import Launch
from ..tape.tape import Tensors

# Called on an operation's lane, after its waits and just before it runs.
LaunchHook = Callable[[Launch], None]


class Executor(Protocol):
    def step(self) -> None:
        """Train on the batch that is in the Step's inputs. On a GPU this only queues work."""

    def outputs(self) -> Tensors:
        """The last step's, such as its loss and gradients. The next step may overwrite them."""

    def close(self) -> None:
        """Give back threads and memory."""
