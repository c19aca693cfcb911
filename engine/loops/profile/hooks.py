"""Finds the boundaries of steps in a script that knows nothing about Lanework.

    … update │ log, fetch, forward, backward, fetch, forward, backward, update │ log, …
             └──────────────────────────── one step ───────────────────────────┘

A step runs from the end of one update to the end of the next, so it includes any gradient accumulation. With several
optimizers, the update that counts is that of the last one to appear.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ...capture.host_calls import parameters_of
from ...device.patches import intercept, internal_hook
from ...errors import InputError

StepPart = Literal["loader", "backward", "update", "closure"]
AroundPart = Callable[[StepPart], AbstractContextManager[object]]


class ScriptHooks:
    current_optimizer: Optimizer  # The one whose update began last.
    has_closure: bool  # Whether that update was given a closure.

    def __init__(self, on_step: Callable[[bool], None]) -> None:
        """`on_step` is called after each step. It is told of a new optimizer, which changes what a step is."""
        self.optimizers: list[Optimizer] = []
        self.loss: Tensor | None = None  # What the last backward pass started from.
        self._on_step = on_step
        self._pid = os.getpid()
        self._around: AroundPart = lambda part: nullcontext()
        self._installed = ExitStack()
        self._running_update = ExitStack()
        self._hooked: set[object] = set()
        self._depth = 0  # An optimizer may step another.
        self._has_new_optimizer = False
        self._paused = False

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    @property
    def device(self) -> torch.device:
        device, *others = {parameter.device for parameter in self.parameters}
        if others or device.type not in ("cpu", "cuda"):
            raise InputError("The script's parameters must all be on one CUDA device, or all on the CPU.")
        return device

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._installed as stack:
            stack.enter_context(register_optimizer_step_pre_hook(internal_hook(self._before_update)))
            stack.enter_context(intercept(torch.autograd, "backward", self._on_backward, all_threads=True))
            stack.enter_context(intercept(DataLoader, "__iter__", self._on_iterate, all_threads=True))
            yield

    @contextmanager
    def around_parts(self, around: AroundPart) -> Iterator[None]:
        """In the block, enter `around(part)` around each such part of the script's steps."""
        previous = self._around
        self._around = around
        try:
            yield
        finally:
            self._around = previous

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore optimizer steps in the block, which are Lanework's and not the script's."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _call_as(self, part: StepPart, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._around(part):
            return function(*args, **kwargs)

    def _on_backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        self.loss = tensors.detach() if isinstance(tensors, Tensor) else None
        self._call_as("backward", backward, tensors, *args, **kwargs)

    def _on_iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = self._call_as("loader", iterate, loader)
        if type(iterator) not in self._hooked:
            self._hooked.add(type(iterator))
            on_next = partial(self._call_as, "loader")
            self._installed.enter_context(intercept(type(iterator), "__next__", on_next, all_threads=True))
        return iterator

    def _is_scripts_update(self) -> bool:
        return os.getpid() == self._pid and not self._paused

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_scripts_update():
            return None
        if optimizer not in self._hooked:
            # An optimizer's own hooks run before the global ones, so a recorder can add and remove those in this one.
            self._hooked.add(optimizer)
            self._installed.enter_context(optimizer.register_step_post_hook(internal_hook(self._after_update)))
        self._depth += 1
        if self._depth > 1:
            return None
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self._has_new_optimizer = True
        self.current_optimizer = optimizer
        self.has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._running_update.enter_context(self._around("update"))

        def wrap(value: Any) -> Any:
            return partial(self._call_as, "closure", value) if callable(value) else value

        return (args[0], *map(wrap, args[1:])), {name: wrap(value) for name, value in kwargs.items()}

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self._is_scripts_update():
            return
        self._depth -= 1
        if self._depth > 0:
            return
        self._running_update.close()
        if optimizer is self.optimizers[-1]:
            has_new_optimizer = self._has_new_optimizer
            self._has_new_optimizer = False
            self._on_step(has_new_optimizer)
