"""Looks at, and times, the script's own steps. In each generator here, a `yield` lets the script take one step."""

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
from ...capture.specialization import outermost_model
from ...device.hardware import synchronize
from ...device.patches import only_on_this_thread
from ...device.torch_private import tree_flatten
from .hooks import ScriptHooks, StepPart

MIN_TIMED_STEPS = 4

_MAX_TIMED_STEPS = 60
_TIMING_BUDGET_S = 10.0
_OUTLIER_FACTOR = 3.0  # Times the median step, with waits for data left out.


class _SpanTimer:
    """Adds up the outermost of nested spans. If it has a device, each span starts and ends by waiting for it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.total_ms = 0.0
        self.span_count = 0
        self._device = device
        self._depth = 0
        self._started_ms = 0.0

    def enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.span_count += 1
            self._started_ms = self._now_ms()

    def leave(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.total_ms += self._now_ms() - self._started_ms

    @contextmanager
    def span(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def _now_ms(self) -> float:
        if self._device:
            synchronize(self._device)
        return time.perf_counter() * 1e3


@dataclass(frozen=True)
class StepSurvey:
    model: nn.Module  # Its submodules give the layers their names.
    samples: int
    input_shapes: tuple[tuple[int, ...], ...]
    backward_passes: int
    other_code_ms: float  # The time outside modules, backward passes, updates and any DataLoader.


def survey_step(hooks: ScriptHooks) -> Generator[None, None, StepSurvey]:
    """Watch one step, to find the network and its batch, and to time the code around them."""
    whole = _SpanTimer(hooks.device)
    known_parts = _SpanTimer(hooks.device)
    backward = _SpanTimer()
    depth = 0
    input_shapes: dict[nn.Module, list[list[torch.Size]]] = {}  # For each call of an outermost module with weights.

    def enter_module(module: nn.Module, _args: Any) -> None:
        nonlocal depth
        depth += 1
        known_parts.enter()

    def leave_module(module: nn.Module, args: Any, kwargs: Any, _output: Any = None) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0 and next(module.parameters(), None) is not None:
            tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor) and leaf.dim()]
            input_shapes.setdefault(module, []).append([tensor.shape for tensor in tensors])
        known_parts.leave()

    @contextmanager
    def around(part: StepPart) -> Iterator[None]:
        with known_parts.span(), backward.span() if part == "backward" else nullcontext():
            yield

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        stack.enter_context(uncompiled())
        stack.enter_context(register_module_forward_pre_hook(only_on_this_thread(enter_module)))
        on_leave = only_on_this_thread(leave_module)
        stack.enter_context(register_module_forward_hook(on_leave, with_kwargs=True, always_call=True))
        with hooks.around_parts(around), whole.span():
            yield
    model = outermost_model(input_shapes)
    first_network = model if model in input_shapes else next(model.children(), None)
    calls = [shapes for shapes in input_shapes[first_network] if shapes] if first_network else []
    return StepSurvey(
        model=model,
        samples=sum(shapes[0][0] for shapes in calls),
        input_shapes=tuple(tuple(shape[1:]) for shape in calls[0] if len(shape) > 1) if calls else (),
        backward_passes=backward.span_count,
        other_code_ms=whole.total_ms - known_parts.total_ms,
    )


@dataclass(frozen=True)
class Pace:
    steps_ms: tuple[float, ...]
    data_wait_ms: float | None  # None without a DataLoader.
    outliers: int  # The steps left out, such as those with an evaluation in them.

    @property
    def step_ms(self) -> float:
        """The mean, not the median, since a loader's waits come in bursts."""
        return fmean(self.steps_ms)


class StepTimer:
    """Times steps without ever waiting for the GPU, so that the script runs as far ahead of it as it would alone."""

    def __init__(self, hooks: ScriptHooks) -> None:
        self._hooks = hooks
        self._device = hooks.device
        self._step_ends: list[Any] = []  # CUDA events, or on a CPU the clock's readings.
        self._loader = _SpanTimer()
        self._waits_ms: list[float] = []

    @property
    def step_count(self) -> int:
        return len(self._waits_ms)

    def time_steps(self) -> Generator[None, None, None]:
        deadline = time.perf_counter() + _TIMING_BUDGET_S
        self._note_step_end()
        with self._hooks.around_parts(self._around):
            while self.step_count < _MAX_TIMED_STEPS:
                if self.step_count >= 2 * MIN_TIMED_STEPS and time.perf_counter() > deadline:
                    break
                waited_before_ms = self._loader.total_ms
                yield
                self._note_step_end()
                self._waits_ms.append(self._loader.total_ms - waited_before_ms)

    def pace(self) -> Pace:
        """Summarise the later half of the steps. The first ones use up what a loader read ahead during recording."""
        synchronize(self._device)
        first = self.step_count // 2
        waits_ms = self._waits_ms[first:]
        steps_ms = [
            start.elapsed_time(end) if self._device.type == "cuda" else (end - start) * 1e3
            for start, end in pairwise(self._step_ends[first:])
        ]
        work_ms = [max(step_ms - wait_ms, 0.0) for step_ms, wait_ms in zip(steps_ms, waits_ms, strict=True)]
        usual = [index for index, value in enumerate(work_ms) if value <= _OUTLIER_FACTOR * median(work_ms)]
        wait_ms = fmean(min(waits_ms[index], steps_ms[index]) for index in usual) if self._loader.span_count else None
        return Pace(tuple(steps_ms[index] for index in usual), wait_ms, outliers=len(steps_ms) - len(usual))

    def _around(self, part: StepPart) -> AbstractContextManager[None]:
        return self._loader.span() if part == "loader" else nullcontext()

    def _note_step_end(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._step_ends.append(event)
        else:
            self._step_ends.append(time.perf_counter())
