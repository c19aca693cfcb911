"""A `@triton.jit` kernel that the step launches directly. The dispatcher does not see it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from .tape import ExternKernel

_LAUNCHERS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    run: Callable[..., Any]
    grid: tuple[int, ...]
    keywords: tuple[str, ...]  # The last arguments go by these names.

    def __call__(self, *args: Any, warmup: bool = False) -> Any:
        """With `warmup`, it only compiles."""
        positional = len(args) - len(self.keywords)
        named = dict(zip(self.keywords, args[positional:], strict=True))
        return self.run(self.kernel, *args[:positional], grid=self.grid, warmup=warmup, **named)


@contextmanager
def intercepting_triton(launch: Callable[[ExternKernel, tuple[Any, ...]], Any]) -> Iterator[None]:
    """Hand each launch to `launch`. Nothing says which tensors a kernel writes, so all of them count as written."""

    def intercepted(run: Callable[..., Any]) -> Callable[..., Any]:
        def intercept(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if warmup:
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            names, values = (*kernel.arg_names[: len(args)], *kwargs), (*args, *kwargs.values())
            if callable(grid):  # It may read variables that will have changed by the time of a replay.
                declared = inspect.signature(kernel.fn).parameters
                grid = grid(
                    {name: one.default for name, one in declared.items()} | dict(zip(names, values, strict=True))
                )
            repeat = _Launch(kernel, run, tuple(grid), tuple(kwargs))
            return launch(ExternKernel(kernel.fn.__name__, repeat, names, frozenset(names)), values)

        return intercept

    with ExitStack() as stack:
        for module, name in _LAUNCHERS.items():
            if launcher := getattr(sys.modules.get(module), name, None):
                stack.enter_context(patch.object(launcher, "run", intercepted(launcher.run)))
        yield
