"""The experiment of `lanework predict`: a network and Settings in, a predicted Run out. It needs no GPU.

record without computing ─ rewrite ─ predict each operation's cost ─ plan ─ check for races ─ simulate
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime

import torch

from ..device import ranks
from ..device.hardware import versions
from ..errors import InputError
from ..runs.run import PredictionFacts, Run, ScheduleResult, Sweep, SweepPoint
from ..spec.predictable import require_predictable
from ..spec.schedules import BASELINE
from ..spec.settings import Settings
from ..spec.sweeps import SWEPT_SETTINGS, at_value, check_sweeps, swept_setting, values_of
from ..workloads.workload import Workload
from .accuracy import held_out_accuracy
from .recording import UncomputedStep, WorkloadLoader, record_without_gpu
from .reference_gpu import H200, peaks_for
from .schedules import SchedulePredictor, recipe_on_gpu

_UNFAMILIAR_NAMES_KEPT = 5


def predict_run(
    load: WorkloadLoader,
    settings: Settings,
    knobs: Mapping[str, Callable[[int], Workload]] | None = None,
    on_progress: Callable[[float, str], None] = lambda done, doing: None,
) -> Run:
    """Predict the network that `load` returns under each schedule, and over each swept setting.

    `load` is called while the GPU is emulated, so that the weights are never allocated. `knobs` builds the network for
    a value of one of its own settings. Raises InputError, or TapeError for a step that cannot be replayed.
    """
    settings, knobs = settings.checked(), knobs or {}
    require_predictable(settings)
    check_sweeps(settings, knobs)
    if ranks.active():
        raise InputError("A prediction is for one GPU. Run it without torchrun.")
    # Sweeps over these settings keep the network and the batch, and so share the run's own recording.
    shared = [over for over in settings.over if over in SWEPT_SETTINGS and over != "batch"]
    points = [at_value(settings, over, value) for over in shared for value in values_of(settings, over)]
    tasks = 1 + len(settings.schedules) + len(settings.over)

    on_progress(0.0, "recording the step")
    step = _record(load, settings, points)
    predictor = SchedulePredictor(step)
    results: list[ScheduleResult] = []
    for schedule in settings.schedules:
        on_progress((1 + len(results)) / tasks, f"predicting {schedule}")
        results.append(predictor.predict(schedule, settings))
    serial = results[settings.schedules.index(BASELINE)]

    def predict_point(over: str, value: int) -> SweepPoint:
        at_point, schedule = at_value(settings, over, value), swept_setting(over).schedule
        if over in shared:
            return _sweep_point(value, predictor.predict(schedule, at_point), serial)
        own = SchedulePredictor(_record((lambda _: knobs[over](value)) if over in knobs else load, at_point))
        return _sweep_point(value, own.predict(schedule, at_point), own.predict(BASELINE, at_point))

    sweeps = []
    for index, over in enumerate(settings.over):
        on_progress((1 + len(results) + index) / tasks, f"sweeping {over}")
        swept = tuple(predict_point(over, value) for value in values_of(settings, over))
        sweeps.append(Sweep(over=over, schedule=swept_setting(over).schedule, points=swept))

    return Run(
        network=settings.network,
        created=datetime.now(UTC).replace(microsecond=0),
        notes=(*step.notes, *_memory_notes(results)),
        warning_notes=_memory_notes(results),
        device=H200,
        settings=settings,
        versions=versions(torch.device("cpu")),
        predicted=_facts(serial, predictor.unfamiliar_us()),
        workload=step.workload,
        results=tuple(result.model_copy(update={"speedup": serial.step_ms / result.step_ms}) for result in results),
        sweeps=tuple(sweeps),
        peaks=peaks_for(settings.precision),
    )


def _record(load: WorkloadLoader, settings: Settings, others: Iterable[Settings] = ()) -> UncomputedStep:
    """Record the step for every schedule of these settings, and of the others."""
    recipes = [recipe_on_gpu(schedule, each) for each in (settings, *others) for schedule in each.schedules]
    return record_without_gpu(load, settings, {recipe.fragments for recipe in recipes})


def _sweep_point(value: int, result: ScheduleResult, serial: ScheduleResult) -> SweepPoint:
    return SweepPoint(
        value=value,
        step_ms=result.step_ms,
        serial_ms=serial.step_ms,
        speedup=serial.step_ms / result.step_ms,
        peak_memory_mib=result.peak_memory_mib,
        same_maths=result.same_maths,
        check=None,
    )


def _facts(serial: ScheduleResult, unfamiliar_us: Mapping[str, float]) -> PredictionFacts:
    costliest_first = sorted(unfamiliar_us, key=unfamiliar_us.__getitem__, reverse=True)
    accuracy = held_out_accuracy()
    return PredictionFacts(
        speedup_error=accuracy.speedup,
        step_time_error=accuracy.step_time,
        peak_memory_error=accuracy.peak_memory,
        held_out_networks=len(accuracy.held_out_networks),
        unfamiliar_share=sum(unfamiliar_us.values()) / sum(node.cost_us for node in serial.operations),
        unfamiliar_operations=tuple(costliest_first[:_UNFAMILIAR_NAMES_KEPT]),
    )


def _memory_notes(results: Iterable[ScheduleResult]) -> tuple[str, ...]:
    assert H200.memory_mib
    too_large = [result.schedule for result in results if (result.peak_memory_mib or 0) > H200.memory_mib]
    if not too_large:
        return ()
    return (
        f"Under {', '.join(too_large)}, the step is predicted to need more than an H200's "
        f"{H200.memory_mib / 1024:.0f} GiB, so it would run out of memory. Try a smaller batch, or --accumulate.",
    )
