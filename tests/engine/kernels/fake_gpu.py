"""A stand-in for Triton's CUDA driver, so that kernels can be compiled and loaded for a GPU that is not here."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from lanework.engine.kernels import loading

_device_numbers = count(100)  # Triton keeps its compiled kernels and the GPU's limits by device number.


@dataclass(frozen=True)
class Gpu:
    capability: int
    sm_count: int
    shared_kib: int  # The most that one block may ask for.


class FakeDriver:
    """Triton's own checks of a kernel's resources run against this. A launch does nothing."""

    def __init__(self, gpu):
        self.loaded = []  # The metadata of each kernel.
        self._gpu = gpu
        self._number = next(_device_numbers)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": gpu.shared_kib * 1024},
            load_binary=lambda *_: (None, None, 0, 0, 1024),  # Module, function, registers, spills, most threads.
        )

    def get_current_device(self):
        return self._number

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._gpu.capability, 32)

    def launcher_cls(self, source, metadata):
        self.loaded.append(metadata)
        return lambda *arguments: None


@contextmanager
def compiling_for(gpu):
    """Compile and load kernels for this GPU, though their tensors are on the CPU."""
    with (
        patch.object(triton.runtime.driver, "_active", FakeDriver(gpu)) as driver,
        patch.object(loading, "_compiles_for", lambda device: True),
    ):
        yield driver
