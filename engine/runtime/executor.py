"""The interface that every way of running a step implements."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from ..device.hardware import unallocated_bytes, using_cores
from ..planning.plan import Launch
from ..tape.tape import Tensors

# Called on an operation's lane, after its waits and just before it runs.
LaunchHook = Callable[[Launch], None]

MIN_RELEASED_BYTES = 2**27  # Less GPU memory than this is not worth the time of reserving it again.
_HEADROOM = 1.5  # Another run of a step may need this multiple of an executor's memory.


class Executor(AbstractContextManager["Executor"]):
    """Runs one training step repeatedly. Leaving its `with` block closes it."""

    outputs: Tensors  # The last step's, such as its loss and gradients. The next step may overwrite them.
    cores_per_lane: int | None = None  # Set only when the lanes are CPU threads or processes.
    memory_bytes = 0  # The GPU memory that it reserved when it last started.

    @property
    def has_begun_update(self) -> bool:
        """After a step has failed, whether some of an optimizer's update had run."""
        return False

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

    @property
    def is_released(self) -> bool:
        """Whether the next step must first reserve its working memory again."""
        return False

    def reserve_memory(self) -> None:
        """Undo `release_memory` now, and not in the next step."""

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


def has_room_beside(executors: Collection[Executor], device: torch.device) -> bool:
    """Return whether another run of their step, eager or replayed, fits beside the memory that the executors hold."""
    held_bytes = sum(executor.memory_bytes for executor in executors if not executor.is_released)
    if held_bytes < MIN_RELEASED_BYTES:
        return True
    needed_bytes = _HEADROOM * max(executor.memory_bytes for executor in executors)
    return held_bytes + needed_bytes <= unallocated_bytes(device)
