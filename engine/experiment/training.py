"""Trains a Workload under one schedule, evaluates it, and saves its weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from ..activity import Activity, report
from ..compiler.cache import ReplayCache
from ..compiler.cache_entry import CacheEntry
from ..compiler.compiled_program import CompiledProgram, ProgramExecutor
from ..device import ranks
from ..device.hardware import using_cores
from ..errors import LaneworkError
from ..runs.run import ScheduleResult
from ..runtime.executor import Executor, has_room_beside
from ..spec.schedules import BASELINE, EAGER
from ..spec.settings import Settings
from ..tape.tape import LOSS_KEY
from ..workloads.trainer import Trainer
from ..workloads.weights import save_weights
from .comparison import MeasuredSchedule
from .curves import first_divergence
from .listener import Listener, Progress
from .measurement import Measurement

TakeStep = Callable[[Sequence[Tensor]], Tensor]

# Training has diverged if a loss exceeds the first one by these factors: at any step, or after the last update.
# A first loss below 1 counts as 1, since a trained network's loss varies by large factors from batch to batch.
_MAX_GROWTH = 1000
_MAX_FINAL_GROWTH = 20


class Training:
    """The `Train` step of a Measurement, to which it adds its notes and failures."""

    def __init__(self, trainer: Trainer, settings: Settings, listener: Listener, measurement: Measurement) -> None:
        self._measurement = measurement
        self._trainer = trainer
        self._settings = settings
        self._listener = listener
        self._cores = torch.get_num_threads()
        self._eager_losses: Sequence[float | None] = ()
        self._saved_note: str | None = None
        self._wait_for_reader: Callable[[], None] = lambda: None

    def __call__(self, measured: MeasuredSchedule, executor: Executor, progress: Progress) -> ScheduleResult:
        name = measured.result.schedule
        report(Activity.TRAINING, f"training under {name}")
        if measured.compiled:
            assert isinstance(executor, ProgramExecutor)
            stepping = self._replaying(measured.compiled, executor)
        else:
            executor.release_memory()  # It holds the gradients of its last step.
            stepping = self._eagerly()
        with stepping as take_step, executor.limited_to_lane_cores():
            result = self._train(measured.result, take_step, progress)
        if name == EAGER:
            self._eager_losses = result.losses
        if not has_room_beside([executor], self._trainer.device):  # The passes below run eagerly.
            executor.release_memory()
        if divergence := self._find_divergence(result.losses):
            self._measurement.failures.append(f"{name}: {divergence} Try a lower learning rate.")
            return result
        result = self._evaluate(result)
        if self._settings.save_weights and name in (EAGER, BASELINE):
            self._save(result, self._settings.save_weights)
        return result

    @contextmanager
    def _eagerly(self) -> Iterator[TakeStep]:
        trainer = self._trainer

        def take_step(batch: Sequence[Tensor]) -> Tensor:
            trainer.load(batch)
            return trainer.run()[LOSS_KEY]

        # Trial steps may have advanced a counter in the model, which a plain training loop would find at its start.
        with trainer.initial_attributes.retake():
            trainer.initial_attributes.restore()
            yield take_step

    @contextmanager
    def _replaying(self, compiled: CompiledProgram, executor: ProgramExecutor) -> Iterator[TakeStep]:
        """Step through a replay cache, so that a batch or a change that fails the guards gets eager's result."""
        trainer, main = self._trainer, compiled.main
        options = trainer.compile_options(self._settings)
        lanes = main.search.lanes if main.search else options.asked_lanes
        options = replace(options, asked_lanes=lanes, fuse=False, exclusive_device=False)
        captured = trainer.capture(main.fragments)
        timed = CacheEntry(captured, compiled, executor, keep_gradients=options.keep_gradients)
        cache = ReplayCache(
            captured.call.specialization.step,
            compiled.schedule,
            lambda device: options,
            audit=False,  # An audit is an eager step, and the losses are to be this schedule's.
            while_compiling=self._compiling,
        )
        cache.borrow(timed)

        def take_step(batch: Sequence[Tensor]) -> Tensor:
            trainer.require_usual_shapes(batch)
            loss: Tensor = cache(*batch)
            return loss

        with cache:
            yield take_step
        if timed.replays < cache.calls:
            self._note_cache_misses(cache, timed)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._wait_for_reader()  # No other thread may use the GPU while a CUDA graph is captured.
        with using_cores(self._cores):
            yield
        report(Activity.TRAINING, "training")

    def _note_cache_misses(self, cache: ReplayCache, timed: CacheEntry) -> None:
        reads = timed.compiled.program.reads
        cause = f"Some steps failed the guards, because {next(iter(cache.miss_reasons), 'the step changed')}"
        if reads.value_guards:
            cause = (
                f"Python reads the batch in {reads.value_guards[0].origin}, and each value needs a replay of its own"
            )
        elif reads.draws and reads.draws.guards:
            origin = reads.draws.guards[0].origin
            cause = f"Random numbers decide branches in {origin}, and each combination needs a replay of its own"
            cause += ". The replays are timed on the likeliest one, and eager on all as they come"
        fragments = timed.compiled.main.fragments
        steps = f"{cache.calls} steps in {fragments} fragments" if fragments > 1 else f"{cache.calls} steps"
        eager_steps = cache.miss_reasons.total()
        self._measurement.notes.append(
            f"{cause}. Of {steps}, {timed.replays} used the replay whose time and memory are shown, "
            f"{cache.calls - timed.replays - eager_steps} used another, and {eager_steps} ran eagerly."
        )

    def _train(self, result: ScheduleResult, take_step: TakeStep, progress: Progress) -> ScheduleResult:
        """Train until the last step, or until the loss explodes. A loss that is not finite is kept as None."""
        steps = self._settings.steps
        losses: list[float | None] = []
        load_ms = []
        wait_ms = []
        with closing(self._trainer.feed.prefetched(steps)) as deliveries:
            for delivery in deliveries:
                self._wait_for_reader = delivery.wait_until_idle
                loss = take_step(delivery.batch).item()
                losses.append(loss if math.isfinite(loss) else None)
                load_ms.append(delivery.load_ms)
                wait_ms.append(delivery.wait_ms)
                if _has_grown(losses[0], loss, _MAX_GROWTH):
                    break
                progress(len(losses) / steps, f"training, step {len(losses)} of {steps}")
                self._listener.on_loss(result.schedule, loss)
        # Nothing could have been read ahead of the first batch, so its times are left out.
        waits = {"load_ms": fmean(load_ms[1:] or load_ms), "data_wait_ms": fmean(wait_ms[1:] or [0.0])}
        return result.model_copy(update={"losses": tuple(losses), **waits})

    def _find_divergence(self, losses: Sequence[float | None]) -> str | None:
        """Return a sentence if training has diverged, which may show only after the last update."""
        first, last = losses[0], losses[-1]
        if first is None or last is None:
            return f"The loss diverged at step {len(losses)}."
        if _has_grown(first, last, _MAX_GROWTH):
            return f"The loss diverged at step {len(losses)}, from {first:.3g} to {last:.3g}."
        trainer = self._trainer
        trainer.load(next(trainer.batches()))
        with trainer.snapshot(), trainer.initial_attributes.retake():
            final = trainer.run()[LOSS_KEY].item()
        if _has_grown(first, final, _MAX_FINAL_GROWTH):
            return f"The loss diverged: on the first batch it went from {first:.3g} to {final:.3g}."
        return None

    def _evaluate(self, result: ScheduleResult) -> ScheduleResult:
        try:
            held_out = self._trainer.prepared.evaluate()
        except LaneworkError as error:  # Training went well, so the schedule is kept.
            self._measurement.failures.append(f"The accuracy pass failed after training. {error}")
            return result
        return result.model_copy(update={"accuracy": held_out.accuracy, "held_out_loss": held_out.loss})

    def _save(self, result: ScheduleResult, path: str) -> None:
        """Save sound weights. Serial's replace eager's, which stand if the step cannot be replayed."""
        divergence = first_divergence(result.losses, self._eager_losses)
        follows_eager = divergence is None or divergence.is_rounding(self._settings.precision)
        if result.failed_check or not follows_eager or ranks.rank() != 0:
            return
        try:
            save_weights(self._trainer.model, path)
        except LaneworkError as error:  # The measurements are still good.
            self._measurement.failures.append(str(error))
            return
        if self._saved_note:
            self._measurement.notes.remove(self._saved_note)
        self._saved_note = f"The weights that {result.schedule} trained are saved in {path}."
        self._measurement.notes.append(self._saved_note)


def _has_grown(first: float | None, loss: float, factor: float) -> bool:
    return first is None or not math.isfinite(loss) or loss > factor * max(abs(first), 1.0)
