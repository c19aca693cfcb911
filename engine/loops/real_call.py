"""The user's own function as a Step, so that it can be timed beside its replay without training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..capture.collectives import is_collective
from ..capture.guards.guard_set import ABSENT
from ..capture.recorder import uncompiled
from ..capture.step import Pass, Step
from ..tape.tape import Key, Tensors
from .case import read_modes
from .replay import Replay
from .segment_step import SegmentStep


class RealCall(Step):
    def __init__(self, replay: Replay) -> None:
        self._replay, case = replay, replay.case
        self.device, self.model, self.precision = case.device, case.model, replay.settings.precision
        self.generators = replay.call.tape.generators
        self._state = SegmentStep(replay.call.tape, case.model, case.parameters.values()).state()
        self._state |= {Key("parameter", name): parameter.detach() for name, parameter in case.parameters.items()}

    def state(self) -> Tensors:
        return self._state

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        replay = self._replay
        for parameter in replay.case.parameters.values():
            parameter.grad = replay.call.gradient_homes.get(parameter)
        args, kwargs = replay.example.with_tensors(replay.example.tensors).given
        with uncompiled(), self._autocast():
            replay.case.step(*args, **kwargs)
        return {}

    @contextmanager
    def undone(self) -> Iterator[str | None]:
        """Afterwards, all is as it was. It gives why the function may not be called within it, if it may not.

        Meanwhile no scheduler steps, and what has been set since the recording, as by `model.eval()`, is set back.
        """
        case, steppers = self._replay.case, self._replay.call.steppers
        with ExitStack() as stack:
            stack.enter_context(self.preserved())
            self._replay.holds()  # State that was loaded since moves to where the replay has it.
            seen = set(map(id, case.parameters.values()))
            for put_back in _keep([*case.optimizers, *(one for one in steppers if isinstance(one, Optimizer))], seen):
                stack.callback(put_back)
            for parameter in case.parameters.values():
                stack.callback(setattr, parameter, "grad", parameter.grad)
            for holder, name in ((stash.holder, stash.name) for stash in case.stashes):
                stack.callback(holder.__setitem__, name, holder[name])
            for guard in list(case.guards.changed()):
                if guard.holder is not None and guard.value is not ABSENT and guard.name in guard.holder:
                    stack.callback(guard.holder.__setitem__, guard.name, guard.read())
                    guard.holder[guard.name] = guard.value
            why_not = self._why_not()
            for scheduler in {one for one in steppers if isinstance(one, LRScheduler)}:
                stack.enter_context(patch.object(scheduler, "step", lambda: None))
            yield why_not

    def _why_not(self) -> str | None:
        case = self._replay.case
        if case.parallel or any(is_collective(operation.operator) for operation in self._replay.call.tape.operations):
            return "it would talk to the other ranks"
        with self._autocast():
            same = read_modes(case.optimizers) == case.modes and case.guards.hold()
        return None if same else "what the step reads has changed since it was recorded"

    def _autocast(self) -> torch.autocast:
        dtype = self._replay.autocast
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


def _keep(value: Any, seen: set[int]) -> Iterator[Callable[[], object]]:
    """For all that an optimizer holds, a function that puts it back in place. It may hold other optimizers."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield partial(value.detach().copy_, value.detach().to("cpu", copy=True))
    elif isinstance(value, Optimizer):
        yield from _keep(vars(value), seen)
    elif isinstance(value, dict | list):
        yield partial(value.update if isinstance(value, dict) else value.extend, value.copy())
        yield value.clear  # The last is called first.
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _keep(item, seen)
