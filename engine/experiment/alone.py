"""One schedule with the device to itself: its memory, its check, its training and NVML's view of it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

import torch

from ..compiler.compiled_step import Prepared
from ..compiler.compiler import prepare, why_maths_differs
from ..device.hardware import peak_memory_mib, reset_memory_peak, synchronize
from ..kernels import pooling_fault
from ..measure import nvml
from ..measure.agreement import check_against_eager
from ..measure.timing import Step, time_block_ms
from ..runs.run import Check, ScheduleResult
from ..runtime.executor import Executor
from ..runtime.launcher import using_cores_of
from ..runtime.processes import ProcessExecutor
from ..spec.schedules import EAGER
from ..spec.settings import Settings
from ..workloads.trainer import Trainer
from .baselines import EagerExecutor

Progress = Callable[[float, str], None]  # The share done, and what is being done.


@dataclass(frozen=True)
class Trial:
    result: ScheduleResult
    prepared: Prepared | None  # None for eager.


@dataclass(frozen=True)
class _Training:
    losses: tuple[float | None, ...]
    load_ms: float
    wait_ms: float


def start(trainer: Trainer, prepared: Prepared | None) -> Executor:
    return prepared.start() if prepared else EagerExecutor(trainer)


def steady_step(trainer: Trainer, executor: Executor) -> Step:
    """A step as it is timed: copy a batch that is already on the device, then train on it."""
    batches = cycle(list(islice(trainer.feed.batches(), 2)))

    def step() -> None:
        with using_cores_of(executor):
            trainer.load(next(batches))
            executor.step()

    return step


def run_trial(trainer: Trainer, schedule: str, settings: Settings, progress: Progress) -> Trial:
    device = trainer.device
    progress(0.0, "recording and planning")
    started = time.perf_counter()

    def report(doing: str) -> None:
        """Whoever follows the progress may make this wait its turn, which is not set-up."""
        nonlocal started
        started -= time.perf_counter()
        progress(0.0, doing)
        started += time.perf_counter()

    prepared = None if schedule == EAGER else prepare(trainer, schedule, settings, report)
    setup_s = time.perf_counter() - started

    reset_memory_peak(device)
    started = time.perf_counter()
    with closing(start(trainer, prepared)) as executor:
        setup_s += time.perf_counter() - started
        for _ in range(2):
            executor.step()
        memory_mib = peak_memory_mib(device)

        progress(0.15, "checking against eager PyTorch")
        check = check_schedule(trainer, executor, prepared, settings)
        maths_note = why_maths_differs(trainer, prepared, settings) if prepared else None

        trainer.restore(trainer.start)
        training = _train(trainer, executor, settings.steps, lambda done, doing: progress(0.25 + 0.6 * done, doing))
        accuracy = None if None in training.losses else trainer.accuracy()

        progress(0.9, "measuring")
        trainer.restore(trainer.start)
        step = steady_step(trainer, executor)
        step_ms = time_block_ms(step, 2, device)  # Stands only if the run ends before the paired rounds.
        if device.type == "cuda":
            torch.cuda.empty_cache()  # What the check left cached is not this schedule's memory.
        readings = nvml.watch(step, device) if settings.profile else nvml.unavailable("profiling was off")
        synchronize(device)

    result = ScheduleResult(
        schedule=schedule,
        step_ms=step_ms,
        peak_memory_mib=memory_mib,
        setup_s=setup_s if prepared else None,
        load_ms=training.load_ms,
        data_wait_ms=training.wait_ms,
        losses=training.losses,
        accuracy=accuracy,
        same_maths=maths_note is None,
        maths_note=maths_note,
        check=check,
        timeline_note="the run ended before it was traced" if settings.profile else "profiling was off",
        nvml=readings,
        processes=isinstance(executor, ProcessExecutor),
        **(prepared.facts() if prepared else {}),
    )
    return Trial(result, prepared)


def check_schedule(trainer: Trainer, executor: Executor, prepared: Prepared | None, settings: Settings) -> Check:
    trainer.restore(trainer.start)
    unseen = list(islice(trainer.feed.batches(), 2, 4))  # The tape was recorded on the first two.
    with ExitStack() as stack:
        stack.enter_context(using_cores_of(executor))
        alone = None
        if prepared and prepared.new_kernels:
            alone = stack.enter_context(closing(prepared.without_overlap().start()))
        if prepared and prepared.tape.unfused and pooling_fault.strikes(prepared.tape.unfused):
            stack.enter_context(pooling_fault.Corrected())
        fragments = prepared.fragments if prepared else 1
        return check_against_eager(trainer, executor, unseen, fragments, settings.precision, alone)


def _train(trainer: Trainer, executor: Executor, steps: int, progress: Progress) -> _Training:
    """Stops at the first loss that is not a finite number, which is kept as None."""
    losses: list[float | None] = []
    load_ms, wait_ms = [], []
    with using_cores_of(executor), closing(trainer.feed.streamed(steps)) as deliveries:
        for delivery in deliveries:
            trainer.load(delivery.batch)
            executor.step()
            output = executor.outputs()[0]
            loss = math.nan if output is None else output.item()
            losses.append(loss if math.isfinite(loss) else None)
            load_ms.append(delivery.load_ms)
            wait_ms.append(delivery.wait_ms)
            progress(len(losses) / steps, f"training, step {len(losses)} of {steps}")
            if losses[-1] is None:
                break
    # Nothing could have been read ahead of the first batch.
    return _Training(tuple(losses), fmean(load_ms[1:] or load_ms), fmean(wait_ms[1:] or [0.0]))
