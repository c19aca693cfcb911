"""`accelerate`, and the drop-in step that it gives."""

import math
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..device.torch_private import tree_flatten
from ..errors import InputError, RunError, UnreplayableError
from ..runs.folders import new_run_path
from ..runs.run_file import save_run
from ..spec.schedules import AUTO, EAGER, FUSED, ScheduleSpec
from ..spec.settings import MAX_BATCH, Settings
from .arguments import Arguments
from .audit import AuditClock
from .call import Call, record_call
from .case import Case, first_look, read_modes
from .measured_run import measure_replay
from .replay import Replay

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_REPLAYS_KEPT = 2  # Each holds a step's worth of memory.
_PATIENCE = 20  # Calls in a row without a replay, before a warning.
_LOOK_EVERY = 16  # After that, only so often is a call watched, which slows it.
_LOSSES_KEPT = 2000


def accelerate(
    step: Callable[Parameters, Result],
    *,
    optimizer: Optimizer | Sequence[Optimizer],
    schedule: str = AUTO,
    lanes: int | None = None,
    budget_s: float | None = None,
) -> "AcceleratedStep[Parameters, Result]":
    """Wrap a function that takes one training step, `optimizer.step()` included, in one that takes it faster.

    The first three calls run `step` itself, and the second and third are recorded. Later calls with the same
    shapes replay it under `schedule`. Any other call runs `step` itself. A step that a replay would not
    repeat exactly raises RunError, which names each cause and its line.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not callable(step) or not optimizers or not all(isinstance(one, Optimizer) for one in optimizers):
        raise InputError("accelerate takes a function, and as optimizer the torch optimizers that it steps.")
    spec = ScheduleSpec.parse(schedule).checked()
    if EAGER in spec or FUSED in spec or spec.cuts_batch_by:
        raise InputError(f"accelerate takes unfused schedules of the whole batch, such as auto, and not {schedule}.")
    name = getattr(step, "__name__", type(step).__name__)
    settings = Settings.parse(network=name, schedules=(schedule,), lanes=lanes, budget=budget_s)
    return AcceleratedStep(step, optimizers, settings)  # type: ignore[arg-type]


class AcceleratedStep(Generic[Parameters, Result]):
    def __init__(self, step: Callable[Parameters, Result], optimizers: list[Optimizer], settings: Settings) -> None:
        self._step, self._optimizers, self._settings = step, optimizers, settings
        self._ready: dict[Replay, AuditClock] = {}  # The most recently used last.
        self._learning: Case | None = None
        self._recorded: Call | None = None  # Its first recording.
        self._calls = self._misses = 0
        self._choosing_s = 0.0  # What the last call's guards took, for the benchmark.
        self._losses: deque[Tensor] = deque(maxlen=_LOSSES_KEPT)

    @property
    def schedule(self) -> str | None:
        """What replays the step, as auto chose it. None until there is a replay."""
        replay = next(reversed(self._ready), None)
        searches = [one.compiled.search for one in replay.scheduled if one and one.compiled.search] if replay else []
        return searches[0].chosen if searches else self._settings.schedules[-1] if replay else None

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        started, self._calls = time.perf_counter(), self._calls + 1
        arguments, modes = Arguments(args, kwargs), read_modes(self._optimizers)
        replay = self._replay_for(arguments, modes)
        self._choosing_s = time.perf_counter() - started
        if not replay:
            return self._noting_loss(self._learn(arguments, modes))
        clock = self._ready[replay] = self._ready.pop(replay)
        self._learning, self._recorded, self._misses = None, None, 0
        if clock.is_due(len(self._ready)):
            return self._noting_loss(self._audit(replay, arguments))
        clock.note_replay(self._calls)
        return self._noting_loss(replay(arguments))

    def save_run(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Time and trace the replay beside serial, without training, and save that Run, by default in the workbench."""
        if not (replay := next(reversed(self._ready), None)):
            raise RunError("There is no replay to measure yet. Call the step three times with one batch size first.")
        losses = [value if math.isfinite(value) else None for value in map(float, self._losses)]
        target = Path(path) if path else new_run_path(replay.settings.network)
        save_run(measure_replay(replay, replay.settings.model_copy(update={"steps": len(losses) or 1}), losses), target)
        return target

    def _replay_for(self, arguments: Arguments, modes: tuple[object, ...]) -> Replay | None:
        for replay in reversed(self._ready):
            if replay.case.takes(arguments, modes) and replay.fits(arguments) and replay.case.guards.hold():
                return replay
        return None

    def _learn(self, arguments: Arguments, modes: tuple[object, ...]) -> Any:
        """Of three calls that are alike, the first is watched, the second recorded, and the third checks that."""
        case, first = self._learning, self._recorded
        self._learning = self._recorded = None
        self._count_miss(case, arguments, modes)
        if not (case and case.takes(arguments, modes) and case.guards.hold()):
            arguments.outline(None)  # An argument that cannot be followed is refused before the step is taken.
            if self._misses > _PATIENCE and self._misses % _LOOK_EVERY:
                return self._step(*arguments.given[0], **arguments.given[1])
            result, self._learning = first_look(self._step, self._optimizers, arguments)
        elif first is None:
            result, self._recorded = record_call(case, arguments, None)
            self._learning = case
        else:
            result = self._make_replay(case, first, arguments)
        return result

    def _make_replay(self, case: Case, first: Call, arguments: Arguments) -> Any:
        replay = Replay(case, first, self._settings_for(first, arguments.tensors))
        assert replay.observation
        started = time.perf_counter()
        result, _ = record_call(case, arguments, first, replay.observation)
        cost_s = time.perf_counter() - started - replay.observation.spent_s
        for stale in list(self._ready)[: max(len(self._ready) + 1 - _REPLAYS_KEPT, 0)]:
            self._drop(stale)
        replay.start()
        self._ready[replay] = AuditClock(cost_s)
        return result

    def _audit(self, replay: Replay, arguments: Arguments) -> Any:
        started, clock = time.perf_counter(), self._ready[replay]
        try:
            result, _ = record_call(replay.case, arguments, replay.call)
        except UnreplayableError as error:
            self._drop(replay)
            raise RunError(
                f"An audit at call {self._calls} found that the step no longer does what was recorded, through "
                f"something that the guards cannot see. Calls {clock.replayed_from} to {self._calls - 1} were "
                f"replayed, and may have trained wrongly; this one ran as written.\n{error}"
            ) from None
        self._ready[replay] = AuditClock(time.perf_counter() - started)
        return result

    def _drop(self, replay: Replay) -> None:
        del self._ready[replay]
        replay.close()

    def _settings_for(self, call: Call, given: list[Tensor]) -> Settings:
        views = (view for operation in call.tape.operations for view in operation.views())
        halved = any(view.dtype in (torch.bfloat16, torch.float16) for view in views)
        batch = next((len(tensor) for tensor in given if tensor.dim()), 1)
        facts = {"precision": "bf16" if halved else "fp32", "batch": min(max(batch, 1), MAX_BATCH)}
        ScheduleSpec.parse(self._settings.schedules[-1]).require_device(call.tape.device.type)
        return self._settings.model_copy(update=facts)

    def _count_miss(self, last: Case | None, arguments: Arguments, modes: tuple[object, ...]) -> None:
        self._misses += 1
        if self._misses == _PATIENCE:
            cause = "an argument's shape or Python value"
            if last and last.takes(arguments, modes):
                cause = next((f"'{guard.label}'" for guard in last.guards.changed()), "a gradient")
            message = f"The step runs as it is, not replayed, because {cause} changes from call to call."
            warnings.warn(f"{message} Pass what changes as a tensor of one shape.", stacklevel=4)

    def _noting_loss(self, result: Any) -> Result:
        scalars = (
            x for x in tree_flatten(result)[0] if isinstance(x, Tensor) and x.is_floating_point() and not x.dim()
        )
        if (loss := next(scalars, None)) is not None:
            self._losses.append(loss.detach())
        return result
