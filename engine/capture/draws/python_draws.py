"""Records draws from Python's and NumPy's global generators, where a replay can tell all that the step makes of them.

np.random.uniform() < layerdrop                  a number that is only compared: guarded by each yes or no
random.randint(0, 3), random.choice(layers)      any other integer: guarded by its value
x * random.random(), np.random.rand(8)           anything else: not recorded, and so a graph break

The last kind shows because the generators have moved between two recorded draws.
"""

import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ...device.patches import intercept, intercepted_caller, unpatched
from ...errors import SourceLine
from ...runtime.generators import NUMPY_GENERATOR, PYTHON_GENERATOR, GlobalGenerator, python_random_state
from ...tape.tape import ExternKernel
from ..source_lines import STEP_OWNERS, current_source_lines, owner_of_module
from .compared_number import ComparedNumber
from .comparisons import is_only_compared

UNRECORDED_DRAW = (
    "it draws from Python's or NumPy's random numbers, and a replay would repeat one draw for ever. Draw a tensor, as "
    "with torch.rand, or only compare the number, as `if random.random() < p` does"
)

_INTEGERS, _FLOATS = torch.int64, torch.float64
_MAX_INTEGER = 2**62
# For each owner of functions: its generator, and by their results' type, the functions that return one number.
_FUNCTIONS: list[tuple[object, GlobalGenerator, torch.dtype, tuple[str, ...]]] = [
    # randint, randrange, choice, sample and shuffle all draw through this method.
    (random.random.__self__, PYTHON_GENERATOR, _INTEGERS, ("_randbelow",)),  # type: ignore[attr-defined]
    (random, PYTHON_GENERATOR, _INTEGERS, ("randint", "randrange")),
    (random, PYTHON_GENERATOR, _FLOATS, ("random", "uniform", "gauss", "normalvariate", "betavariate")),
    (np.random, NUMPY_GENERATOR, _INTEGERS, ("randint", "choice", "binomial")),
    (np.random, NUMPY_GENERATOR, _FLOATS, ("random", "random_sample", "rand", "randn", "uniform", "normal", "beta")),
]
_FUNCTION_NAMES = {name for *_, names in _FUNCTIONS for name in names}


@dataclass(frozen=True)
class _PythonCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype


def _draw(generator: GlobalGenerator, call: _PythonCall) -> Tensor:
    return torch.scalar_tensor(call.function(*call.args, **call.kwargs), dtype=call.dtype, device="cpu")


PYTHON_DRAW = ExternKernel("draw in Python", _draw, ("generator", "call"), draws_random=True)


class DrawRecorder(Protocol):
    @property
    def is_recording(self) -> bool: ...

    def record_python_draw(self, arguments: tuple[GlobalGenerator, object], draw: Callable[[], Tensor | None]) -> Any:
        """Call `draw`. If it returns a tensor, record that as the result of PYTHON_DRAW, and return it."""


class PythonDraws:
    def __init__(self, recorder: DrawRecorder) -> None:
        self._recorder = weakref.proxy(recorder)  # A cycle would keep the recorded call's tensors alive.
        self.missed_at: tuple[SourceLine, ...] = ()  # Of the first draw that was not recorded, if it was intercepted.
        self._has_missed = False
        self.resume()

    def resume(self) -> None:
        """Go on after code that is not on the tape, whatever that drew."""
        self._expected_state = python_random_state()

    def has_missed_draw(self) -> bool:
        """Return whether anything but the recorded draws has changed a generator's state."""
        self._has_missed = self._has_missed or python_random_state() != self._expected_state
        return self._has_missed

    @contextmanager
    def intercepting(self, *, find_imported_names: bool) -> Iterator[None]:
        """Record the block's draws. Those after `from random import random` need the slow `find_imported_names`."""
        modules = _possible_importers() if find_imported_names else []
        with ExitStack() as stack:
            for owner, generator, dtype, names in _FUNCTIONS:
                for name in names:
                    function = unpatched(vars(owner).get(name), None)
                    importers = [
                        module for module in modules if function and unpatched(vars(module).get(name), None) is function
                    ]
                    for holder in (owner, *importers):
                        stack.enter_context(intercept(holder, name, partial(self._on_call, generator, dtype, name)))
            yield

    def _on_call(
        self,
        generator: GlobalGenerator,
        dtype: torch.dtype,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._recorder.is_recording or self.has_missed_draw():
            return function(*args, **kwargs)
        is_compared = is_only_compared(intercepted_caller(), name)
        lines = current_source_lines()
        if not (_is_constant((args, tuple(kwargs.values()))) and (is_compared or dtype == _INTEGERS)):
            self.missed_at = lines
            return function(*args, **kwargs)
        values = []

        def draw() -> Tensor | None:
            values.append(value := function(*args, **kwargs))
            if not _is_number(value, dtype):
                return None
            self.resume()
            return torch.scalar_tensor(value, dtype=dtype, device="cpu")

        copied_args, copied_kwargs = deepcopy((args, kwargs))
        tensor = self._recorder.record_python_draw(
            (generator, _PythonCall(function, copied_args, copied_kwargs, dtype)), draw
        )
        if tensor is None:
            self.missed_at = lines
            return values[0]
        if is_compared and type(values[0]) in (int, float):
            return ComparedNumber(tensor)
        tensor.item()  # The recorder notes the read.
        return values[0]


def _possible_importers() -> list[ModuleType]:
    """Return the modules, of those whose code a step may run, that have a global with a random function's name."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).keys() & _FUNCTION_NAMES and owner_of_module(name) in STEP_OWNERS
    ]


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    return value is None or isinstance(value, int | float | np.number)


def _is_number(value: Any, dtype: torch.dtype) -> bool:
    if dtype == _FLOATS:
        return type(value) is float
    return isinstance(value, int | np.integer) and abs(int(value)) < _MAX_INTEGER
