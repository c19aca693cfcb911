"""`accelerate`, and the drop-in step that it gives."""

import math
import os
import time
import warnings
from collections import Counter, deque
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
from ..spec.settings import Settings
from .arguments import Arguments
from .audit import AuditClock
from .call import record_call
from .case import read_modes
from .learning import OTHER_ANSWER, Learner
from .measured_run import measure_replay
from .replay import Replay, WrongGuess

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# They share their working memory, but each holds its own gradients.
_REPLAYS_KEPT, _STALE_KEPT = 8, 1
_MOST_DOUBT = 3
_LOSSES_KEPT = 2000


def accelerate(
    step: Callable[Parameters, Result],
    *,
    optimizer: Optimizer | Sequence[Optimizer],
    schedule: str = AUTO,
    lanes: int | None = None,
    budget_s: float | None = None,
    fuse: bool = False,
    fallback: bool = False,
) -> "AcceleratedStep[Parameters, Result]":
    """Wrap a function that takes one training step, `optimizer.step()` included, in one that takes it faster.

    The first three calls run `step` itself, and the second and third are recorded. Later calls with the same
    shapes replay it under `schedule`. Any other call runs `step` itself. A step that a replay would not
    repeat exactly raises RunError, which names each cause and its line. With `fallback`, it warns
    once instead, and runs as it is from then on.

    With `fuse`, a GPU runs Lanework's and Inductor's kernels, which are faster and round otherwise than PyTorch's.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not callable(step) or not optimizers or not all(isinstance(one, Optimizer) for one in optimizers):
        raise InputError("accelerate takes a function, and as optimizer the torch optimizers that it steps.")
    spec = ScheduleSpec.parse(schedule).checked()
    if EAGER in spec or spec.cuts_batch_by:
        raise InputError(f"accelerate takes schedules of the whole batch, such as auto, and not {schedule}.")
    if FUSED in spec and not fuse:
        raise InputError(f"{schedule} rounds otherwise than your step does. To allow that, pass fuse=True.")
    name = getattr(step, "__name__", type(step).__name__)
    settings = Settings.parse(network=name, schedules=(schedule,), lanes=lanes, budget=budget_s, fuse=fuse)
    return AcceleratedStep(step, optimizers, settings, fallback=fallback)  # type: ignore[arg-type]


class AcceleratedStep(Generic[Parameters, Result]):
    def __init__(
        self,
        step: Callable[Parameters, Result],
        optimizers: list[Optimizer],
        settings: Settings,
        *,
        fallback: bool = False,
    ) -> None:
        self._step, self._optimizers, self._settings, self._fallback = step, optimizers, settings, fallback
        self._learner = Learner(step, optimizers, settings)
        self._ready: dict[Replay, AuditClock] = {}  # The most recently used last.
        self._pool: Any = None
        self._refusal: RunError | None = None  # Only with `fallback`.
        self._calls = 0
        self._not_replayed: Counter[str] = Counter()  # By reason.
        self._choosing_s = 0.0  # What the last call's guards took, for the benchmark.
        self._on_activity: Callable[[str], None] = lambda doing: None  # For a benchmark that shares the GPU.
        self._losses: deque[Tensor] = deque(maxlen=_LOSSES_KEPT)

    @property
    def schedule(self) -> str | None:
        """What replays the step, as auto chose it. None until there is a replay."""
        return next((replay.schedule for replay in reversed(self._ready)), None)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        started, self._calls, replay = time.perf_counter(), self._calls + 1, None
        if not self._refusal:
            try:
                arguments, modes = Arguments(args, kwargs), read_modes(self._optimizers, self._learner.parallel)
                if not (replay := self._replay_for(arguments, modes)):
                    arguments.outline(self._learner.names)  # What cannot be followed is refused before the step.
            except UnreplayableError as error:
                self._refuse(error)
        if self._refusal:
            self._not_replayed["the step cannot be replayed"] += 1
            return self._step(*args, **kwargs)
        self._choosing_s = time.perf_counter() - started
        return self._noting_loss(self._replay(replay, arguments) if replay else self._learn(arguments, modes))

    def explain(self) -> str:
        """How many calls were replayed, and why the others were not."""
        replayed = self._calls - self._not_replayed.total()
        under = f", under {self.schedule}" if self.schedule else ""
        reasons = [f"{count} ran as written, because {why}." for why, count in self._not_replayed.most_common()]
        remarks = dict.fromkeys(remark for replay in self._ready for remark in replay.remarks())
        refusal = [str(self._refusal)] if self._refusal else []
        return "\n".join([f"{replayed} of {self._calls} calls were replayed{under}.", *reasons, *remarks, *refusal])

    def save_run(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Time and trace the replay beside eager and serial, without training. By default it saves in the workbench."""
        # Of calls that add up gradients, the one that also updates.
        if not (replay := max(reversed(self._ready), key=lambda one: bool(one.call.steppers), default=None)):
            raise RunError("There is no replay to measure yet. Call the step three times with one batch size first.")
        losses = [value if math.isfinite(value) else None for value in map(float, self._losses)]
        target = Path(path) if path else new_run_path(replay.settings.network)
        save_run(measure_replay(replay, replay.settings.model_copy(update={"steps": len(losses) or 1}), losses), target)
        return target

    def _replay_for(self, arguments: Arguments, modes: tuple[object, ...]) -> Replay | None:
        for replay in reversed(self._ready):  # `fits` may wait for the GPU, which then idles, so it comes last.
            if replay.case.takes(arguments, modes) and replay.holds() and replay.fits(arguments):
                return replay
        return None

    def _replay(self, replay: Replay, arguments: Arguments) -> Any:
        clock = self._ready[replay] = self._ready.pop(replay)
        if clock.is_due(len(self._ready)):
            return self._audit(replay, arguments)
        try:
            result = replay(arguments)
        except WrongGuess:
            replay.doubt += 1
        else:
            replay.doubt = max(replay.doubt - 1, 0)
            self._learner.note_replay()
            clock.note_replay(self._calls)
            return result
        if replay.doubt > _MOST_DOUBT:  # The other answer is the usual one, as after a GradScaler's first overflows.
            self._drop(replay)
        self._not_replayed[OTHER_ANSWER] += 1
        return self._step(*arguments.given[0], **arguments.given[1])

    def _learn(self, arguments: Arguments, modes: tuple[object, ...]) -> Any:
        cases = [replay.case for replay in self._ready]
        lesson = self._learner.take(arguments, modes, cases, has_room=len(cases) < _REPLAYS_KEPT)
        self._not_replayed[lesson.why] += 1
        if lesson.futile:
            message = f"The step runs as it is, not replayed, because {lesson.why} from call to call."
            warnings.warn(f"{message} Pass what changes as a tensor of one shape.", stacklevel=3)
        try:
            if lesson.graph_breaks:
                raise UnreplayableError(lesson.graph_breaks)
            if lesson.replay:
                self._start(lesson.replay)
                self._ready[lesson.replay] = AuditClock(lesson.recording_s)
        except RunError as error:
            self._refuse(error)
        return lesson.result

    def _start(self, replay: Replay) -> None:
        ScheduleSpec.parse(self._settings.schedules[-1]).require_device(replay.case.device.type)
        stale = [other for other in self._ready if not other.holds()]
        for other in stale[:-_STALE_KEPT]:
            self._drop(other)
        if len(self._ready) == _REPLAYS_KEPT:
            self._drop(next(iter(self._ready)))
        if replay.case.device.type == "cuda" and not self._ready:  # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        replay.start(self._pool, self._on_activity)
        if replay.fusion_note and replay.case.device.type == "cuda":
            warnings.warn(replay.fusion_note, stacklevel=4)

    def _audit(self, replay: Replay, arguments: Arguments) -> Any:
        started, clock = time.perf_counter(), self._ready[replay]
        result, call = record_call(replay.case, arguments, replay.call)
        self._not_replayed["it was being audited"] += 1
        self._ready[replay] = AuditClock(time.perf_counter() - started)
        if call.answers.given != replay.call.answers.given:  # It went the other way, which shows nothing.
            self._ready[replay].replayed_from = clock.replayed_from
        elif call.graph_breaks:
            self._drop(replay)
            self._refuse(
                RunError(
                    f"An audit at call {self._calls} found that the step no longer does what was recorded, through "
                    f"something that the guards cannot see. Calls {clock.replayed_from} to {self._calls - 1} were "
                    f"replayed, and may have trained wrongly; this one ran as written.\n"
                    f"{UnreplayableError(call.graph_breaks)}"
                )
            )
        return result

    def _refuse(self, error: RunError) -> None:
        if not self._fallback:
            raise error
        self._refusal = error
        for replay in list(self._ready):
            self._drop(replay)
        warnings.warn(f"The step runs as it is from now on, not replayed.\n{error}", stacklevel=4)

    def _drop(self, replay: Replay) -> None:
        del self._ready[replay]
        replay.close()

    def _noting_loss(self, result: Any) -> Result:
        scalars = (
            x for x in tree_flatten(result)[0] if isinstance(x, Tensor) and x.is_floating_point() and not x.dim()
        )
        if (loss := next(scalars, None)) is not None:
            self._losses.append(loss.detach())
        return result
