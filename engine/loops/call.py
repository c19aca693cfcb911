"""Recording one real call of a user's step. Optimizers and schedulers are noted, and left off the tape.

They then run for real in every replay, so whatever they do, or are told between steps, needs no following.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..device.torch_private import TreeSpec, tree_flatten
from ..errors import TapeError, UnreplayableError
from ..recording.program import HOST_CALL
from ..recording.recorder import record_once, run_routine, set_paused
from ..recording.replayable import blockers_in, differences
from ..tape.effects import accesses
from ..tape.tape import Key, Tape, Tensors

Stepper = Optimizer | LRScheduler


@dataclass(frozen=True)
class Call:
    tape: Tape  # Its outputs are the returned tensors, and the parameters' gradients as the call left them.
    steppers: tuple[Stepper, ...]
    returned: tuple[Any, ...]  # The leaves of the result, with its output's Key in the place of each tensor.
    structure: TreeSpec
    found_gradients: tuple[int | None, ...]  # Each parameter's gradient's address when the call began.

    @cached_property
    def written(self) -> set[int]:
        """The addresses of the lasting memory that it changes."""
        tape = self.tape
        changed = {access.buffer for op in tape.operations for access in accesses(op, tape) if access.writes}
        return {storage.data_ptr() for buffer, storage in tape.persistent.items() if buffer in changed}


def parameters_of(stepper: Stepper) -> list[nn.Parameter]:
    groups = stepper.param_groups if isinstance(stepper, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def gradient_addresses(parameters: Iterable[nn.Parameter]) -> tuple[int | None, ...]:
    return tuple(None if p.grad is None else p.grad.untyped_storage().data_ptr() for p in parameters)


def record_call(
    call: Callable[[], Any],
    model: nn.Module,
    inputs: Sequence[Tensor],
    optimizers: Sequence[Optimizer],
    parameters: Mapping[str, nn.Parameter],
) -> tuple[Any, Call]:
    """Gives what the call returned too. Raises TapeError, after the call, if a replay could not repeat it."""
    watcher, results, found = _StepperWatcher(parameters), [], gradient_addresses(parameters.values())

    def step() -> Tensors:
        with watcher.watching(optimizers):
            results.append(call())
        returned = enumerate(tree_flatten(results[0])[0])
        outputs = {Key("result", str(at)): leaf for at, leaf in returned if isinstance(leaf, Tensor)}
        return outputs | {Key("gradient", name): p.grad for name, p in parameters.items() if p.grad is not None}

    recording = record_once(step, model, inputs, next(iter(parameters.values())).device)
    tape = recording.tape
    # Between calls, the user may change any tensor.
    if blockers := list(
        blockers_in(replace(recording, input_buffers=frozenset(tape.persistent) - set(tape.constants)))
    ):
        raise UnreplayableError(
            replace(one, cause=one.cause + ". To log a value, return the tensor and read it outside the step")
            for one in blockers
        )
    leaves, structure = tree_flatten(results[0])
    causes = [*watcher.causes]
    if any(optimizer not in watcher.steppers for optimizer in optimizers):
        causes.append("it did not call optimizer.step(). Every call must take one whole step")
    if strange := [leaf for leaf in leaves if not isinstance(leaf, Tensor | int | str | None)]:
        causes.append(f"it returns a {type(strange[0]).__name__}, which a replay would freeze. Return tensors")
    if any(getattr(operation.operator, "namespace", "").endswith("c10d") for operation in tape.operations):
        causes.append("it calls torch.distributed. For data-parallel training, use torchrun with lanework run")
    if causes:
        raise TapeError(f"Cannot replay the step: {causes[0]}.")
    returned = tuple(Key("result", str(at)) if isinstance(leaf, Tensor) else leaf for at, leaf in enumerate(leaves))
    return results[0], Call(tape, tuple(watcher.steppers), returned, structure, found)


def refuse_different_calls(first: Call, second: Call) -> None:
    if blockers := list(differences(first.tape, second.tape)):
        raise UnreplayableError(blockers)
    if (first.steppers, first.returned, first.structure) != (second.steppers, second.returned, second.structure):
        raise TapeError("Cannot replay the step: what it returns, or which optimizers it steps, changes between calls.")


class _StepperWatcher:
    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._names = {parameter: name for name, parameter in parameters.items()}
        self.steppers: list[Stepper] = []
        self.causes: list[str] = []
        self._depth = 0  # An optimizer or a scheduler may step others.
        self._optimizers: Sequence[Optimizer] = ()
        self._settings: list[object] = []

    @contextmanager
    def watching(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        self._optimizers, self._settings = optimizers, _hyperparameters(optimizers)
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
            self.causes.append(f"it gives {name}.step() an argument, such as a closure or a metric")
        if getattr(stepper, "found_inf", None) is not None:
            self.causes.append(f"a GradScaler steps its {name}. Train in bf16, which needs none")
        self._require_same_settings()
        self.steppers.append(stepper)
        trained = parameters_of(stepper)
        run_routine(HOST_CALL, ([self._names.get(p, "a parameter") for p in trained], [p.grad for p in trained]))
        set_paused(True)

    def _leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._settings = _hyperparameters(self._optimizers)
            set_paused(False)

    def _require_same_settings(self) -> None:
        if self._settings != _hyperparameters(self._optimizers):
            self.causes.append("it sets the optimizer's learning rate, or the like, by hand. Do that between calls")


def _hyperparameters(optimizers: Sequence[Optimizer]) -> list[object]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [value for group in groups for value in group.values() if isinstance(value, int | float | tuple)]


def _subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
