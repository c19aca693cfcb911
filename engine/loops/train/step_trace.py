"""Traces one of the script's real steps with PyTorch's profiler, for the Run's timeline.

The profiler runs for two steps, and the first is left out, since it is several times slower.
"""

import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ...analysis.script_timeline import STEP_MARKER, step_timeline
from ...analysis.traces.reader import read_trace
from ...device.hardware import synchronize
from ...device.patches import intercept
from ...device.streams import is_capturing
from ...device.torch_private import dispatch_modes, is_profiling, profiling_all_threads
from ...errors import InputError, first_line
from ...runs.run import Kernel

_STEADY_STEPS = 2
_STEADY_STEPS_WITHOUT_REPLAYS = 12  # A module whose shapes vary takes that long to get its first.
_MAX_ATTEMPTS = 3
_MAX_SLOWDOWN = 20


class StepTracer:
    """A process has only one profiler, so this gives way to any that the script has."""

    def __init__(self) -> None:
        self.is_done = False
        self.note = "the script ended before a steady step could be traced"  # Why there is no timeline.
        self._profiler: profile | None = None
        self._content: bytes | None = None
        self._device = torch.device("cpu")
        self._attempts = 0
        self._deadline = 0.0
        self._is_starting = False
        self._step_end_s = 0.0
        self._replays_before_step: int | None = None  # None during the warm-up.

    @property
    def is_tracing(self) -> bool:
        return self._profiler is not None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with intercept(torch.autograd.profiler.profile, "__init__", self._on_new_profiler, all_threads=True):
            yield

    def note_step_end(self, device: torch.device, steady_steps: int, replay_count: int, *, had_setup: bool) -> None:
        """Start or end a trace. The last `steady_steps` needed no set-up. `replay_count` is a running total."""
        previous_end_s, self._step_end_s = self._step_end_s, time.perf_counter()
        if not self.is_tracing:
            if steady_steps >= (_STEADY_STEPS if replay_count else _STEADY_STEPS_WITHOUT_REPLAYS):
                self._start(device, deadline_s=1 + _MAX_SLOWDOWN * (self._step_end_s - previous_end_s))
        elif self._replays_before_step is None:
            with record_function(STEP_MARKER):
                self._replays_before_step = replay_count
        else:
            missed_replays = 0 < replay_count == self._replays_before_step
            self._stop(keep=not (had_setup or missed_replays))

    def drop_if_overdue(self) -> None:
        """End a trace that has run into a long evaluation, since the profiler's memory grows with each operation."""
        if self._profiler is None or time.perf_counter() < self._deadline:
            return
        if _on_main_thread() and not (torch.is_grad_enabled() or dispatch_modes() or is_capturing()):
            self._stop(keep=False)
            self._content = None
            self.note = "the steps that were traced took far longer than usual"

    def cancel(self, note: str) -> None:
        """Drop a trace that is under way, and start no other."""
        profiler, self._profiler = self._profiler, None
        if not self.is_done:
            self.is_done, self.note = True, note
        if profiler:
            with self._noting_failure():
                profiler.stop()

    def timeline(self) -> tuple[Kernel, ...] | None:
        if self._content is None:
            return None
        self.note = "the profiler recorded nothing"
        with self._noting_failure():
            trace = read_trace(self._content, "The profiler's trace")
            return step_timeline(trace, on_gpu=self._device.type == "cuda") or None
        return None

    def _start(self, device: torch.device, *, deadline_s: float) -> None:
        if is_profiling():
            self.cancel("the script runs a profiler of its own")
            return
        if not _on_main_thread():
            self.cancel("PyTorch's profiler starts only on the main thread")
            return
        self._device, self._replays_before_step = device, None
        if device.type == "cuda":
            profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
        else:
            profiler = profile(activities=[ProfilerActivity.CPU], experimental_config=profiling_all_threads())
        synchronize(device)
        with self._noting_failure(), _default_variable("KINETO_LOG_LEVEL", "6"):  # Or it writes to standard error.
            self._is_starting = True
            try:
                profiler.start()
            finally:
                self._is_starting = False
            self._profiler = profiler
        self._deadline = time.perf_counter() + deadline_s

    def _stop(self, *, keep: bool) -> None:
        """End the trace. Without `keep`, another may be taken in its place, up to a few times."""
        profiler, self._profiler = self._profiler, None
        assert profiler
        self._attempts += 1
        self.is_done = keep or self._attempts >= _MAX_ATTEMPTS
        # Unless it is torn down, CUPTI stays attached, and slows every later launch. The next CUDA call does it.
        with self._noting_failure(), _default_variable("TEARDOWN_CUPTI", "1" if self.is_done else "0"):
            profiler.stop()
            with tempfile.TemporaryDirectory(prefix="lanework-") as folder:
                path = Path(folder, "trace.json")
                profiler.export_chrome_trace(str(path))
                self._content = path.read_bytes()
            synchronize(self._device)

    def _on_new_profiler(self, initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_starting:
            self.cancel("the script runs a profiler of its own")
        initialize(*args, **kwargs)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (RuntimeError, OSError, InputError) as error:
            self.is_done, self.note = True, f"the profiler failed: {first_line(error)}"


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable in the block, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
