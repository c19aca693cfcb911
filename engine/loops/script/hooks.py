"""Finds the updates, backward passes and batches of a script that knows nothing about Lanework.

    … update │ log, fetch, forward, backward, fetch, forward, backward, update │ log, …
             └──────────────────────────── one step ───────────────────────────┘

A step runs from the end of one update to the end of another, so it includes any gradient accumulation. `cycle.py`
decides which updates those are.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from inspect import isfunction
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ...capture.host_calls import parameters_of
from ...capture.source_lines import current_source_lines
from ...device.patches import intercept, internal_hook
from ...device.torch_private import running_optimizer_steps
from ...errors import InputError, SourceLine
from ...runs.run import Shape
from ...tape.tape import leaves
from .manual_updates import ManualUpdates

_MAX_BATCHES_COUNTED = 200

StepPart = Literal["loader", "backward", "update", "closure"]
AroundPart = Callable[[StepPart], AbstractContextManager[object]]


class Update(NamedTuple):
    """One change of the weights, and where the script made it."""

    optimizer: Optimizer | None  # None for a hand-written update.
    lines: tuple[SourceLine, ...]


class ScriptHooks:
    """The hooks may stay for the whole of a script, so they keep no optimizer alive."""

    has_closure: bool  # Whether the update that began last was given a closure.

    def __init__(self, on_update: Callable[[Update], None], *, watch_closures: bool = True) -> None:
        """Without `watch_closures`, an optimizer's step gets the script's own arguments, and a closure is no part."""
        self.idle_optimizers: WeakSet[Optimizer] = WeakSet()  # Those that exist, but have not stepped.
        self.loss: Tensor | None = None  # What the last backward pass started from.
        self.backward_count = 0
        self.update_count = 0
        self.skipped_updates = 0  # During the latest sleep.
        self.batch_shapes: Counter[tuple[Shape, ...]] = Counter()  # Of the DataLoaders' batches that were trained on.
        self._on_update = on_update
        self._watch_closures = watch_closures
        self._stepped: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()  # An ordered set.
        self._current_optimizer: ref[Optimizer] | None = None
        self._manual_updates = ManualUpdates()
        self._pid = os.getpid()
        self._around: AroundPart = lambda part: nullcontext()
        self._installed = ExitStack()
        self._running_update = ExitStack()
        self._hooked: WeakSet[object] = WeakSet()
        self._update_depth = 0  # An optimizer may step another.
        self._backward_depth = 0  # Tensor.backward calls torch.autograd.backward, and checkpointing nests passes.
        self._fetched_shapes: tuple[Shape, ...] = ()
        self._paused = False
        self._updates_to_skip: int | None = None  # Set while the hooks are asleep.

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped."""
        return list(self._stepped)

    @property
    def current_optimizer(self) -> Optimizer:
        """The one whose update began last. Read it only while that update runs."""
        optimizer = self._current_optimizer and self._current_optimizer()
        assert optimizer
        return optimizer

    @property
    def parameters(self) -> list[Tensor]:
        if not self.optimizers:
            return self._manual_updates.parameters
        return list(dict.fromkeys(parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)))

    @property
    def device(self) -> torch.device:
        device, *others = {parameter.device for parameter in self.parameters}
        if others or device.type not in ("cpu", "cuda"):
            raise InputError("The script's parameters must all be on one CUDA device, or all on the CPU.")
        return device

    @property
    def in_backward(self) -> bool:
        return self._backward_depth > 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._installed as stack:
            stack.enter_context(register_optimizer_step_pre_hook(internal_hook(self._before_update)))
            stack.enter_context(intercept(Optimizer, "__init__", self._on_new_optimizer, all_threads=True))
            # A step may end with a backward pass. Inside Tensor.backward, the recorder's modes could not be left.
            stack.enter_context(intercept(Tensor, "backward", self._on_backward, all_threads=True))
            stack.enter_context(intercept(torch.autograd, "backward", self._on_backward, all_threads=True))
            stack.enter_context(intercept(torch.autograd, "grad", self._on_grad, all_threads=True))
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
        """Ignore optimizers and backward passes in the block, which are Lanework's and not the script's."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def sleep(self, updates: int) -> None:
        """Only count the next updates, which costs almost nothing. Call it between updates. A new optimizer ends it."""
        self._updates_to_skip, self.skipped_updates = updates, 0

    def wake(self) -> None:
        self._updates_to_skip = None

    def _is_scripts_call(self) -> bool:
        return self._updates_to_skip is None and os.getpid() == self._pid and not self._paused

    def _call_as(self, part: StepPart, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._around(part):
            return function(*args, **kwargs)

    def _on_new_optimizer(
        self, initialize: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        initialize(optimizer, *args, **kwargs)
        if self._is_scripts_call():
            self.idle_optimizers.add(optimizer)

    def _on_grad(self, grad: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Count a call as a backward pass unless it is part of a loss, such as a gradient penalty, or a compiler's."""
        if type(outputs) is not Tensor or kwargs.get("create_graph"):
            return grad(outputs, *args, **kwargs)
        return self._on_backward(grad, outputs, *args, **kwargs)

    def _on_backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_scripts_call():
            return backward(tensors, *args, **kwargs)
        may_update_by_hand = self._current_optimizer is None
        if may_update_by_hand:
            self._manual_updates.note_graph(leaves(tensors, Tensor))
        if self.in_backward:
            return backward(tensors, *args, **kwargs)
        self.loss = tensors.detach() if isinstance(tensors, Tensor) else None
        self._backward_depth += 1
        try:
            result = self._call_as("backward", backward, tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
        self.backward_count += 1
        if self._fetched_shapes:
            self.batch_shapes[self._fetched_shapes] += 1
            self._fetched_shapes = ()
        if may_update_by_hand and self._manual_updates.follows_update(lines := current_source_lines()):
            self._on_update(Update(None, lines))
        return result

    def _on_iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = self._call_as("loader", iterate, loader)
        # A subclass may return a generator, whose class cannot be patched.
        if type(iterator) not in self._hooked and isfunction(getattr(type(iterator), "__next__", None)):
            self._hooked.add(type(iterator))
            self._installed.enter_context(intercept(type(iterator), "__next__", self._on_fetch, all_threads=True))
        return iterator

    def _on_fetch(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        if self._updates_to_skip is not None:
            return fetch(iterator)
        with self._around("loader"):
            batch = fetch(iterator)
            if self.backward_count < _MAX_BATCHES_COUNTED:
                tensors = leaves(list(batch.values()) if isinstance(batch, Mapping) else batch, Tensor)
                self._fetched_shapes = tuple(tuple(tensor.shape) for tensor in tensors if not tensor.is_nested)
        return batch

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._updates_to_skip is not None:
            is_outermost = optimizer in self._stepped
            if optimizer in self._hooked and self.skipped_updates + is_outermost <= self._updates_to_skip:
                self.skipped_updates += is_outermost
                return None
            self.wake()
        if not self._is_scripts_call():
            return None
        if optimizer not in self._hooked:
            # An optimizer's own hooks run before the global ones, so a recorder can add and remove those in this one.
            self._hooked.add(optimizer)
            self.idle_optimizers.discard(optimizer)
            self._installed.enter_context(optimizer.register_step_post_hook(internal_hook(self._after_update)))
        # An update that raised never ended, so the stack decides whether this one is inside another.
        self._update_depth = running_optimizer_steps() if self._update_depth else 1
        if self._update_depth > 1:
            return None
        if optimizer not in self._stepped:
            self._stepped[optimizer] = None
            self._manual_updates = ManualUpdates()  # It holds the weights.
        self._current_optimizer = ref(optimizer)
        self.has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._running_update.enter_context(self._around("update"))
        if not self._watch_closures:
            return None

        def wrap(value: Any) -> Any:
            return partial(self._call_as, "closure", value) if callable(value) else value

        return (args[0], *map(wrap, args[1:])), {name: wrap(value) for name, value in kwargs.items()}

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if not (self._update_depth and self._is_scripts_call()):  # The hooks may have slept through its start.
            return
        self._update_depth -= 1
        if self._update_depth > 0:
            return
        self._running_update.close()
        self.update_count += 1
        self._on_update(Update(optimizer, current_source_lines()))
