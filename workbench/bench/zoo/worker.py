"""Runs one trial, in a process of its own: set up, time, and then trace."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lanework.engine.activity import observing
from lanework.engine.analysis.kernel_times import KernelTotal, totals_by_name
from lanework.engine.device.hardware import choose_device, is_out_of_memory, peak_memory_mib, synchronize
from lanework.engine.device.torch_private import spin, watching_host_only_compiles
from lanework.engine.errors import LaneworkError, RunError, UnavailableError, first_line
from lanework.engine.measure.cuda_timeline import cut_at_markers, trace_events

from ..gpu_sharing import wait_until_idle
from ..user_steps import UncapturableStepError, time_on_host_ms
from .results import BASELINES, FailureKind, Trial, TrialFailure, TrialFigures
from .training_loops import build_training, import_builder, start_accelerated, start_baseline
from .turns import Turns

_TRACED_STEPS = 4
_MAX_AUDITS_WHILE_TIMED = 2


class _DeviceTurns:
    """Takes turns, and begins each by waiting for the GPU work that the suspended processes had queued."""

    def __init__(self, turns: Turns, device: torch.device) -> None:
        self._turns = turns
        self._device = device
        self.was_idle = True  # When the latest turn began.

    def share_gpu(self, sharing: bool) -> None:
        self.share(sharing, gpu_only=self._device.type == "cuda")

    def share(self, sharing: bool, *, gpu_only: bool = False) -> None:
        if sharing != self._turns.has_turn:
            return
        synchronize(self._device)
        self._turns.share(sharing, gpu_only=gpu_only)
        if not sharing and self._device.type == "cuda":
            self.was_idle = wait_until_idle(self._device)


def measure_trial(trial: Trial, device_name: str, turns: Turns, host_threads: int) -> TrialFigures | TrialFailure:
    """Return the trial's figures, or why it has none. `host_threads` is its share of the cores beside a GPU."""
    try:
        if device_name != "cpu":  # Idle OpenMP threads spin, and would take cores from the other trials' compilers.
            torch.set_num_threads(host_threads)
        import_builder(trial.network)
        turns.set_host_only(False)
        return _measure(trial, choose_device(device_name, "fp32" if device_name == "cpu" else "bf16"), turns)
    except Exception as error:  # noqa: BLE001  A network can fail in any way, and its result keeps the traceback.
        return _failure(error)


def _measure(trial: Trial, device: torch.device, turns: Turns) -> TrialFigures:
    on_gpu = device.type == "cuda"
    device_turns = _DeviceTurns(turns, device)
    training = build_training(trial.network, device, "bf16" if on_gpu else "fp32", tiny=not on_gpu)
    with _timing_activities(turns.clock_s) as seconds:
        if trial.method in BASELINES:
            with watching_host_only_compiles(turns.set_host_only):
                loop = start_baseline(training, trial.method, device_turns.share_gpu)
        else:
            loop = start_accelerated(training, trial.method, trial.budget_s, device_turns.share_gpu)
    notes = list(loop.notes)
    eager_calls = loop.eager_calls()
    device_turns.share(False)
    step_ms = time_on_host_ms(loop.next_step, device)
    device_turns.share(True)
    if not device_turns.was_idle:
        notes.append("The GPU was not idle when timing began.")
    if (eager_calls := loop.eager_calls() - eager_calls) > _MAX_AUDITS_WHILE_TIMED:
        notes.append(f"{eager_calls} of the timed calls ran eagerly.")
    if not math.isfinite(float(loop.next_step())):
        raise RunError("The loss is not finite.")
    memory_mib = peak_memory_mib(device)
    kernels: list[KernelTotal] = []
    if on_gpu:  # This comes last, because the profiler slows a process's later launches.
        try:
            kernels = _trace(loop.next_step, device, device_turns)
        except UnavailableError as error:
            notes.append(f"Its kernels were not traced: {error}.")
    return TrialFigures(
        step_ms=step_ms,
        setup_s=sum(seconds.values()),
        setup_s_by_activity=seconds,
        peak_memory_mib=memory_mib,
        first_loss=float(loop.first_loss),
        schedule=loop.schedule,
        notes=tuple(notes),
        kernels=tuple(kernels),
    )


@contextmanager
def _timing_activities(clock_s: Callable[[], float]) -> Iterator[dict[str, float]]:
    """Add up the block's seconds by the activity that the engine announced last."""
    seconds: dict[str, float] = defaultdict(float)
    current, since_s = "first calls", clock_s()

    def begin(activity: str) -> None:
        nonlocal current, since_s
        now_s = clock_s()
        seconds[current] += now_s - since_s
        current, since_s = activity, now_s

    with observing(lambda activity, _: begin(activity.name.lower())):
        yield seconds
    begin("")


def _trace(step: Callable[[], object], device: torch.device, turns: _DeviceTurns) -> list[KernelTotal]:
    """Return the kernels of a step of median cost. The profiler starts, and its trace is read, outside the turn."""

    def run_steps() -> None:
        turns.share(False)
        for _ in range(_TRACED_STEPS):
            spin(1)
            step()
        turns.share(True)

    later_steps = [events for events in cut_at_markers(trace_events(run_steps, device)) if events][1:]
    if not later_steps:
        raise UnavailableError("the profiler recorded no GPU kernel")
    later_steps.sort(key=lambda events: sum(event.duration_us for event in events))
    events = later_steps[len(later_steps) // 2]
    return totals_by_name([event.as_kernel(events[0].start_us) for event in events])


def _failure(error: Exception) -> TrialFailure:
    kind = FailureKind.ERROR
    if isinstance(error, UncapturableStepError):
        kind = FailureKind.UNCAPTURABLE
    elif is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error):
        kind = FailureKind.OUT_OF_MEMORY
    message = str(error) if isinstance(error, LaneworkError) else f"{type(error).__name__}: {first_line(error)}"
    return TrialFailure(kind=kind, message=message, details="".join(traceback.format_exception(error)))
