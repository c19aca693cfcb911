"""A sweep: predict one schedule's step over the values of one setting, then check and time each."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache

import torch

from ..analysis.step_model import Terms, batch_parallel_us, branch_parallel_us, pipelined_us, terms_from
from ..compiler.compiled_step import Prepared
from ..compiler.compiler import prepare, why_maths_differs
from ..measure.timing import paired_timing, time_rounds, typical_ms
from ..runs.run import Sweep, SweepPoint
from ..runtime.threads import using_cores
from ..schedules.pipelined import DEFAULT_STAGES
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE
from ..spec.settings import Settings
from ..spec.sweeps import SWEPT_SETTINGS, at_value, swept_setting, values_of
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .alone import Progress, check_schedule, steady_step

Knobs = Mapping[str, Callable[[int], Workload]]  # For each of a network's own settings, how to build it anew.

_PROBE_FRAGMENTS = 8
_MODELLED = ("fragments", "lanes", "workers", "batch")


class Sweeper:
    def __init__(self, trainer: Trainer, workload: Workload, settings: Settings, knobs: Knobs) -> None:
        self._trainer, self._workload, self._settings, self._knobs = trainer, workload, settings, knobs
        self._terms = cache(self._measure_terms)

    def sweep(self, over: str, progress: Progress) -> Sweep:
        progress(0.0, "measuring costs")
        trainer, settings = self._trainer, self._settings
        one_core = over == "workers" and trainer.device.type == "cpu"
        terms = self._terms(1 if one_core else torch.get_num_threads()) if over in _MODELLED else None
        schedule, values = swept_setting(over).schedule, values_of(settings, over)
        serial = None
        points = []
        for index, value in enumerate(values):
            progress(index / len(values), f"timing, at {value}")
            changed, own = at_value(settings, over, value), trainer
            if over == "batch" or over not in SWEPT_SETTINGS:
                workload = self._knobs[over](value) if over in self._knobs else self._workload
                own, serial = Trainer(workload, changed, trainer.device), None
            serial = serial or prepare(own, BASELINE, changed)
            started = time.perf_counter()
            prepared = prepare(own, schedule, changed)
            facts = {"value": value, "setup_s": time.perf_counter() - started}
            if terms:
                facts["predicted_ms"] = _predict_us(terms, over, value, prepared, settings) / 1e3
            points.append(SweepPoint.model_validate(facts | _measure(own, serial, prepared, changed)))
            own.restore(own.start)
        return Sweep(over=over, schedule=schedule, points=tuple(points), terms_us=terms.named() if terms else {})

    def _measure_terms(self, cores: int) -> Terms | None:
        """From operations run alone. Nothing that a sweep measures goes in."""
        trainer, settings = self._trainer, self._settings
        pieces = min(_PROBE_FRAGMENTS, len(trainer.inputs[0]))
        if pieces < 2:
            return None
        with using_cores(cores):
            whole, cut = (
                prepare(trainer, "pipelined", settings.model_copy(update={"fragments": count})).nodes()
                for count in (1, pieces)
            )
        return terms_from(whole, cut, pieces, Options(settings, trainer.device).lanes or DEFAULT_STAGES)


def _predict_us(terms: Terms, over: str, value: int, prepared: Prepared, settings: Settings) -> float:
    lanes, cores = prepared.plan.lanes, torch.get_num_threads() if prepared.tape.device.type == "cpu" else 1
    if over == "workers":
        return batch_parallel_us(terms, value, cores)
    if over == "fragments":
        return pipelined_us(terms, value, min(lanes, cores))
    return branch_parallel_us(terms, lanes, min(lanes, cores), value / settings.batch if over == "batch" else 1.0)


def _measure(trainer: Trainer, serial: Prepared, prepared: Prepared, settings: Settings) -> dict[str, object]:
    with closing(serial.start()) as baseline, closing(prepared.start()) as executor:
        check = check_schedule(trainer, executor, prepared, settings)
        same_maths = why_maths_differs(trainer, prepared, settings) is None
        trainer.restore(trainer.start)
        steps = {BASELINE: steady_step(trainer, baseline), "own": steady_step(trainer, executor)}
        rounds_ms = time_rounds(steps, trainer.device, lambda done: None)
    facts = {"check": check, "same_maths": same_maths, "serial_ms": typical_ms(rounds_ms[BASELINE])}
    return facts | paired_timing(rounds_ms["own"], rounds_ms[BASELINE])
