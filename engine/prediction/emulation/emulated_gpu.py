"""Enters all parts of the emulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from ...capture.recorder import uncompiled
from ...device.torch_private import without_truncated_draws
from ...workloads.weights import unallocated_weights
from .autocast import cuda_autocast_policies
from .devices import cpu_for_cuda
from .dispatch import UncomputedMode
from .kernel_choice import cuda_kernel_choices
from .values import ValueTracker

_lock = Lock()


@contextmanager
def emulated_gpu() -> Iterator[ValueTracker]:
    """Within the block, CPU tensors stand in for a GPU's. Those made in it are of no use afterwards.

    The dispatcher is shared by all threads, so no other thread may use PyTorch meanwhile.
    """
    values = ValueTracker()
    with (
        _lock,
        uncompiled(),
        unallocated_weights(),
        without_truncated_draws(),  # Its reads would compute every weight of a transformer.
        cuda_autocast_policies(),
        cuda_kernel_choices(),
        cpu_for_cuda(values),
        UncomputedMode(values),
    ):
        yield values
