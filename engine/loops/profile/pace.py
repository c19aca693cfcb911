"""The script's own steps, as it takes them. Each `yield` here lets the script take one."""

import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...capture.recorder import uncompiled
from ...device.hardware import synchronize
from ...device.torch_private import tree_flatten
from .hooks import Part, ScriptHooks

FEWEST_TIMED = 4
_MOST_TIMED, _BUDGET_S = 60, 10.0
_UNUSUAL = 3.0  # Times the median step, waits for data aside.


class _Stopwatch:
    """Adds up the outermost of nested spans. With a device, each span waits for it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.total_ms, self.spans = 0.0, 0
        self._device, self._depth = device, 0

    def move(self, levels: int) -> None:
        self._depth += levels
        if self._depth == max(levels, 0):
            if self._device:
                synchronize(self._device)
            self.total_ms -= levels * time.perf_counter() * 1e3
            self.spans += levels > 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self.move(1)
        try:
            yield
        finally:
            self.move(-1)


@dataclass(frozen=True)
class Look:
    model: nn.Module  # It names the layers.
    samples: int
    input_shapes: tuple[tuple[int, ...], ...]
    backward_passes: int
    between_ms: float  # Outside the modules, the backward passes, the updates and any DataLoader.


def look_at_step(hooks: ScriptHooks) -> Generator[None, None, Look]:
    whole, known, backward = _Stopwatch(hooks.device), _Stopwatch(hooks.device), _Stopwatch()
    running: list[nn.Module] = []
    calls: dict[nn.Module, list[list[torch.Size]]] = {}  # Of each outermost module with weights.

    def enter(module: nn.Module, _args: Any) -> None:
        known.move(1)
        running.append(module)

    def leave(module: nn.Module, args: Any, kwargs: Any, _output: Any = None) -> None:
        running.pop()
        if not running and next(module.parameters(), None) is not None:
            given = tree_flatten((args, kwargs))[0]
            calls.setdefault(module, []).append([x.shape for x in given if isinstance(x, Tensor) and x.dim()])
        known.move(-1)

    @contextmanager
    def around(part: Part) -> Iterator[None]:
        with known.running(), backward.running() if part == "backward" else nullcontext():
            yield

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        stack.enter_context(uncompiled())
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, with_kwargs=True, always_call=True))
        with hooks.around_parts(around), whole.running():
            yield
    inner = {child for module in calls for child in module.modules() if child is not module}  # Checkpointing's.
    roots = [module for module in calls if module not in inner]
    named = {f"{type(root).__name__}#{number}": root for number, root in enumerate(roots, 1)}
    given = [shapes for shapes in calls[roots[0]] if shapes] if roots else []
    return Look(
        model=roots[0] if len(roots) == 1 else nn.ModuleDict(named),
        samples=sum(shapes[0][0] for shapes in given),
        input_shapes=tuple(tuple(shape[1:]) for shapes in given[:1] for shape in shapes if len(shape) > 1),
        backward_passes=backward.spans,
        between_ms=whole.total_ms - known.total_ms,
    )


@dataclass(frozen=True)
class Pace:
    steps_ms: tuple[float, ...]
    data_wait_ms: float | None  # None without a DataLoader.
    unusual: int  # Steps left out, such as those with an evaluation in them.

    @property
    def step_ms(self) -> float:
        """The mean, since a loader's waits come in bursts."""
        return fmean(self.steps_ms)


class StepTimer:
    """It never waits for the GPU, so the script runs as far ahead of it as it would alone."""

    def __init__(self, hooks: ScriptHooks) -> None:
        self._hooks, self._device = hooks, hooks.device
        self._ends: list[Any] = []
        self._loader = _Stopwatch()
        self.waits_ms: list[float] = []

    def time_steps(self) -> Generator[None, None, None]:
        deadline = time.perf_counter() + _BUDGET_S
        self._note_end()
        with self._hooks.around_parts(self._around):
            while (done := len(self.waits_ms)) < _MOST_TIMED and (
                done < 2 * FEWEST_TIMED or time.perf_counter() < deadline
            ):
                before_ms = self._loader.total_ms
                yield
                self._note_end()
                self.waits_ms.append(self._loader.total_ms - before_ms)

    def pace(self) -> Pace:
        """From the later half of the steps: the first use up what a loader read ahead during the recordings."""
        synchronize(self._device)
        first = len(self.waits_ms) // 2
        ends, waits_ms = self._ends[first:], self.waits_ms[first:]
        steps_ms = [
            start.elapsed_time(end) if self._device.type == "cuda" else (end - start) * 1e3
            for start, end in pairwise(ends)
        ]
        own_ms = [max(step - wait, 0.0) for step, wait in zip(steps_ms, waits_ms, strict=True)]
        usual = [at for at, own in enumerate(own_ms) if own <= _UNUSUAL * median(own_ms)]
        wait_ms = fmean(min(waits_ms[at], steps_ms[at]) for at in usual) if self._loader.spans else None
        return Pace(tuple(steps_ms[at] for at in usual), wait_ms, len(steps_ms) - len(usual))

    def _around(self, part: Part) -> AbstractContextManager[None]:
        return self._loader.running() if part == "loader" else nullcontext()

    def _note_end(self) -> None:
        if self._device.type == "cuda":
            self._ends.append(torch.cuda.Event(enable_timing=True))
            self._ends[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._ends.append(time.perf_counter())
