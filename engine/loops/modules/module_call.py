"""What a module runs when it is called, once Lanework is attached to it.

Every submodule with parameters gets one. The outermost that is called takes the call, and those inside it only pass
theirs on, until it turns out to have a graph break:

    model                      has a graph break, and so only passes its calls on
    ├─ encoder                 replays
    │  └─ its layers           are part of that replay
    └─ head                    has too few operations, and runs eagerly
"""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.results import objects_in
from ...capture.step_function import StepFunction
from ...compiler.cache_entry import CacheEntry
from ...compiler.passes.cache import PassCache
from ...device.torch_private import (
    dispatch_modes,
    is_being_transformed,
    is_sharded,
    is_under_dynamo,
    module_being_called,
    plain_call_of,
    running_backward_pass,
    saved_tensor_hooks,
    set_call_override,
)
from ...errors import GraphBreak
from ...runs.run import Check
from ...schedules.recipe import Options
from ...spec.schedules import RESOURCE_AWARE, ScheduleSpec
from ...spec.settings import Precision, Settings
from ..progress import showing_progress

_MAX_REFUSALS_IN_A_ROW = 32
PAUSED = "the script's own speed was being measured"
_HAS_GRAPH_BREAK = "it has a graph break"


class _ThreadState(threading.local):
    is_in_outer_module = False
    # While a module leaves its call to its submodules, those of them that could only do the same.
    unreplayable: "list[ModuleCall] | None" = None


_thread = _ThreadState()


@dataclass(eq=False)
class ModuleReport:
    """What became of one module's calls. It holds no module and no tensor."""

    name: str
    passes: int = 0  # The forward passes that needed gradients, other than those in which submodules took over.
    replays: int = 0
    eager_reasons: Counter[str] = field(default_factory=Counter)  # Each completes "because".
    graph_breaks: tuple[GraphBreak, ...] = ()
    schedule: str | None = None
    is_fused: bool = False
    precision: Precision | None = None
    check: Check | None = None  # Of the recording against a real call.
    eager_ms: float | None = None  # For a forward and a backward pass.
    replay_ms: float | None = None
    setup_s: float = 0.0
    setup_calls: int = 0
    remarks: tuple[str, ...] = ()


@dataclass(eq=False)
class SharedState:
    """What the modules of one ModuleReplays have in common."""

    settings: Settings
    is_paused: bool = False
    passes: int = 0
    replays: int = 0
    setup_calls: int = 0
    process_id: int = field(default_factory=os.getpid)


class ModuleCall:
    def __init__(self, module: nn.Module, name: str, shared: SharedState) -> None:
        self.module = module
        self.report = ModuleReport(name)
        self.shared = shared
        self.owner: object = None  # It lives as long as the module does.
        self._call = plain_call_of(module)
        self._cache: PassCache | None = None
        self._thread: threading.Thread | None = None  # The one whose calls are replayed.
        self._trained: Tensor | None = None  # A parameter that needed a gradient in the last call.
        self._why_never: str | None = None
        self._leaves_calls_to_submodules = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module is a plain one."""
        return type(None), ()

    @property
    def entries(self) -> list[CacheEntry]:
        return self._cache.entries if self._cache else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_under_dynamo():
            return self._call(*args, **kwargs)
        called = module_being_called()
        if called is not None and called is not self.module:  # It has a copy of the `__dict__`, as MAML's clones do.
            set_call_override(called, None)
            return plain_call_of(called)(*args, **kwargs)
        if _thread.is_in_outer_module:
            return self._call(*args, **kwargs)
        if not torch.is_grad_enabled():
            if self._cache:
                self._cache.make_room_for(args, kwargs)
            return self._call(*args, **kwargs)
        if running_backward_pass() is not None or not self._needs_gradient(args, kwargs):
            return self._call(*args, **kwargs)
        if self._leaves_calls_to_submodules:
            return self._call_submodules(*args, **kwargs)
        _thread.is_in_outer_module = True
        try:
            if reason := self._why_never or self._why_not_now():
                self._count_eager(reason)
                return self._call(*args, **kwargs)
            return self._call_cache(args, kwargs)
        finally:
            _thread.is_in_outer_module = False

    def close(self) -> None:
        """Free the replays' memory."""
        if self._cache:
            self._cache.clear()
            self._cache = None

    def _needs_gradient(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._trained is None or not self._trained.requires_grad:
            self._trained = next((item for item in self.module.parameters() if item.requires_grad), None)
        if self._trained is not None:
            return True
        return any(isinstance(value, Tensor) and value.requires_grad for value in objects_in((args, kwargs)))

    def _why_not_now(self) -> str | None:
        if self.shared.is_paused:
            return PAUSED
        if saved_tensor_hooks():
            return "it ran inside an activation checkpoint, or under other saved-tensor hooks"
        if torch.is_anomaly_enabled():
            return "anomaly detection was on, which must see each operation"
        if torch.__future__.get_swap_module_params_on_conversion():
            return "the script has PyTorch swap parameters, which needs them to have no other reference"
        if dispatch_modes() or is_being_transformed():
            return "it was being traced or transformed"
        if self._thread is not (thread := threading.current_thread()):
            if self._thread and self._thread.is_alive():
                return "another thread called it"
            self._thread = thread
        if os.getpid() != self.shared.process_id:
            return "the process has forked"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "the script was capturing a CUDA graph of its own"
        if self._cache is None and is_sharded(self.module):
            self._why_never = "its parameters are sharded, and so do not stay in memory between its passes"
        return self._why_never

    def _call_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = self._cache = self._cache or self._new_cache()
        replays, misses = cache.replays, cache.miss_count
        try:
            return cache(*args, **kwargs)
        finally:
            if cache.replays > replays:
                self.report.passes += 1
                self.report.replays += 1
                self.shared.passes += 1
                self.shared.replays += 1
            elif cache.miss_count > misses:
                self._count_eager(cache.last_miss)
            if cache.why_never or cache.refusals_in_a_row > _MAX_REFUSALS_IN_A_ROW:
                self.update_report()
                self._why_never = cache.why_never
                self._leaves_calls_to_submodules = cache.why_never is None
                self.close()
            elif cache.setup_calls != self.report.setup_calls or (cache.timings.result and not self.report.replay_ms):
                self.update_report()

    def update_report(self) -> None:
        cache, report = self._cache, self.report
        if cache is None:
            return
        self.shared.setup_calls += cache.setup_calls - report.setup_calls
        report.setup_s, report.setup_calls = cache.setup_s, cache.setup_calls
        report.graph_breaks = tuple(cache.graph_breaks)
        if times := cache.timings.result:
            report.eager_ms, report.replay_ms = times.eager_ms, times.replay_ms
        if cache.entries:
            entry = max(cache.entries, key=lambda entry: entry.compiled.main.is_fused)
            report.schedule = str(entry.compiled.schedule)
            report.is_fused = entry.compiled.main.is_fused
            report.precision = entry.captured.program.precision
            report.check = entry.captured.program.recording_check
            report.remarks = tuple(
                dict.fromkeys(remark for item in cache.entries for remark in item.compiled.remarks())
            )

    def _call_submodules(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's own code, and leave each submodule to replay. If none tries to, this is a single pass."""
        passes, outer = self.shared.passes, _thread.unreplayable
        inner = _thread.unreplayable = []
        _thread.is_in_outer_module = False
        try:
            result = self._call(*args, **kwargs)
        finally:
            _thread.unreplayable = outer
        if self.shared.passes == passes and outer is not None:
            outer.append(self)
            return result
        for call in inner if self.shared.passes > passes else [self]:
            call._count_eager(_HAS_GRAPH_BREAK)
        return result

    def _count_eager(self, reason: str) -> None:
        self.shared.passes += 1
        self.report.passes += 1
        self.report.eager_reasons[reason] += 1

    def _new_cache(self) -> PassCache:
        settings, name = self.shared.settings, self.report.name
        step = StepFunction(
            self._call,
            optimizers=(),
            description="the module's real passes",
            model=self.module,
            exact_updates=not settings.fuse,
            may_skip_output=False,
        )
        return PassCache(
            step,
            ScheduleSpec.parse(settings.schedules[-1]),
            partial(_options, settings),
            name=name,
            call_submodules=self._call_submodules,
            while_compiling=partial(showing_progress, name),
        )


def _options(settings: Settings, device: torch.device) -> Options:
    needs_bounds = RESOURCE_AWARE in ScheduleSpec.parse(settings.schedules[-1])
    return replace(Options.of(settings, device), searches_briefly=settings.budget is None, measures_peaks=needs_bounds)
