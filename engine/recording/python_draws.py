"""Draws from Python's and NumPy's generators, other than the global ones, in a step that has no guards.

Two recordings of `if self.rng.random() < 0.1: return x` mostly agree, so comparing them does not show the draw.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from ..errors import Blocker
from .code_watch import CodeWatch
from .crawler import find_guards
from .source_lines import call_step, line_naming


class PythonDraws:
    def __init__(self, step: Callable[[], object], roots: Mapping[str, object]) -> None:
        """It takes the step once, to learn which generators its code can reach from `roots`."""
        self._code = CodeWatch()
        with self._code.watching():
            call_step(step)
        self._guards = find_guards(self._code, roots, torch.device("cpu"), ())  # Then it reads no tensor.
        self.blockers = list(self._code.unseeded)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._guards.watching_streams() as advanced:
            yield
        for guard in advanced:
            if guard.is_random:
                cause = f"it draws from '{guard.label}', and a replay would repeat one draw for ever"
                lines = line_naming(guard.name, self._code.scopes)
                self.blockers.append(Blocker(f"{cause}. Use torch.rand on the device", lines=lines))
