"""Process-wide state around a compilation: what Inductor must leave as it was, and what makes it faster."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...device.garbage import rare_collections
from ...device.patches import SharedContext, intercept
from ...runtime.snapshot import set_generator_state

_COMPILER_VARIABLES = ("TORCHINDUCTOR_", "TRITON_")


@contextmanager
def compiling() -> Iterator[None]:
    """Return the context in which to compile, and to launch the compiled kernels for the first time."""
    with intercept(torch.cuda, "set_rng_state", _restore_without_reseeding), rare_collections, _kept_environment:
        yield


def _restore_without_reseeding(_original: object, state: Tensor) -> None:
    """Inductor saves and restores the current GPU's generator, which would reseed the dropout of cuDNN's RNNs."""
    set_generator_state(torch.cuda.default_generators[torch.cuda.current_device()], state)


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Inductor sets environment variables. A step that reads any variable has a guard that would then fail."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in [name for name in os.environ if name.startswith(_COMPILER_VARIABLES)]:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]


_kept_environment = SharedContext(_keeping_environment)
