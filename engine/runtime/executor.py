"""The interface that every way of running a step implements."""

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
    """Runs one training step repeatedly. Leaving its `with` block closes it."""

    outputs: Tensors  # The last step's, such as its loss and gradients. The next step may overwrite them.
    cores_per_lane: int | None = None  # Set only when the lanes are CPU threads or processes.
    memory_bytes = 0  # The GPU memory that it reserved when it last started.

    @abstractmethod
    def step(self) -> None:
        """Run one step on the batch in the input buffers. On a GPU this only queues the work."""

    def run(self) -> Tensors:
        """Run one step, and return its outputs."""
        self.step()
        return self.outputs

    def limited_to_lane_cores(self) -> AbstractContextManager[None]:
        """Return a context that limits PyTorch to as many cores as one CPU lane has.

        Work around a step needs it for two reasons. A kernel's rounding depends on its thread count, and OpenMP threads
        keep spinning after their work, on cores that the lanes need.
        """
        return using_cores(self.cores_per_lane) if self.cores_per_lane else nullcontext()

    def release_memory(self) -> None:
        """Give up the outputs and the working memory until the next step, so that another run of the step has room."""
        self.outputs = {}

    def make_room(self) -> None:
        """Release the memory, unless there is too little to be worth the time of getting it back."""
        self.release_memory()

    def close(self) -> None:
        """Release threads and memory."""
        self.outputs = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
