"""Steps of optimizers and learning-rate schedulers, which the recorder leaves off the tape.

Each leaves a marker in its place. `Program` later replaces the marker with update operations if it can, and otherwise
makes the call for real in every replay.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..device.patches import intercept
from ..device.torch_private import note_stepped, optimizer_step_hooks
from ..errors import GraphBreak
from .guards.code_tracer import CodeTracer
from .recorder import run_extern_kernel, set_paused
from .segments import HOST_CALL
from .source_lines import Owner, current_source_lines, line_that_mentions, owner_of

Stepper = Optimizer | LRScheduler


def parameters_of(stepper: Stepper) -> list[nn.Parameter]:
    groups = stepper.param_groups if isinstance(stepper, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def hyperparameters_of(optimizers: Sequence[Optimizer]) -> list[object]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [value for group in groups for value in group.values() if isinstance(value, int | float | tuple)]


def call_host(stepper: Stepper, names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    """Step for real, given the arguments of a marker: the parameters' gradients, and then a GradScaler's tensors."""
    parameters = parameters_of(stepper)
    for parameter, gradient in zip(parameters, tensors, strict=False):
        parameter.grad = gradient
    scaler_tensors = dict(zip(names[len(parameters) :], tensors[len(parameters) :], strict=True))
    vars(stepper).update(scaler_tensors)
    try:
        # The class's own method: what a wrapper on the instance does was recorded on the tape.
        type(stepper).step(stepper)  # type: ignore[arg-type]
        if isinstance(stepper, Optimizer):
            note_stepped(stepper)
    finally:
        for name in scaler_tensors:
            delattr(stepper, name)


class HostCallRecorder:
    """Marks host calls on the tape that is being recorded, and hides their work from the recorder and the tracer."""

    def __init__(self, tracer: CodeTracer, parameter_names: Mapping[Tensor, str]) -> None:
        self.steppers: list[Stepper] = []  # One for each marker.
        self.graph_breaks: list[GraphBreak] = []
        self._tracer = tracer
        self._parameter_names = parameter_names

    def begin(self, stepper: Stepper) -> None:
        parameters = parameters_of(stepper)
        # A GradScaler sets these on a fused optimizer for the length of its step.
        scaler_tensors = {
            name: tensor for name in ("grad_scale", "found_inf") if (tensor := vars(stepper).get(name)) is not None
        }
        names = [self._parameter_names.get(parameter, f"parameter {n}") for n, parameter in enumerate(parameters)]
        gradients = [parameter.grad for parameter in parameters]
        self.steppers.append(stepper)
        run_extern_kernel(HOST_CALL, ([*names, *scaler_tensors], [*gradients, *scaler_tensors.values()]))
        set_paused(True)
        self._tracer.ignore(True)

    def end(self) -> None:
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
