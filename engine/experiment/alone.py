"""One schedule with the device to itself: its memory, its check, its training and NVML's view of it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import torch

from ..capture.step import Step
from ..checks.agreement import check_against_step
from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler, Untimed
from ..compiler.variants import Replays
from ..device import ranks
from ..device.hardware import peak_memory_mib, reset_memory_peak, synchronize
from ..errors import LaneworkError
from ..measure import nvml
from ..measure.peaks import measure_peaks
from ..measure.timing import Work, time_block_ms
from ..runs.run import ScheduleResult
from ..runtime.executor import Executor
from ..runtime.processes import ProcessExecutor
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, EAGER, ScheduleSpec
from ..spec.settings import Settings
from ..tape.tape import LOSS_KEY, Tensors
from ..workloads.trainer import Trainer
from ..workloads.weights import save_weights
from .baselines import EagerExecutor
from .listener import Listener, Progress

TakeStep = Callable[[Callable[[], None]], Tensors]  # Its argument waits until no batch is being read.


@dataclass(frozen=True)
class Measured:
    result: ScheduleResult
    compiled: CompiledStep | None  # None for eager.
    accuracy_error: str | None = None


def start(step: Step, compiled: CompiledStep | None) -> Executor:
    return compiled.start() if compiled else EagerExecutor(step)


def steady_work(step: Step, executor: Executor) -> Work:
    """A step as it is timed: copy a batch that is already on the device, then train on it."""
    batches = cycle(list(islice(step.batches(), 2)))

    def work() -> None:
        with executor.on_its_cores():
            step.load(next(batches))
            executor.step()

    return work


def watch_steadily(
    step: Step, executor: Executor, *, profile: bool, on_reading: nvml.OnReading = lambda sample: None
) -> dict[str, object]:
    """The fields of a ScheduleResult that come from replaying it over and over."""
    with step.preserved():
        work = steady_work(step, executor)
        step_ms = time_block_ms(work, 2, step.device)  # Stands only if the run ends before the paired rounds.
        torch.cuda.empty_cache()  # What the check left cached is not this schedule's memory.
        readings = nvml.watch(work, step.device, on_reading) if profile else nvml.unavailable("profiling was off")
        synchronize(step.device)
    note = "the run ended before it was traced" if profile else "profiling was off"
    processes = isinstance(executor.unasked, ProcessExecutor)
    return {"step_ms": step_ms, "nvml": readings, "timeline_note": note, "processes": processes}


def measure_alone(
    trainer: Trainer, compiler: Compiler, schedule: str, settings: Settings, progress: Progress, listener: Listener
) -> Measured:
    device, spec = trainer.device, ScheduleSpec.parse(schedule)
    progress(0.0, "recording and planning")
    if EAGER not in spec:
        measure_peaks(device, settings.precision)  # Planning needs them, but they are no part of this set-up.
    started = time.perf_counter()

    def report(doing: str) -> None:
        """Whoever follows the progress may make this wait for the device, which is not set-up."""
        nonlocal started
        started -= time.perf_counter()
        progress(0.0, doing)
        started += time.perf_counter()

    options = Options.of(settings, device)
    compiled = None if EAGER in spec else compiler.compile(spec, options, report)
    setup_s = time.perf_counter() - started

    def on_step(number: int, loss: float) -> None:
        progress(0.25 + 0.6 * number / settings.steps, Untimed(f"training, step {number} of {settings.steps}"))
        listener.on_loss(schedule, loss)

    reset_memory_peak(device)
    started = time.perf_counter()
    with start(trainer, compiled) as executor:
        setup_s += time.perf_counter() - started
        with trainer.preserved() as at_start:
            for _ in range(2):
                executor.step()
            facts: dict[str, Any] = {"schedule": schedule, "peak_memory_mib": peak_memory_mib(device)}
            progress(0.15, Untimed("checking against eager PyTorch"))
            trainer.restore(at_start)
            facts["check"] = compiled.check(executor) if compiled else check_against_step(trainer, executor)
            trainer.restore(at_start)
            with _on_any_batch(trainer, compiled, executor, spec, options) as take_step, executor.on_its_cores():
                facts |= _train(trainer, take_step, settings.steps, on_step)
            accuracy_error = None if None in facts["losses"] else _evaluate(trainer, facts)
            _save(trainer, schedule, settings, facts)
        if compiled:
            facts |= compiled.facts() | {"setup_s": setup_s}
            facts |= {"same_maths": compiled.maths_note is None, "maths_note": compiled.maths_note}
        progress(0.9, "measuring")
        facts |= watch_steadily(
            compiled.step if compiled else trainer,
            executor,
            profile=settings.profile,
            on_reading=partial(listener.on_reading, schedule),
        )
    return Measured(ScheduleResult.model_validate(facts), compiled, accuracy_error)


def _evaluate(trainer: Trainer, facts: dict[str, Any]) -> str | None:
    """Adds the held-out figures, or gives why there are none. Training went well, so the schedule is kept anyway."""
    try:
        held_out = trainer.evaluate()
    except LaneworkError as error:
        return f"The accuracy pass failed after training. {error}"
    facts |= {"accuracy": held_out.accuracy, "held_out_loss": held_out.loss}
    return None


def _save(trainer: Trainer, schedule: str, settings: Settings, facts: dict[str, Any]) -> None:
    """Serial's weights replace eager's, which stand if the step cannot be replayed."""
    sound = facts["check"].passed and None not in facts["losses"]
    if settings.save_weights and schedule in (EAGER, BASELINE) and sound and not ranks.own():
        save_weights(trainer.model, settings.save_weights)
        saved = f"are saved in {settings.save_weights}."
        trainer.notes = [note for note in trainer.notes if note != f"The weights that {EAGER} trained {saved}"]
        trainer.notes.append(f"The weights that {schedule} trained {saved}")


@contextmanager
def _on_any_batch(
    trainer: Trainer, compiled: CompiledStep | None, executor: Executor, spec: ScheduleSpec, options: Options
) -> Iterator[TakeStep]:
    """If the step's Python reads its batch, a batch may need another replay than `executor`."""
    if compiled is None or not compiled.tape.value_guards:
        yield lambda rest: executor.run()
        return
    chosen = spec
    if compiled.search:
        chosen = ScheduleSpec.parse(compiled.search.chosen)
        options = replace(options, asked_lanes=compiled.search.lanes, fuse=False)
    with Replays(compiled, executor, lambda step: Compiler(step).compile(chosen, options)) as replays:
        yield replays.run
    timed, *others = replays.steps_by_variant
    cut = f" Cut into {compiled.fragments} fragments," if compiled.fragments > 1 else " Of them,"
    note = (
        f"Python reads the batch in {compiled.tape.value_guards[0].origin}, so each answer has a replay of its own, "
        f"checked before use. The run took {timed + sum(others) + replays.real_steps} steps.{cut} {timed} used the "
        f"replay whose time and memory are shown, and {sum(others)} used another."
    )
    if replays.real_steps:
        note += f" The other {replays.real_steps} took plain PyTorch, as there were too many answers."
    if others and note not in trainer.notes:
        trainer.notes.append(note)


def _train(
    trainer: Trainer, take_step: TakeStep, steps: int, on_step: Callable[[int, float], None]
) -> dict[str, object]:
    """The fields of a ScheduleResult. It stops at the first loss that is not a finite number, which is kept as None."""
    losses: list[float | None] = []
    load_ms, wait_ms = [], []
    with closing(trainer.feed.streamed(steps)) as deliveries:
        for delivery in deliveries:
            trainer.load(delivery.batch)
            loss = take_step(delivery.rest)[LOSS_KEY].item()
            losses.append(loss if math.isfinite(loss) else None)
            load_ms.append(delivery.load_ms)
            wait_ms.append(delivery.wait_ms)
            if losses[-1] is None:
                break
            on_step(len(losses), loss)
    # Nothing could have been read ahead of the first batch.
    waits = {"load_ms": fmean(load_ms[1:] or load_ms), "data_wait_ms": fmean(wait_ms[1:] or [0.0])}
    return {"losses": losses, **waits}
