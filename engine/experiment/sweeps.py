"""A sweep: check and time one schedule at several values of one setting, beside the time that a formula gives."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch

from ..analysis.step_model import Terms, batch_parallel_us, branch_parallel_us, pipelined_us, terms_from
from ..compiler.compiled_program import CompiledProgram
from ..compiler.compiler import Compiler
from ..device.hardware import using_cores
from ..measure.timing import paired_timing, time_rounds, typical_ms
from ..runs.run import Sweep, SweepPoint
from ..schedules.pipelined import DEFAULT_STAGES
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..spec.sweeps import SWEPT_SETTINGS, at_value, swept_setting, values_of
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .comparison import timed_step
from .listener import Progress

Knobs = Mapping[str, Callable[[int], Workload]]  # For each of a network's own settings, how to build it for a value.

_PROBE_FRAGMENTS = 8
_MODELLED_SETTINGS = ("fragments", "lanes", "workers", "batch")


class Sweeper:
    def __init__(
        self, trainer: Trainer, compiler: Compiler, workload: Workload, settings: Settings, knobs: Knobs
    ) -> None:
        self._trainer = trainer
        self._compiler = compiler
        self._workload = workload
        self._settings = settings
        self._knobs = knobs
        self._terms = cache(self._measure_terms)

    def sweep(self, over: str, progress: Progress) -> Iterator[Sweep]:
        """Yield the sweep so far after each value, so that one that is cut short keeps what it has measured."""
        progress(0.0, "measuring costs")
        terms = None
        if over in _MODELLED_SETTINGS and self._settings.accumulate == 1:  # The formulas know no micro-batches.
            one_core = over == "workers" and self._trainer.device.type == "cpu"
            terms = self._terms(1 if one_core else torch.get_num_threads())
        schedule = swept_setting(over).schedule
        values = values_of(self._settings, over)
        points = []
        for index, value in enumerate(values):
            progress(index / len(values), f"timing, at {value}")
            points.append(self._measure_point(schedule, over, value, terms))
            yield Sweep(over=over, schedule=schedule, points=tuple(points), terms_us=terms.named() if terms else {})

    def _measure_point(self, schedule: str, over: str, value: int, terms: Terms | None) -> SweepPoint:
        settings = at_value(self._settings, over, value)
        trainer, compiler = self._trainer, self._compiler
        if over == "batch" or over not in SWEPT_SETTINGS:
            workload = self._knobs[over](value) if over in self._knobs else self._workload
            trainer = Trainer(workload, settings, trainer.device)
            compiler = trainer.compiler()
        options = trainer.compile_options(settings)
        serial = compiler.compile(ScheduleSpec.parse(BASELINE), options)
        compiled = compiler.compile(ScheduleSpec.parse(schedule), options)
        with trainer.snapshot(), serial.start() as baseline, compiled.start() as executor:
            check = compiled.check(executor)
            works = {BASELINE: timed_step(serial.program, baseline), schedule: timed_step(compiled.program, executor)}
            rounds_ms = time_rounds(works, trainer.device)
        return SweepPoint(
            value=value,
            setup_s=compiled.compile_s,
            predicted_ms=self._predict_us(terms, over, value, compiled) / 1e3 if terms else None,
            serial_ms=typical_ms(rounds_ms[BASELINE]),
            same_maths=compiled.main.result_note is None,
            check=check,
            **dict(paired_timing(rounds_ms[schedule], rounds_ms[BASELINE])),  # type: ignore[arg-type]
        )

    def _measure_terms(self, cores: int) -> Terms | None:
        """Return the formulas' terms, from operations run alone. Nothing that a sweep measures goes into them."""
        pieces = min(_PROBE_FRAGMENTS, len(self._trainer.inputs[0]))
        if pieces < 2:
            return None
        nodes = {}
        for fragments in (1, pieces):
            options = self._trainer.compile_options(self._settings.model_copy(update={"fragments": fragments}))
            with using_cores(cores):
                nodes[fragments] = self._compiler.compile(ScheduleSpec.parse("pipelined"), options).main.nodes()
        return terms_from(nodes[1], nodes[pieces], pieces, options.lanes or DEFAULT_STAGES)

    def _predict_us(self, terms: Terms, over: str, value: int, compiled: CompiledProgram) -> float:
        lanes = compiled.main.plan.lanes
        cores = torch.get_num_threads() if self._trainer.device.type == "cpu" else 1
        if over == "workers":
            return batch_parallel_us(terms, value, cores)
        if over == "fragments":
            return pipelined_us(terms, value, min(lanes, cores))
        batch_factor = value / self._settings.batch if over == "batch" else 1.0
        return branch_parallel_us(terms, lanes, min(lanes, cores), batch_factor)
