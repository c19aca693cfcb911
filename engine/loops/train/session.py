"""Follows a script from its import of torch to its end, and replays what it trains.

    step 1              the next 1 to 10       the next few               all the rest
    find its modules    time it as it is       record and compile them    replay; now and then, time it

Every step is a real one, the traced one too. A failure of the session's own ends its part, and the script goes on.
"""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...activity import logger
from ...capture.host_calls import parameters_of
from ...device import ranks
from ...device.patches import intercept
from ...device.streams import is_capturing
from ...device.torch_private import dispatch_modes, is_under_dynamo, running_optimizer_steps
from ...errors import type_and_message
from ...runs.run import Run, Shape
from ...spec.settings import Settings
from ..accelerated import AcceleratedStep
from ..script.hooks import ScriptHooks, StepPart, Update
from ..script.pace import SpanTimer
from .module_finder import ModuleFinder
from .script_compile import ScriptCompiles
from .script_replays import ScriptReplays
from .step_times import StepTimes
from .step_trace import StepTracer
from .trained_run import TrainedScript, training_run
from .watch_schedule import WatchSchedule

_MAX_PASSES_BEFORE_UPDATE = 130  # Backward passes. A script with no update by then is replayed without being timed.
_STEPS_TIMED_IN_A_ROW = 24


class TrainingSession:
    def __init__(self, settings: Settings, arguments: Sequence[str]) -> None:
        self.rank = 0
        self._settings = settings
        self._arguments = tuple(arguments)
        self._installed = ExitStack()
        self._hooks = ScriptHooks(self._on_update, watch_closures=False)
        self._tracer = StepTracer()
        self._finder = ModuleFinder(on_call=self._on_watched_call)
        self._compiles = ScriptCompiles(self._finder, fuse=settings.fuse)
        self._loader = SpanTimer()
        self._replays = ScriptReplays(settings)
        self._replays.modules.paused = True
        self._times: StepTimes | None = None
        self._attached: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # With their submodules, by id.
        self._parameter_count = 0
        self._input_shapes: tuple[Shape, ...] = ()
        self._ranks: int | None = None
        self._update_count = 0
        self._watches = WatchSchedule(self._replays.can_afford_setup)
        self._steady_updates = 0  # In a row.
        self._replays_at_collection = 0
        self._own_s = 0.0  # Spent on attaching and tracing.
        self._stop_reason: str | None = None

    @property
    def has_trained(self) -> bool:
        return bool(self._hooks.backward_count or self._hooks.update_count)

    def start(self) -> None:
        stack = self._installed
        stack.enter_context(self._hooks.installed())
        stack.enter_context(self._hooks.around_parts(self._around))
        stack.enter_context(self._compiles.installed())
        stack.enter_context(self._tracer.installed())
        stack.enter_context(register_module_parameter_registration_hook(self._on_new_parameter))
        for name in ("__init__", "__setstate__"):  # The second is for a copy or a pickle.
            stack.enter_context(intercept(Optimizer, name, self._on_new_optimizer, all_threads=True))
        stack.enter_context(intercept(AcceleratedStep, "__init__", self._on_accelerate, all_threads=True))
        self._finder.watch()

    def close(self) -> None:
        """Remove every hook and replay."""
        self._stop("the session was closed")
        self._installed.close()

    def counts(self) -> tuple[int, int]:
        """Return how many forward passes were replayed, and how many there were."""
        compiled_passes = sum(site.compiled_passes for site in self._compiles.sites.values())
        modules = self._replays.modules
        passes = self._replays.earlier_passes.total() + modules.passes + compiled_passes
        # A compiled function hides the modules that it calls.
        return modules.replays, passes or sum(site.compiled_calls for site in self._compiles.sites.values())

    def finish(self) -> Run:
        """Return the Run, once the script has ended."""
        self._tracer.cancel(self._tracer.note)
        self._count_skipped_updates()
        self._attach_found_modules()  # The last step's passes count too.
        replayed_passes, passes = self.counts()
        script = TrainedScript(
            arguments=self._arguments,
            passes=passes,
            replayed_passes=replayed_passes,
            parameter_count=self._parameter_count,
            input_shapes=self._input_shapes,
            ranks=self._ranks,
            modules=self._replays.module_reports(),
            optimizers=list(self._replays.optimizer_stats.values()),
            compile_sites=list(self._compiles.sites.values()),
            times=self._times,
            tracer=self._tracer,
            setup_s=self._own_s + self._replays.setup_s,
            stop_reason=self._stop_reason,
            has_skipped_models=self._watches.has_skipped_models,
        )
        return training_run(script, self._settings)

    def _stop(self, reason: str) -> None:
        """Let the script run as it is from now on."""
        self._stop_reason = self._stop_reason or reason
        self._finder.stop()
        self._tracer.cancel(reason)
        self._replays.remove()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - Lanework never stops the script.
            logger.debug("Following the script failed.", exc_info=True)
            self._stop(f"Lanework failed with {type_and_message(error)}")

    def _around(self, part: StepPart) -> AbstractContextManager[object]:
        is_due = part == "backward" and self._hooks.backward_count == _MAX_PASSES_BEFORE_UPDATE
        if is_due and not (self._update_count or self._stop_reason):
            with self._surviving():
                self._attach_found_modules()
                self._replays.modules.paused = False
        return self._loader.around_loader(part)

    def _on_watched_call(self) -> None:
        self._hooks.wake()
        self._tracer.drop_if_overdue()

    def _on_accelerate(self, initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._stop("the script calls Lanework's accelerate() itself")
        initialize(*args, **kwargs)

    def _on_new_optimizer(self, initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        if not running_optimizer_steps():  # An optimizer's replay first tries its kernels on one of its own.
            self._watch_for_new_modules()

    def _on_new_parameter(self, *_: object) -> None:
        self._watch_for_new_modules()

    def _watch_for_new_modules(self) -> None:
        if self._finder.is_watching or self._stop_reason or is_under_dynamo():
            return
        self._hooks.wake()
        if self._watches.note_new_weights(self._update_count + self._hooks.skipped_updates):
            self._finder.watch()

    def _on_update(self, update: Update) -> None:
        if self._stop_reason or dispatch_modes() or is_capturing():  # A recording or a capture is no real step.
            return
        with self._surviving():
            skipped = self._count_skipped_updates()
            self._update_count += 1
            # SAM and adversarial training move the weights between two backward passes, which looks like an update.
            if self._times is None or (update.optimizer and self._times.awaits_first_optimizer):
                self._begin()
            assert self._times
            had_setup = not self._replays.was_steady()
            is_steady = not (skipped or had_setup or self._finder.is_watching or self._tracer.is_tracing)
            was_timing_eager = self._times.is_timing_eager
            self._times.note_update(update, is_steady=is_steady, has_idle_optimizers=bool(self._hooks.idle_optimizers))
            self._steady_updates = self._steady_updates + 1 if is_steady and not was_timing_eager else 0
            if update.optimizer:
                self._replays.count_earlier_step(update.optimizer)
            if not self._times.is_timing_eager:
                self._replays.modules.paused = False
                if update.optimizer and not self._replays.has_optimizer(update.optimizer):
                    self._add_optimizer(update.optimizer)
                if not self._tracer.is_done:
                    self._trace_when_steady(self._times, had_setup=had_setup)
            if not self._tracer.is_tracing:
                self._find_modules(self._times)
            if update.optimizer and self._has_timed_enough(self._times):
                self._hooks.sleep(self._watches.next_routine_watch - self._update_count - 1)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._replays.add_optimizer(optimizer)
        # A GAN's discriminator may be made at the start, and only join the training thousands of steps later.
        known = {weight for module in list(self._attached.values()) for weight in module.parameters(recurse=False)}
        if not (self._finder.is_watching or known.issuperset(parameters_of(optimizer))):
            self._watches.next_routine_watch = self._update_count

    def _has_timed_enough(self, times: StepTimes) -> bool:
        """Return whether the hooks can sleep until the next watch. They would slow a step of a few ms noticeably."""
        is_busy = self._finder.is_watching or self._watches.is_postponed or not self._tracer.is_done
        return not is_busy and self._steady_updates >= _STEPS_TIMED_IN_A_ROW * times.updates_per_step

    def _count_skipped_updates(self) -> int:
        skipped, self._hooks.skipped_updates = self._hooks.skipped_updates, 0
        self._update_count += skipped
        if self._times:
            self._times.update_count += skipped
        return skipped

    def _begin(self) -> None:
        devices = [parameter.device for parameter in self._hooks.parameters]
        device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        self._times = StepTimes(device, self._loader, self._settings)
        if ranks.active():  # The script will have destroyed its process group by the time of the summary.
            self.rank, self._ranks = ranks.rank(), ranks.world_size()
        if self.rank:
            self._tracer.cancel("only rank 0 is traced")

    def _find_modules(self, times: StepTimes) -> None:
        if not self._finder.is_watching:
            if self._finder.has_given_up or self._watches.is_time_to_watch(self._update_count):
                self._finder.watch()
        elif not times.awaits_optimizers:
            self._watches.note_watch_end(self._update_count, found_any=self._attach_found_modules())

    def _attach_found_modules(self) -> bool:
        started = time.perf_counter()
        found = [item for item in self._finder.stop() if self._is_new(item.module)]
        if found and self._replays.modules.replays > self._replays_at_collection:
            gc.collect()  # A model that the script has dropped is in a reference cycle with its replay.
            self._replays_at_collection = self._replays.modules.replays
        for item in found:
            self._input_shapes = self._input_shapes or item.input_shapes
            if self._is_new(item.module):
                self._parameter_count += sum(
                    weight.numel() for weight in item.module.parameters() if not is_lazy(weight)
                )
            self._attached |= {id(module): module for module in item.module.modules()}
            self._replays.add_module(item.module, earlier_passes=item.passes)
        self._own_s += time.perf_counter() - started
        return bool(found)

    def _is_new(self, module: nn.Module) -> bool:
        return id(module) not in self._attached

    def _trace_when_steady(self, times: StepTimes, *, had_setup: bool) -> None:
        if self._update_count % times.updates_per_step:
            return
        started = time.perf_counter()
        steady_steps = self._steady_updates // times.updates_per_step
        self._tracer.note_step_end(times.device, steady_steps, self._replays.modules.replays, had_setup=had_setup)
        if self._tracer.is_tracing:
            self._finder.watch()  # So that the tracer can end a step that turns out to hold an evaluation.
        self._own_s += time.perf_counter() - started
