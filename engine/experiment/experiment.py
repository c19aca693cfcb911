"""The experiment of `lanework run`: a Workload and Settings in, a Run out."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from ..activity import Activity, observing, report
from ..capture.segment_step import replay_modes
from ..device import ranks
from ..device.cudnn_flags import cudnn_flags
from ..device.hardware import choose_device, device_notes
from ..errors import InputError, RunError
from ..kernels.workarounds import correct_pytorch_bugs
from ..runs.run import Run, ScheduleResult
from ..runtime.snapshot import Snapshot
from ..spec.schedules import ScheduleSpec
from ..spec.settings import Settings
from ..spec.sweeps import check_sweeps
from ..workloads.as_given import add_weights
from ..workloads.trainer import Trainer
from ..workloads.weights import require_savable
from ..workloads.workload import Workload, detailed
from .baselines import start_baselines
from .failures import explain
from .listener import Listener, Progress, part_of
from .measurement import Measurement, Subject
from .sweeps import Knobs, Sweeper
from .training import Training

_COMPARISON_SHARE = 0.25  # Of the progress bar.
_SCHEDULES_PER_SWEEP = 4  # A sweep takes about as long as so many schedules.


def run_experiment(
    workload: Workload,
    settings: Settings,
    *,
    on_progress: Progress = lambda done, doing: None,
    on_partial: Callable[[Run], None] = lambda run: None,
) -> Run:
    """Train, check, time and trace the workload under each schedule.

    Raises InputError or RunError if nothing could start. A later failure, a failed check included,
    gives a Run whose status is "failed", with the schedules that finished. The model is moved to the
    device and ends with the weights that it started with, after a failure too.
    """
    return run_with_knobs(workload, settings, {}, Listener(on_progress, on_partial))


def run_with_knobs(workload: Workload, settings: Settings, knobs: Knobs, listener: Listener) -> Run:
    """Like `run_experiment`, for a network whose own settings may be swept too."""
    settings = settings.checked()
    device = choose_device(settings.device, settings.precision)
    _require_runnable(settings, device, knobs)
    report(Activity.LOADING, "loading the network and data")
    listener.on_progress(0.0, "loading the network and data")
    deterministic = torch.backends.cudnn.deterministic or settings.deterministic
    with ExitStack() as stack:
        # With cudnn.benchmark, each thread would choose for itself, and a replay would not run eager's kernels.
        stack.enter_context(cudnn_flags(benchmark=False, deterministic=deterministic))
        stack.enter_context(replay_modes(device))
        stack.enter_context(correct_pytorch_bugs(device))
        try:
            models = [module.to(device) for module in detailed(workload).modules().values()]
            stack.enter_context(add_weights(Snapshot(), models))
            trainer = Trainer(workload, settings, device)
        except (RuntimeError, MemoryError) as error:
            raise RunError(explain(error)) from error
        return _measure(trainer, workload, settings, knobs, listener)


def _require_runnable(settings: Settings, device: torch.device, knobs: Knobs) -> None:
    check_sweeps(settings, knobs)
    if settings.save_weights:
        require_savable(settings.save_weights)
    if settings.batch < ranks.world_size():
        raise InputError(f"A batch of {settings.batch} cannot be shared among {ranks.world_size()} ranks.")
    settings.require_samples(settings.batch // ranks.world_size())
    for schedule in settings.schedules:
        ScheduleSpec.parse(schedule).require_device(device.type)


def _measure(trainer: Trainer, workload: Workload, settings: Settings, knobs: Knobs, listener: Listener) -> Run:
    compiler = trainer.compiler()
    measurement = Measurement(trainer.device, settings, trainer.describe(), listener)
    measurement.notes += [*trainer.prepared.notes, *device_notes(settings.device, trainer.device)]
    training = Training(trainer, settings, listener, measurement)
    subject = Subject(trainer, compiler, trainer.compile_options(settings), train=training)

    share = (1 - _COMPARISON_SHARE) / (len(settings.schedules) + _SCHEDULES_PER_SWEEP * len(settings.over))
    schedules_share, sweep_share = share * len(settings.schedules), share * _SCHEDULES_PER_SWEEP
    with measurement.ending_on_failure():
        measurement.measure_each(subject, settings.schedules, part_of(listener.on_progress, 0.0, schedules_share))
        if any(measured.compiled for measured in measurement.schedules):
            sweeper = Sweeper(trainer, compiler, workload, settings, knobs)
            for index, over in enumerate(settings.over):
                start = schedules_share + index * sweep_share
                _sweep(
                    measurement, sweeper, over, part_of(listener.on_progress, start, sweep_share, f"sweeping {over}")
                )
        if measurement.schedules:
            progress = part_of(listener.on_progress, 1 - _COMPARISON_SHARE, _COMPARISON_SHARE, "all schedules")
            with ExitStack() as stack:
                with trainer.snapshot(), observing(lambda _, description: progress(0.0, description)):
                    baselines = start_baselines(trainer, workload, settings, stack)
                measurement.compare(subject, progress, baselines)
    measurement.notes += _data_wait_notes([measured.result for measured in measurement.schedules])
    return measurement.to_run()


def _sweep(measurement: Measurement, sweeper: Sweeper, over: str, progress: Progress) -> None:
    earlier = measurement.sweeps
    with measurement.surviving(f"The sweep over {over}"):
        for sweep in sweeper.sweep(over, progress):
            measurement.sweeps = [*earlier, sweep]
            point = sweep.points[-1]
            if point.check and not point.check.passed:
                measurement.failures.append(f"{over} {point.value}: The numerical check failed. {point.check.message}")
            measurement.publish()


def _data_wait_notes(results: Sequence[ScheduleResult]) -> list[str]:
    waiting = [result for result in results if (result.data_wait_ms or 0) > max(0.25 * result.step_ms, 1.0)]
    if not waiting:
        return []
    worst = max(waiting, key=lambda result: result.data_wait_ms or 0)
    wait = f"{worst.data_wait_ms:.1f} ms per step under {worst.schedule}"
    return [f"Training waited for data: {wait}. Step times leave that wait out."]
