"""`accelerate`, and the drop-in replacement for a step function that it returns."""

import math
import os
import pkgutil
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from ..capture.side_effects import loss_in
from ..capture.source_lines import Owner, owner_of
from ..capture.step_function import StepFunction
from ..compiler.cache import ReplayCache
from ..device.torch_private import optimizer_step_hooks
from ..errors import InputError, RunError
from ..runs.folders import new_run_path
from ..runs.run_file import save_run
from ..runtime.signals import run_trial
from ..schedules.recipe import Options
from ..spec.schedules import AUTO, EAGER, FUSED, ScheduleSpec
from ..spec.settings import Settings
from .progress import showing_progress
from .saved_run import measure_entry

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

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

    The first three calls run `step` itself, and the second and third are recorded. Later calls replay it under
    `schedule`, and further shapes get replays of their own where that pays. A step that a replay would not repeat
    exactly raises RunError, which names each cause and its line. With `fallback`, that and any other failure of
    Lanework's own warns once instead, and the step runs eagerly from then on.

    With `fuse`, a GPU runs Lanework's and Inductor's kernels, which are faster and round differently from PyTorch's.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not callable(step) or not optimizers or not all(isinstance(item, Optimizer) for item in optimizers):
        raise InputError("accelerate takes a function, and as optimizer the torch optimizers that it steps.")
    settings = loop_settings(getattr(step, "__name__", type(step).__name__), schedule, lanes, budget_s, fuse=fuse)
    return AcceleratedStep(step, optimizers, settings, fallback=fallback)  # type: ignore[arg-type]


def loop_settings(name: str, schedule: str, lanes: int | None, budget_s: float | None, *, fuse: bool) -> Settings:
    """Return the settings for replaying in the user's own loop, or raise InputError."""
    spec = ScheduleSpec.parse(schedule).checked()
    if EAGER in spec or spec.splits_batch_by:
        raise InputError(f"Your own loop takes schedules of the whole batch, such as auto, and not {schedule}.")
    if FUSED in spec and not fuse:
        raise InputError(f"{schedule} rounds differently from your step. To allow that, pass fuse=True.")
    return Settings.parse(network=name, schedules=(schedule,), lanes=lanes, budget=budget_s, fuse=fuse)


class AcceleratedStep(Generic[Parameters, Result]):
    def __init__(
        self,
        step: Callable[Parameters, Result],
        optimizers: list[Optimizer],
        settings: Settings,
        *,
        fallback: bool = False,
    ) -> None:
        self._function = step
        self._optimizers = optimizers
        self._settings = settings
        self._fallback = fallback
        self._cache = ReplayCache(
            StepFunction(step, optimizers, exact_updates=not settings.fuse),
            ScheduleSpec.parse(settings.schedules[-1]),
            partial(Options.of, settings),
            while_compiling=partial(showing_progress, settings.network),
            on_error=self._refuse,
            on_warning=_warn,
        )
        self._refusal: RunError | None = None  # Only with `fallback`.
        self._calls_since_refusal = 0
        self._losses: deque[Tensor] = deque(maxlen=_LOSSES_KEPT)
        self._is_new_copy = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the function and the options. The copy captures the step anew."""
        module, name = getattr(self._function, "__module__", ""), getattr(self._function, "__qualname__", "")
        if getattr(sys.modules.get(module), name, None) is self:  # After `step = accelerate(step)`, go by that name.
            return pkgutil.resolve_name, (f"{module}:{name}",)
        return object.__new__, (type(self),), (self._function, self._optimizers, self._settings, self._fallback)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, optimizers, settings, fallback = state
        AcceleratedStep.__init__(self, function, optimizers, settings, fallback=fallback)
        self._is_new_copy = True

    @property
    def schedule(self) -> str | None:
        """The schedule that replays the step, as auto chose it. None until there is a replay."""
        entries = self._cache.entries
        return str(entries[-1].compiled.schedule) if entries else None

    @property
    def replays(self) -> int:
        """How many calls have been replayed."""
        return self._cache.calls - self._cache.miss_reasons.total()

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if self._refusal:
            self._calls_since_refusal += 1
            return self._function(*args, **kwargs)
        if self._is_new_copy:
            return self._call_and_find_optimizers(*args, **kwargs)
        result: Result = self._cache(*args, **kwargs)
        if (loss := loss_in(result)) is not None:
            self._losses.append(loss.detach())
        return result

    def explain(self) -> str:
        """Return how many calls were replayed, and why the others were not."""
        reasons = self._cache.miss_reasons.copy()
        if self._calls_since_refusal:
            reasons["the step cannot be replayed"] += self._calls_since_refusal
        calls = self._cache.calls + self._calls_since_refusal
        under = f", under {self.schedule}" if self.schedule else ""
        lines = [f"{self.replays} of {calls} calls were replayed{under}."]
        lines += [f"{count} ran eagerly, because {reason}." for reason, count in reasons.most_common()]
        lines += dict.fromkeys(remark for entry in self._cache.entries for remark in entry.compiled.remarks())
        if self._refusal:
            lines.append(str(self._refusal))
        return "\n".join(lines)

    def save_run(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Time and trace the replay beside eager and serial, without training. By default, save in the workbench."""
        if not self._cache.entries:
            raise RunError("There is no replay to measure yet. Call the step three times with one batch size first.")
        # Of calls that accumulate gradients, take the one that also updates.
        entry = max(reversed(self._cache.entries), key=lambda entry: bool(entry.captured.call.steppers))
        losses = [value if math.isfinite(value) else None for value in map(float, self._losses)]
        target = Path(path) if path else new_run_path(self._settings.network)
        self._cache.make_room_for_real_call()
        save_run(run_trial(lambda: measure_entry(entry, self._settings, losses)), target)
        return target

    def _call_and_find_optimizers(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """A method is copied with its optimizers, but a plain function is not, and still steps the originals."""
        stepped: list[Optimizer] = []
        with optimizer_step_hooks(before=lambda optimizer, *_: stepped.append(optimizer), after=lambda *_: None):
            result = self._function(*args, **kwargs)
        if stepped:
            optimizers = self._optimizers if stepped[0] in self._optimizers else list(dict.fromkeys(stepped))
            AcceleratedStep.__init__(self, self._function, optimizers, self._settings, fallback=self._fallback)
        return result

    def _refuse(self, error: RunError) -> None:
        if not self._fallback:
            raise error
        self._refusal = error
        self._cache.clear()
        _warn(f"The step runs as it is from now on, without a replay.\n{error}")


def _warn(message: str) -> None:
    """Warn from the line of the user's code that called the step."""
    filenames = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    own_frames = takewhile(lambda filename: owner_of(filename) is Owner.LANEWORK, filenames)
    warnings.warn(message, stacklevel=len(list(own_frames)) + 1)
