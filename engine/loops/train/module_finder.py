"""Finds the modules that a script trains, by watching the calls that it makes during a step.

    DistributedDataParallel ─▶ Net ─▶ Block, Block, Linear        Net is found
    agent.get_action() ─▶ actor, critic                           both are found

A module is found if a call of it needed gradients, and no module that could be replayed made that call. Global hooks
slow every module down, so they are registered only while there may be something to find.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ...device.patches import internal_hook
from ...device.torch_private import after_every_module, is_compile_wrapper, running_autograd_number
from ...runs.run import Shape
from ..script.tensors import shapes_in, tensors_in

_MAX_CALLS_WITHOUT_PASS = 50_000


@dataclass(eq=False)
class _Sighting:
    module: ref[nn.Module]  # A module that lives for only one call, such as a slice of a Sequential, is not found.
    has_weights: bool
    is_trainable: bool  # When it was first seen.
    runs_compiled_code: bool = False
    input_shapes: tuple[Shape, ...] = ()
    # How many of its calls needed gradients, by the modules that were running, outermost first.
    passes: Counter[tuple["_Sighting", ...]] = field(default_factory=Counter)

    @property
    def can_be_replayed(self) -> bool:
        return self.has_weights and not self.runs_compiled_code and self.module() is not None


@dataclass(frozen=True)
class FoundModule:
    module: nn.Module
    passes: int  # The calls that needed gradients.
    input_shapes: tuple[Shape, ...]  # Of the first of them.


class _RunningCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Sighting] = []


class ModuleFinder:
    def __init__(self, on_call: Callable[[], None]) -> None:
        """While it watches, `on_call` is told of every call of a module."""
        self.is_watching = False
        self.has_given_up = False  # The last watch ended by itself, in a long run of inference.
        self.trainable_calls = 0  # Of modules that have weights to train, with or without gradients.
        self._on_call = on_call
        self._calls_without_pass = 0
        self._hooks = ExitStack()
        self._sightings: dict[int, _Sighting] = {}  # By the module's id, as a module may define `__eq__`.
        self._running = _RunningCalls()

    @property
    def is_inside_module(self) -> bool:
        """Whether this thread is running a module that has weights."""
        return any(sighting.has_weights for sighting in self._running.stack)

    def watch(self) -> None:
        if not self.is_watching:
            self.is_watching, self.has_given_up = True, False
            self._calls_without_pass = 0
            self._register_hooks()

    def stop(self) -> list[FoundModule]:
        """Stop watching, and return what was found since `watch`, in the order of the first calls."""
        self.is_watching = False
        self._hooks.close()
        found = []
        for sighting in list(self._sightings.values()):
            module = sighting.module()
            outermost = [
                count
                for callers, count in sighting.passes.items()
                if not any(caller.can_be_replayed for caller in callers)
            ]
            if module is not None and sighting.can_be_replayed and outermost:
                found.append(FoundModule(module, sum(outermost), sighting.input_shapes))
        self._sightings = {}
        self._running = _RunningCalls()
        return found

    @contextmanager
    def around_compiled_code(self) -> Iterator[None]:
        """Remove the hooks in the block, or Dynamo would compile them. No running module can be replayed."""
        for sighting in self._running.stack:
            sighting.runs_compiled_code = True
        self._hooks.close()
        try:
            yield
        finally:
            self._hooks.close()
            if self.is_watching:
                self._register_hooks()

    def _register_hooks(self) -> None:
        self._hooks.enter_context(register_module_forward_pre_hook(internal_hook(self._enter)))
        self._hooks.enter_context(after_every_module(internal_hook(self._leave)))

    def _enter(self, module: nn.Module, _: Any) -> None:
        if _is_being_traced():
            return
        self._on_call()
        sighting = self._sightings.get(id(module))
        if sighting is None or sighting.module() is not module:
            has_weights = next(module.parameters(), None) is not None and not _is_wrapper(module)
            sighting = self._sightings[id(module)] = _Sighting(ref(module), has_weights, is_trainable(module))
        self._running.stack.append(sighting)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if _is_being_traced():
            return
        stack = self._running.stack
        if not stack or stack[-1].module() is not module:  # The call began before the hooks were registered.
            return
        sighting = stack.pop()
        self.trainable_calls += sighting.is_trainable
        self._calls_without_pass += 1
        # Activation checkpointing calls layers again in the backward pass.
        may_be_pass = sighting.has_weights and torch.is_grad_enabled() and running_autograd_number() is None
        if may_be_pass and (is_trainable(module) or any(tensor.requires_grad for tensor in tensors_in(output))):
            if not sighting.passes:
                sighting.input_shapes = shapes_in((args, kwargs))
            sighting.passes[tuple(stack)] += 1
            self._calls_without_pass = 0
        elif self._calls_without_pass > _MAX_CALLS_WITHOUT_PASS and not stack:
            self.is_watching, self.has_given_up = False, True
            self._hooks.close()


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_compile_wrapper(module)
