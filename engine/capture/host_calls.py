"""Optimizers and schedulers, noted while a call is recorded and left off its tape.

They step for real in every replay, so whatever they do, or are told between steps, needs no following.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..device.torch_private import note_stepped
from ..errors import GraphBreak
from .source_lines import Owner, current_source_lines, owner_of

Stepper = Optimizer | LRScheduler
SET_BY_HAND = "it sets the optimizer's learning rate, or the like, by hand. Do that between calls"


def parameters_of(stepper: Stepper) -> list[nn.Parameter]:
    groups = stepper.param_groups if isinstance(stepper, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def handed_to(stepper: Stepper) -> dict[str, Tensor]:
    """A GradScaler leaves these on a fused optimizer for the length of its step."""
    return {name: tensor for name in ("grad_scale", "found_inf") if (tensor := vars(stepper).get(name)) is not None}


def call_host(stepper: Stepper, names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    """`tensors` are its parameters' gradients, and then what it was handed under the last `names`."""
    parameters = parameters_of(stepper)
    for parameter, gradient in zip(parameters, tensors, strict=False):
        parameter.grad = gradient
    handed = dict(zip(names[len(parameters) :], tensors[len(parameters) :], strict=True))
    vars(stepper).update(handed)
    try:
        type(stepper).step(stepper)  # type: ignore[arg-type]  # What a wrapper on the object does is on the tape.
        if isinstance(stepper, Optimizer):
            note_stepped(stepper)
    finally:
        for name in handed:
            delattr(stepper, name)


class HostCalls:
    def __init__(self, optimizers: Sequence[Optimizer], around: Callable[[Stepper, bool], None]) -> None:
        """`around` is called with True before each one, and with False after it."""
        self.steppers: list[Stepper] = []
        self.graph_breaks: list[GraphBreak] = []
        self._optimizers, self._around = optimizers, around
        self._depth = 0  # An optimizer or a scheduler may step others.
        self._settings = self._read_settings()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._enter))
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: self._leave()))
            for kind in {kind for kind in _subclasses(LRScheduler) if "step" in vars(kind)}:
                stack.enter_context(patch.object(kind, "step", self._watched(kind.step)))
            yield
        self._require_same_settings()

    def _watched(self, step: Callable[..., None]) -> Callable[..., None]:
        def watched(*args: Any, **kwargs: Any) -> None:
            self._enter(args[0], args, kwargs)
            step(*args, **kwargs)
            self._leave()

        return watched

    def _enter(self, stepper: Stepper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        name = type(stepper).__name__
        if any(value is not None for value in (*args[1:], *kwargs.values())):
            self._block(f"it gives {name}.step() an argument, such as a closure or a metric")
        if isinstance(stepper, Optimizer) and owner_of(type(stepper).step.__code__.co_filename) is not Owner.TORCH:
            self._block(f"{name}.step has been replaced on the class, and would partly run twice. Make a subclass")
        self._require_same_settings()
        self.steppers.append(stepper)
        self._around(stepper, True)

    def _leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._settings = self._read_settings()
            self._around(self.steppers[-1], False)

    def _require_same_settings(self) -> None:
        if self._settings != self._read_settings():
            self.graph_breaks.append(GraphBreak(SET_BY_HAND))

    def _read_settings(self) -> list[object]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [value for group in groups for value in group.values() if isinstance(value, int | float | tuple)]

    def _block(self, cause: str) -> None:
        self.graph_breaks.append(GraphBreak(cause, lines=current_source_lines()))


def _subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
