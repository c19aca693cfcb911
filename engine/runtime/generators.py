"""Python's and NumPy's global random generators, with the part of torch.Generator's interface that Lanework uses."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class GlobalGenerator:
    name: str
    read: Callable[[], Any] = field(repr=False)
    write: Callable[[Any], None] = field(repr=False)
    manual_seed: Callable[[int], None] = field(repr=False)
    device: ClassVar[torch.device] = torch.device("cpu")

    def get_state(self) -> Tensor:
        return torch.frombuffer(bytearray(pickle.dumps(self.read())), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> None:
        self.write(pickle.loads(state.numpy().tobytes()))


RandomGenerator = torch.Generator | GlobalGenerator

PYTHON_GENERATOR = GlobalGenerator("Python", random.getstate, random.setstate, random.seed)
# NumPy's whole state is needed, because it caches every second normal number and may use any bit generator.
NUMPY_GENERATOR = GlobalGenerator(
    "NumPy", partial(np.random.get_state, legacy=False), np.random.set_state, np.random.seed
)
GLOBAL_GENERATORS = (PYTHON_GENERATOR, NUMPY_GENERATOR)


def python_random_state() -> object:
    """Return a comparable copy of the state of Python's and NumPy's global generators."""
    return PYTHON_GENERATOR.read(), pickle.dumps(NUMPY_GENERATOR.read())
