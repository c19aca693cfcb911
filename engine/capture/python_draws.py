"""Draws from Python's and NumPy's generators, other than the global ones, in a step that has no guards.

Two recordings of `if self.rng.random() < 0.1: return x` mostly agree, so comparing them does not show the draw.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from ..errors import GraphBreak
from .guards.builder import build_guards
from .guards.code_tracer import CodeTracer
from .source_lines import call_step, line_that_names


class PythonDraws:
    def __init__(self, step: Callable[[], object], roots: Mapping[str, object]) -> None:
        """It takes the step once, to learn which generators its code can reach from `roots`."""
        self._code = CodeTracer()
        with self._code.watching():
            call_step(step)
        self._guards = build_guards(self._code, roots, torch.device("cpu"), ())  # Then it reads no tensor.
        self.graph_breaks = list(self._code.unseeded)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._guards.watching_iterators() as advanced:
            yield
        for guard in advanced:
            if guard.is_random:
                cause = f"it draws from '{guard.label}', and a replay would repeat one draw for ever"
                lines = line_that_names(guard.name, self._code.scopes)
                self.graph_breaks.append(GraphBreak(f"{cause}. Use torch.rand on the device", lines=lines))
