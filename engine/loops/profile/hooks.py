"""Finds whole steps in a script that knows nothing of Lanework.

    … update │ log, fetch, forward, backward, fetch, forward, backward, update │ log, …
             └──────────────────────────── one step ───────────────────────────┘

A step runs from the end of one update to the end of the next, so it holds any accumulation. With several optimizers,
the update that counts is that of the last one to appear.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ...errors import InputError

Part = Literal["loader", "backward", "update", "closure"]
Around = Callable[[Part], AbstractContextManager[object]]


class ScriptHooks:
    stepping: Optimizer  # The one whose update began last.

    def __init__(self, on_step: Callable[[bool], None]) -> None:
        """`on_step` is told whether a new optimizer has appeared, which changes what a step is."""
        self.optimizers: list[Optimizer] = []
        self.loss: Tensor | None = None  # What the last backward pass started from.
        self._on_step, self._pid = on_step, os.getpid()
        self._around: Around = lambda part: nullcontext()
        self._stack, self._update = ExitStack(), ExitStack()
        self._hooked: set[object] = set()
        self._depth = 0  # An optimizer may step another.
        self._is_new = False

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for one in self.optimizers for group in one.param_groups for tensor in group["params"]]

    @property
    def device(self) -> torch.device:
        device, *others = {parameter.device for parameter in self.parameters}
        if others or device.type not in ("cpu", "cuda"):
            raise InputError("The script's parameters must all be on one CUDA device, or all on the CPU.")
        return device

    @contextmanager
    def installed(self) -> Iterator[None]:
        backward, iterate = self._as("backward", torch.autograd.backward), self._as("loader", DataLoader.__iter__)

        @wraps(backward)
        def noting_loss(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self.loss = tensors.detach() if isinstance(tensors, Tensor) else None
            backward(tensors, *args, **kwargs)

        def following(loader: DataLoader[Any]) -> Any:
            if (kind := type(batches := iterate(loader))) not in self._hooked:
                self._hooked.add(kind)
                self._stack.enter_context(patch.object(kind, "__next__", self._as("loader", kind.__next__)))
            return batches

        with self._stack:
            self._stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            self._stack.enter_context(patch.object(torch.autograd, "backward", noting_loss))
            self._stack.enter_context(patch.object(DataLoader, "__iter__", following))
            yield

    @contextmanager
    def around_parts(self, around: Around) -> Iterator[None]:
        before, self._around = self._around, around
        try:
            yield
        finally:
            self._around = before

    def _as(self, part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def followed(*args: Any, **kwargs: Any) -> Any:
            with self._around(part):
                return function(*args, **kwargs)

        return followed

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if os.getpid() != self._pid:
            return None
        if optimizer not in self._hooked:
            # Its own hooks run before the global ones are looked at, so a recorder may come and go in this one.
            self._hooked.add(optimizer)
            self._stack.enter_context(optimizer.register_step_post_hook(self._after_update))
        self._depth += 1
        if self._depth > 1:
            return None
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self._is_new = True
        self.stepping = optimizer
        self._update.enter_context(self._around("update"))

        def followed(value: Any) -> Any:
            return self._as("closure", value) if callable(value) else value

        return (args[0], *map(followed, args[1:])), {name: followed(value) for name, value in kwargs.items()}

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if os.getpid() != self._pid:
            return
        self._depth -= 1
        if not self._depth:
            self._update.close()
            if optimizer is self.optimizers[-1]:
                is_new, self._is_new = self._is_new, False
                self._on_step(is_new)
