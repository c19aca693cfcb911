"""Follows a running step and tells which layer, phase and fragment it is in."""

import pickle
import random
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..device.torch_private import next_autograd_number, running_autograd_number
from ..runs.run import LOSS, OPTIMIZER, TOP_LEVEL, Layer
from ..tape.tape import Origin, leaves

# Gradient accumulators get the highest number there is, not their place in the forward pass.
_ACCUMULATOR = 2**63


_following: ContextVar["OriginTracker | None"] = ContextVar("following", default=None)


def begin_pass(fragment: int) -> None:
    """A step says that a fragment's forward pass comes next. Nothing happens unless it is being followed."""
    if tracker := _following.get():
        tracker.begin_pass(fragment)


@contextmanager
def attributed_by(find: Callable[[bool], Origin | None]) -> Iterator[None]:
    """For work that calls no layer, such as compiled code: `find` says where the running operation came from.

    Its argument is True for a fused kernel, which holds several layers' work, and False for a plain operator.
    """
    tracker = _following.get()
    if tracker:
        tracker.find = find
    yield
    if tracker:
        tracker.find = None


@contextmanager
def outside_update() -> Iterator[None]:
    """For an optimizer's closure, whose forward and backward passes run inside `optimizer.step()`."""
    tracker = _following.get()
    if tracker:
        tracker._set_aside(None)
    yield
    if tracker:
        tracker._set_aside(Origin(OPTIMIZER, "update"))


class OriginTracker:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {id(module): name or TOP_LEVEL for name, module in model.named_modules()}
        self._stack: list[str] = []
        self._fragment = 0
        self._site = self._first_site = 0
        self._aside: Origin | None = None
        self._origin = self._last_backward = Origin(LOSS, "loss")
        self._first_numbers: list[int] = []
        self._forward_origins: list[Origin] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._random_state: object = None
        self.python_random_in: Origin | None = None
        self.find: Callable[[bool], Origin | None] | None = None

    @contextmanager
    def following(self, *, watch_python_random: bool = False) -> Iterator[None]:
        self._random_state = python_random_state() if watch_python_random else None
        with ExitStack() as stack:
            # Autograd's own GPU thread would number its nodes apart from ours.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # Those that follow.
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            stack.enter_context(register_module_forward_hook(self._leave))
            stack.enter_context(
                register_optimizer_step_pre_hook(lambda *_: self._set_aside(Origin(OPTIMIZER, "update")))
            )
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: self._set_aside(None)))
            stack.callback(_following.reset, _following.set(self))
            self._move()
            yield
            self._move()

    def current(self, *, fused: bool = False) -> Origin:
        if self.find:  # What Inductor made up by itself goes with what came before.
            self._origin = self.find(fused) or self._origin
        number = running_autograd_number()
        if number is None:
            return self._origin
        if number < _ACCUMULATOR:  # An accumulator runs right after the node that feeds it.
            forward = self._forward_origins[max(bisect_right(self._first_numbers, number) - 1, 0)]
            self._last_backward = replace(forward, phase="backward", fragment=self._origin.fragment)
        return self._last_backward

    def begin_pass(self, fragment: int) -> None:
        """Fragments share their sites; the next forward pass over the whole batch gets new ones."""
        if fragment == 0:
            self._first_site = self._site
        self._fragment, self._site = fragment, self._first_site
        self._move()

    def _set_aside(self, origin: Origin | None) -> None:
        self._aside = origin
        self._move()

    def layers(self) -> tuple[Layer, ...]:
        counts: Counter[str] = Counter()
        for name, parameter in self._model.named_parameters():  # A tied weight counts for its first owner.
            counts[name.rpartition(".")[0]] += parameter.numel()
        return tuple(
            Layer(
                name=name or TOP_LEVEL,
                kind=str(getattr(module, "layer_kind", type(module).__name__)),
                parameters=counts[name],
                output_shape=self._shapes.get(name or TOP_LEVEL),
            )
            for name, module in self._model.named_modules()
        )

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if self._follows(module):
            self._stack.append(self._names[id(module)])
            self._move()

    def _leave(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        if self._follows(module):
            name = self._stack.pop()
            if (tensor := next(leaves(output, torch.Tensor), None)) is not None:
                self._shapes.setdefault(name, tuple(tensor.shape))
            self._move()

    def _follows(self, module: nn.Module) -> bool:
        # Activation checkpointing calls layers again during the backward pass.
        return id(module) in self._names and running_autograd_number() is None

    def _move(self) -> None:
        if self._random_state is not None and self._random_state != python_random_state():
            self.python_random_in, self._random_state = self._origin, None
        self._site += 1
        if self._aside:
            self._origin = self._aside
        elif self._stack:
            self._origin = Origin(self._stack[-1], "forward", self._fragment, self._site)
        else:
            self._origin = Origin(LOSS, "loss", self._fragment, self._site)
        self._first_numbers.append(next_autograd_number())
        self._forward_origins.append(self._origin)


def python_random_state() -> object:
    """NumPy's is taken whole: it keeps every second normal number aside, and its generator may be of any kind."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
