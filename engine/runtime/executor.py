"""What every way of running a step offers."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from ..device.hardware import using_cores
from ..planning.plan import Launch
from ..tape.tape import Tensors

# Called on an operation's lane, after its waits and just before it runs.
LaunchHook = Callable[[Launch], None]


class Executor(AbstractContextManager["Executor"]):
    """Leaving its `with` block closes it."""

    outputs: Tensors  # The last step's, such as its loss and gradients. The next step may overwrite them.
    cores_per_lane: int | None = None  # Only CPU lanes have a share of the cores.

    @abstractmethod
    def step(self) -> None:
        """Train on the batch that is in the Step's inputs. On a GPU this only queues work."""

    def run(self) -> Tensors:
        self.step()
        return self.outputs

    @property
    def unasked(self) -> "Executor":
        """The replay itself, for a caller who knows that the batch meets the tape's value_guards."""
        return self

    def on_its_cores(self) -> AbstractContextManager[None]:
        """Keep other work to one CPU lane's cores.

        A kernel's rounding depends on its thread count, and threads that just worked spin on, on the lanes' cores.
        """
        return using_cores(self.cores_per_lane) if self.cores_per_lane else nullcontext()

    def close(self) -> None:
        """Give back threads and memory."""
        self.outputs = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
