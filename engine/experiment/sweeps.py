"""A sweep: predict one schedule's step over the values of one setting, then check and time each."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch

from ..analysis.step_model import Terms, batch_parallel_us, branch_parallel_us, pipelined_us, terms_from
from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler
from ..device.hardware import using_cores
from ..measure.timing import paired_timing, time_rounds, typical_ms
from ..runs.run import Sweep, SweepPoint
from ..schedules.pipelined import DEFAULT_STAGES
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..spec.sweeps import SWEPT_SETTINGS, at_value, swept_setting, values_of
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .alone import steady_work
from .listener import Progress

Knobs = Mapping[str, Callable[[int], Workload]]  # For each of a network's own settings, how to build it anew.

_PROBE_FRAGMENTS = 8
_MODELLED = ("fragments", "lanes", "workers", "batch")


class Sweeper:
    def __init__(self, compiler: Compiler, workload: Workload, settings: Settings, knobs: Knobs) -> None:
        self._compiler, self._workload, self._settings, self._knobs = compiler, workload, settings, knobs
        self._terms = cache(self._measure_terms)

    def sweep(self, over: str, progress: Progress) -> Iterator[Sweep]:
        """Gives the sweep so far after each value, so that one that is cut short keeps what it measured."""
        progress(0.0, "measuring costs")
        device, settings = self._compiler.step.device, self._settings
        one_core = over == "workers" and device.type == "cpu"
        modelled = over in _MODELLED and settings.accumulate == 1  # The formulas know no micro-batches.
        terms = self._terms(1 if one_core else torch.get_num_threads()) if modelled else None
        schedule, values = swept_setting(over).schedule, values_of(settings, over)
        points = []
        for index, value in enumerate(values):
            progress(index / len(values), f"timing, at {value}")
            changed, compiler = at_value(settings, over, value), self._compiler
            if over == "batch" or over not in SWEPT_SETTINGS:
                workload = self._knobs[over](value) if over in self._knobs else self._workload
                compiler = Compiler(Trainer(workload, changed, device))
            serial = _compile(compiler, BASELINE, changed)
            started = time.perf_counter()
            compiled = _compile(compiler, schedule, changed)
            facts = {"value": value, "setup_s": time.perf_counter() - started}
            if terms:
                facts["predicted_ms"] = _predict_us(terms, over, value, compiled, settings) / 1e3
            points.append(SweepPoint.model_validate(facts | _measure(serial, compiled)))
            yield Sweep(over=over, schedule=schedule, points=tuple(points), terms_us=terms.named() if terms else {})

    def _measure_terms(self, cores: int) -> Terms | None:
        """From operations run alone. Nothing that a sweep measures goes in."""
        step, settings = self._compiler.step, self._settings
        pieces = min(_PROBE_FRAGMENTS, len(step.inputs[0]))
        if pieces < 2:
            return None
        with using_cores(cores):
            whole, cut = (
                _compile(self._compiler, "pipelined", settings.model_copy(update={"fragments": count})).nodes()
                for count in (1, pieces)
            )
        return terms_from(whole, cut, pieces, Options.of(settings, step.device).lanes or DEFAULT_STAGES)


def _compile(compiler: Compiler, schedule: str, settings: Settings) -> CompiledStep:
    return compiler.compile(ScheduleSpec.parse(schedule), Options.of(settings, compiler.step.device))


def _predict_us(terms: Terms, over: str, value: int, compiled: CompiledStep, settings: Settings) -> float:
    lanes, cores = compiled.plan.lanes, torch.get_num_threads() if compiled.tape.device.type == "cpu" else 1
    if over == "workers":
        return batch_parallel_us(terms, value, cores)
    if over == "fragments":
        return pipelined_us(terms, value, min(lanes, cores))
    return branch_parallel_us(terms, lanes, min(lanes, cores), value / settings.batch if over == "batch" else 1.0)


def _measure(serial: CompiledStep, compiled: CompiledStep) -> dict[str, object]:
    step = compiled.step
    with step.preserved(), serial.start() as baseline, compiled.start() as executor:
        facts = {"check": compiled.check(executor), "same_maths": compiled.maths_note is None}
        works = {BASELINE: steady_work(serial.step, baseline), "own": steady_work(step, executor)}
        rounds_ms = time_rounds(works, step.device)
    return facts | {"serial_ms": typical_ms(rounds_ms[BASELINE])} | paired_timing(rounds_ms["own"], rounds_ms[BASELINE])
