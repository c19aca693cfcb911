"""Intercepts the `@triton.jit` kernels that a step launches directly, which PyTorch's dispatcher does not see."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..device.patches import intercept
from .tape import ExternKernel

# The classes whose `run` method launches a kernel, by module. They are intercepted only if Triton is imported.
_KERNEL_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


@dataclass(frozen=True)
class _TritonLaunch:
    """Repeats one launch, with the same grid, on new arguments."""

    kernel: Any
    run: Callable[..., Any]
    grid: tuple[int, ...]
    keywords: tuple[str, ...]  # The last arguments are passed by these names.

    def __call__(self, *args: Any, warmup: bool = False) -> Any:
        """Launch the kernel or, with `warmup`, only compile it."""
        positional_count = len(args) - len(self.keywords)
        kwargs = dict(zip(self.keywords, args[positional_count:], strict=True))
        return self.run(self.kernel, *args[:positional_count], grid=self.grid, warmup=warmup, **kwargs)


@contextmanager
def intercepting_triton(launch: Callable[[ExternKernel, tuple[Any, ...]], Any]) -> Iterator[None]:
    """Pass this thread's Triton launches to `launch`, as an ExternKernel and its arguments, in place of running them.

    Triton does not say which tensors a kernel writes, so all of them count as written.
    """

    def on_run(run: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        names = (*kernel.arg_names[: len(args)], *kwargs)
        values = (*args, *kwargs.values())
        if callable(grid):  # Call it now, as it may read variables that will have changed by the time of a replay.
            defaults = {name: parameter.default for name, parameter in inspect.signature(kernel.fn).parameters.items()}
            grid = grid(defaults | dict(zip(names, values, strict=True)))
        repeat = _TritonLaunch(kernel, run, tuple(grid), keywords=tuple(kwargs))
        return launch(ExternKernel(kernel.fn.__name__, repeat, parameters=names, writes=frozenset(names)), values)

    with ExitStack() as stack:
        for module, class_name in _KERNEL_CLASSES.items():
            if kernel_class := getattr(sys.modules.get(module), class_name, None):
                stack.enter_context(intercept(kernel_class, "run", on_run))
        yield
