"""Steps of optimizers and learning-rate schedulers, which the recorder leaves off the tape.

Each leaves a marker in its place. `Program` later replaces the marker with update operations if it can, and otherwise
makes the call for real in every replay, after repeating what the step had stored for it (see `host_state.py`).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..device.patches import intercept
from ..device.torch_private import (
    disable_dispatch_modes,
    note_stepped,
    optimizer_step_hooks,
    storage_identity,
    tensor_version,
)
from ..errors import GraphBreak
from .guards.code_tracer import CodeTracer
from .host_results import Continuation
from .host_state import SCALER_ATTRIBUTES, HostState, Place
from .recorder import is_state, mark_host_call, set_paused
from .source_lines import Owner, current_source_lines, line_that_mentions, owner_of
from .state_tensors import has_plain_memory
from .templates import ByIdentity, Template

Stepper = Optimizer | LRScheduler


@dataclass(frozen=True)
class _GradientModes:
    grad_enabled: bool
    autocast_dtypes: tuple[tuple[str, torch.dtype | None], ...]  # By device type. None if autocast is off.

    @classmethod
    def current(cls) -> "_GradientModes":
        dtypes = (
            (kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
            for kind in ("cpu", "cuda")
        )
        return cls(torch.is_grad_enabled(), tuple(dtypes))

    def enter(self, stack: ExitStack) -> None:
        stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
        for kind, dtype in self.autocast_dtypes:
            if dtype or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))


@dataclass(frozen=True)
class _MarkerTensor:
    """A placeholder for one of the tensors that a marker lists."""

    index: int
    is_copied: bool  # The stepper may keep it, and so must not get memory that the next replay overwrites.
    subclass: type[Tensor] | None


@dataclass(frozen=True)
class HostSetup:
    """What the step's Python did for a host call, besides computing the stepper's own gradients."""

    scaler_attributes: tuple[str, ...] = ()  # Their tensors follow the gradients in the marker.
    places: tuple[Place, ...] = ()
    values: Template | None = None  # A list, with a value for each place.
    modes: _GradientModes | None = None  # None if they are those around the step.


def parameters_of(stepper: Stepper) -> list[nn.Parameter]:
    groups = stepper.param_groups if isinstance(stepper, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def hyperparameters_of(optimizers: Sequence[Optimizer]) -> list[object]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [value for group in groups for value in group.values() if isinstance(value, int | float | tuple)]


def call_host(
    stepper: Stepper, setup: HostSetup, tensors: Sequence[Tensor | None], *, undo_stores: bool = False
) -> None:
    """Step for real, given the tensors of a marker, which start with the parameters' gradients."""
    parameters = parameters_of(stepper)
    for parameter, gradient in zip(parameters, tensors, strict=False):
        parameter.grad = gradient
    with ExitStack() as stack:
        for name, tensor in zip(setup.scaler_attributes, tensors[len(parameters) :], strict=False):
            setattr(stepper, name, tensor)
            stack.callback(delattr, stepper, name)
        if undo_stores:
            for place in setup.places:
                stack.callback(place.write, place.read())
        if setup.values:
            stack.enter_context(_storing(setup.places, setup.values, tensors))
        if setup.modes:
            setup.modes.enter(stack)
        # The class's own method: what a wrapper on the instance does was recorded on the tape.
        type(stepper).step(stepper)  # type: ignore[arg-type]
        if isinstance(stepper, Optimizer):
            note_stepped(stepper)


@contextmanager
def _storing(places: Sequence[Place], values: Template, tensors: Sequence[Any]) -> Iterator[None]:
    """Repeat the stores. If the block changes a copied tensor in place, later segments see that too."""
    given: dict[_MarkerTensor, Tensor] = {}

    def tensor_for(placeholder: _MarkerTensor) -> Tensor:
        if placeholder not in given:
            tensor = tensors[placeholder.index].clone() if placeholder.is_copied else tensors[placeholder.index]
            given[placeholder] = tensor.as_subclass(placeholder.subclass) if placeholder.subclass else tensor
        return given[placeholder]

    for place, value in zip(places, values.build(tensor_for), strict=True):
        place.write(value)
    yield
    for placeholder, tensor in given.items():
        if placeholder.is_copied and tensor_version(tensor):
            tensors[placeholder.index].copy_(tensor.detach())


class HostCallRecorder:
    """Marks host calls on the tape that is being recorded, and hides their work from the recorder and the tracer."""

    def __init__(
        self, tracer: CodeTracer, parameter_names: Mapping[Tensor, str], expected: Iterable[Stepper] = ()
    ) -> None:
        """Make it just before the step. It follows what the step stores for the `expected` steppers."""
        self.steppers: list[Stepper] = []  # One for each marker.
        self.graph_breaks: list[GraphBreak] = []
        self.continuations: list[Continuation] = []
        self.state = HostState(expected)
        self._tracer = tracer
        self._parameter_names = parameter_names
        self._outer_modes = _GradientModes.current()

    def begin(self, stepper: Stepper) -> None:
        self._tracer.ignore(True)
        parameters = parameters_of(stepper)
        scaler_tensors = {
            name: vars(stepper)[name] for name in SCALER_ATTRIBUTES if vars(stepper).get(name) is not None
        }
        names = [self._parameter_names.get(parameter, f"parameter {n}") for n, parameter in enumerate(parameters)]
        names += scaler_tensors
        with disable_dispatch_modes():
            tensors = [*(parameter.grad for parameter in parameters), *scaler_tensors.values()]
            stores = self.state.stores_for(stepper, parameters)
            values = self._describe_stores(stores, tensors) if stores else None
            self._check_state(stepper, tensors)
        names += [f"stored tensor {number}" for number in range(len(tensors) - len(names))]
        modes = _GradientModes.current()
        setup = HostSetup(tuple(scaler_tensors), tuple(stores), values, None if modes == self._outer_modes else modes)
        self.steppers.append(stepper)
        mark_host_call(names, tensors, setup)
        set_paused(True)

    def end(self) -> None:
        with disable_dispatch_modes():
            self.state.note_host_call(self.steppers[-1])
        self.continuations.append(Continuation.here(self.steppers[-1], len(self._tracer.scopes)))
        self._tracer.ignore(False)
        set_paused(False)

    @contextmanager
    def intercepting(self, optimizers: Sequence[Optimizer], *, inline_fused: bool) -> Iterator[None]:
        """Make a host call of each optimizer step and scheduler step in the block.

        With `inline_fused`, optimizers with `fused=True` are left to the recorder, like any other operators.
        """
        depth = 0  # An optimizer or a scheduler may step others.
        hyperparameters = hyperparameters_of(optimizers)

        def is_inlined(stepper: Stepper) -> bool:
            return inline_fused and isinstance(stepper, Optimizer) and bool(stepper.defaults.get("fused"))

        def before(stepper: Stepper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal depth
            depth += 1
            if depth == 1 and not is_inlined(stepper):
                self._check_call(stepper, [*args[1:], *kwargs.values()])
                self._check_hyperparameters(optimizers, hyperparameters)
                self.begin(stepper)

        def after(stepper: Stepper, *_: object) -> None:
            nonlocal depth, hyperparameters
            depth -= 1
            if depth == 0 and not is_inlined(stepper):
                hyperparameters = hyperparameters_of(optimizers)
                self.end()

        def step_scheduler(step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            before(args[0], args, kwargs)
            step(*args, **kwargs)
            after(args[0])

        with ExitStack() as stack:
            stack.enter_context(optimizer_step_hooks(before, after))
            for scheduler_class in _subclasses(LRScheduler):  # Schedulers have no hooks.
                if "step" in vars(scheduler_class):
                    stack.enter_context(intercept(scheduler_class, "step", step_scheduler))
            yield
        self._check_hyperparameters(optimizers, hyperparameters)

    def _describe_stores(self, stores: dict[Place, Any], tensors: list[Tensor | None]) -> Template:
        """Return the stored values as a template, and append the tensors in them to the marker's `tensors`."""
        gradients = [*tensors, *(value for place, value in stores.items() if place.is_gradient)]
        shared = {storage_identity(tensor) for tensor in gradients if tensor is not None and has_plain_memory(tensor)}
        placeholders: dict[int, object] = {}

        def placeholder_for(tensor: Tensor) -> object:
            if isinstance(tensor, nn.Parameter) or not has_plain_memory(tensor):
                return ByIdentity(tensor)
            if id(tensor) not in placeholders:
                is_copied = storage_identity(tensor) not in shared and not is_state(tensor)
                subclass = None if type(tensor) is Tensor else type(tensor)
                placeholders[id(tensor)] = _MarkerTensor(len(tensors), is_copied, subclass)
                tensors.append(tensor)
            return placeholders[id(tensor)]

        return Template.of(list(stores.values()), placeholder_for, is_kept=self.state.existed_before)

    def _check_state(self, stepper: Stepper, tensors: Sequence[Tensor | None]) -> None:
        name = type(stepper).__name__
        causes = []
        names = self.state.names_used_by(stepper)
        for changed in self.state.untracked_changes(stepper):
            what = "assigns to the .data of a tensor" if isinstance(changed, Tensor) else "changes a NumPy array"
            causes.append(f"it {what} before {name}.step() uses it. Change a tensor in place, as copy_ does")
        for attribute in names.intersection(key for tensor in tensors if tensor is not None for key in vars(tensor)):
            causes.append(f"{name}.step() reads '{attribute}' on a tensor that the step made. Set it on the parameter")
        differentiates = not names.isdisjoint(("autograd", "backward"))
        if differentiates and any(tensor is not None and tensor.grad_fn for tensor in tensors):
            causes.append(
                f"{name}.step() differentiates through the step, whose autograd graph a replay does not build"
            )
        self.graph_breaks += [GraphBreak(cause, lines=current_source_lines()) for cause in causes]

    def _check_call(self, stepper: Stepper, arguments: list[Any]) -> None:
        name = type(stepper).__name__
        causes = []
        if any(argument is not None for argument in arguments):
            causes.append(f"it gives {name}.step() an argument, such as a closure or a metric")
        if isinstance(stepper, Optimizer) and owner_of(type(stepper).step.__code__.co_filename) is not Owner.TORCH:
            causes.append(f"{name}.step has been replaced on the class, and would partly run twice. Make a subclass")
        self.graph_breaks += [GraphBreak(cause, lines=current_source_lines()) for cause in causes]

    def _check_hyperparameters(self, optimizers: Sequence[Optimizer], expected: list[object]) -> None:
        if hyperparameters_of(optimizers) != expected:
            cause = "it sets the optimizer's learning rate, or another hyperparameter, by hand. Do that between calls"
            self._tracer.ignore(True)
            self.graph_breaks.append(
                GraphBreak(cause, lines=line_that_mentions("param_groups", [*self._tracer.scopes]))
            )
            self._tracer.ignore(False)


def _subclasses(base: type) -> set[type]:
    """Return a class and everything that derives from it."""
    return {base}.union(*map(_subclasses, base.__subclasses__()))
