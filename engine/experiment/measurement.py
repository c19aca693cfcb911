"""Compiles, checks, times and traces a step under several schedules, and builds the Run.

each schedule alone    compile ─ peak memory ─ check ─ (train) ─ NVML
all side by side       paired timing rounds ─ timelines
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch

from ..activity import Activity, observing, report
from ..compiler.compiled_program import CompiledProgram, ProgramExecutor
from ..compiler.compiler import Compiler
from ..device import ranks
from ..device.hardware import (
    describe_device,
    peak_memory_mib,
    release_cached_memory,
    reset_memory_peak,
    synchronize,
    versions,
)
from ..errors import TapeError
from ..kernels.registry import pytorch_bugs_in
from ..measure import nvml
from ..measure.peaks import measure_peaks
from ..measure.timing import time_block_ms
from ..runs.run import Check, Run, ScheduleResult, Sweep, WorkloadFacts
from ..runtime.executor import Executor
from ..runtime.processes import ProcessExecutor
from ..runtime.sm_partitions import partition_sizes
from ..runtime.step import Step, StepState
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, EAGER, ScheduleSpec
from ..spec.settings import Settings
from .comparison import Comparison, MeasuredSchedule, StartedBaseline, start_executor_for, timed_step
from .curves import explain_diverging_curves
from .failures import MEASUREMENT_ERRORS, explain
from .listener import Listener, Progress, part_of

# Trains with a checked executor, and returns the result with the losses added. The state is restored afterwards.
Train = Callable[[MeasuredSchedule, Executor, Progress], ScheduleResult]

_TIMING_SHARE = 0.6  # Of the comparison's progress. The rest is tracing.


@dataclass(frozen=True)
class Subject:
    """The step to measure."""

    state: StepState  # It covers all that any schedule changes. If it is a Step, it is also what `eager` runs.
    compiler: Compiler
    options: Options
    compiled: Mapping[str, CompiledProgram] = field(default_factory=dict)  # Schedules that need no compiling.
    train: Train | None = None


class Measurement:
    """Collects the parts of a Run. Callers may add `notes`, `failures` and `sweeps` of their own."""

    def __init__(
        self, device: torch.device, settings: Settings, workload: WorkloadFacts, listener: Listener, **run_fields: Any
    ) -> None:
        self.schedules: list[MeasuredSchedule] = []
        self.notes: list[str] = []
        self.failures: list[str] = []
        self.sweeps: list[Sweep] = []
        self._device = device
        self._settings = settings
        self._workload = workload
        self._listener = listener
        self._run_fields = run_fields
        self._created = datetime.now(UTC).replace(microsecond=0)
        self._comparison: Comparison | None = None

    def measure_each(self, subject: Subject, names: Sequence[str], progress: Progress) -> None:
        """Measure each schedule with the device to itself."""
        for index, name in enumerate(names):
            own_progress = part_of(progress, index / len(names), 1 / len(names), name)
            with self.surviving(name) as errors:
                self._measure(subject, name, own_progress)
            if errors and name == BASELINE:  # The other schedules would fail in the same way.
                if isinstance(errors[0], TapeError) and EAGER not in names and isinstance(subject.state, Step):
                    self.measure_each(subject, [EAGER], part_of(progress, index / len(names), 1 / len(names)))
                return

    def compare(
        self, subject: Subject, progress: Progress, baselines: Mapping[str, StartedBaseline] | None = None
    ) -> None:
        """Time and trace the measured schedules side by side. A failure to trace costs no timing."""
        with Comparison(subject.state, self.schedules) as comparison:
            comparison.time(baselines or {}, part_of(progress, 0.0, _TIMING_SHARE))
            self._comparison, self.schedules = comparison, comparison.schedules
            self.publish()
            if self._settings.profile:
                comparison.trace(part_of(progress, _TIMING_SHARE, 1 - _TIMING_SHARE))
                self.publish()

    @contextmanager
    def surviving(self, what: str) -> Iterator[list[BaseException]]:
        """Note a failure in the block and go on, unless it has broken the GPU or other ranks cannot know of it."""
        errors: list[BaseException] = []
        try:
            yield errors
        except MEASUREMENT_ERRORS as error:
            if isinstance(error, torch.AcceleratorError) or ranks.world_size() > 1:
                raise
            errors.append(error.with_traceback(None))
            self.failures.append(f"{what}: {explain(error)}")

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """Note a failure that ends the block. What has been measured stays."""
        try:
            yield
        except MEASUREMENT_ERRORS as error:
            self.failures.append(explain(error))

    def publish(self) -> None:
        """Give the listener the Run so far."""
        self._listener.on_partial(self.to_run().model_copy(update={"status": "incomplete"}))

    def to_run(self) -> Run:
        device = self._device
        compiled = [measured.compiled for measured in self.schedules if measured.compiled]
        disturbance = self._comparison.disturbance if self._comparison else None
        workload = self._workload
        if compiled:
            workload = workload.model_copy(update={"layers": compiled[0].program.tape.layers})
        warnings = tuple(dict.fromkeys([*self._warnings(), *filter(None, [disturbance])]))
        run = Run(
            network=self._settings.network,
            created=self._created,
            status="failed" if self.failures else "complete",
            error="\n".join(dict.fromkeys(self.failures)) or None,
            notes=tuple(dict.fromkeys([*self.notes, *self._findings(), *warnings])),
            warning_notes=warnings,
            device=describe_device(device),
            settings=self._settings,
            versions=versions(device),
            workload=workload,
            results=tuple(measured.result for measured in self.schedules),
            peers=self._comparison.baselines if self._comparison else (),
            sweeps=tuple(self.sweeps),
            peaks=measure_peaks(device, self._settings.precision) if compiled else None,  # Planning has cached them.
            ranks=ranks.world_size() if ranks.active() else None,
            disturbed=disturbance is not None,
            **self._run_fields,
        )
        return explain_diverging_curves(run)

    def _measure(self, subject: Subject, name: str, progress: Progress) -> None:
        state, device = subject.state, self._device
        compiled = subject.compiled.get(name)
        if name != EAGER and compiled is None:
            if subject.options.exclusive_device:
                release_cached_memory(device)  # Eager's cuBLAS workspace may lie in a segment that a graph will need.
            report(Activity.PLANNING, "measuring the device's peak rates")
            measure_peaks(device, state.precision)  # Planning needs them, but they are no part of a schedule's set-up.
            with observing(lambda _, description: progress(0.0, description)):
                compiled = subject.compiler.compile(ScheduleSpec.parse(name), subject.options)
        runs = compiled or state
        assert isinstance(runs, CompiledProgram | Step)
        batch_source = compiled.program if compiled else state

        report(Activity.TIMING, f"starting {name}")
        with state.snapshot() as start, ExitStack() as stack:
            if subject.options.exclusive_device:
                reset_memory_peak(device)
            started = time.perf_counter()
            executor = stack.enter_context(start_executor_for(runs))
            start_s = time.perf_counter() - started
            batch_source.load(next(batch_source.batches()))
            step_ms = time_block_ms(executor.step, 2, device)
            memory_mib = peak_memory_mib(device) if subject.options.exclusive_device else None
            start.restore()
            progress(0.15, "checking the results")
            result = self._describe(name, runs, executor, step_ms, memory_mib, start_s)
            if result.check and not result.check.passed:
                self.failures.append(f"{name}: The numerical check failed. {result.check.message}")
            if subject.train:
                result = subject.train(MeasuredSchedule(result, runs), executor, part_of(progress, 0.25, 0.6))
                start.restore()
            progress(0.9, "measuring")
            result = self._with_steady_readings(result, batch_source, executor)
        self.schedules.append(MeasuredSchedule(result, runs))
        self.publish()

    def _describe(
        self,
        name: str,
        runs: CompiledProgram | Step,
        executor: Executor,
        step_ms: float,
        memory_mib: float | None,
        start_s: float,
    ) -> ScheduleResult:
        """Check a schedule, and return its result so far. The paired rounds will replace `step_ms`."""
        timeline_note = "the run ended before it was traced" if self._settings.profile else "profiling was off"
        if isinstance(runs, Step):
            return ScheduleResult(
                schedule=name,
                step_ms=step_ms,
                peak_memory_mib=memory_mib,
                check=reference_check(runs.description),
                timeline_note=timeline_note,
            )
        assert isinstance(executor, ProgramExecutor)
        main, device = runs.main, self._device
        plan = main.plan
        return ScheduleResult(
            schedule=name,
            step_ms=step_ms,
            peak_memory_mib=memory_mib,
            setup_s=runs.compile_s + start_s,
            check=runs.check(executor),
            timeline_note=timeline_note,
            lanes=plan.lanes,
            fragments=main.fragments,
            same_maths=main.result_note is None,
            maths_note=main.result_note,
            operations=main.nodes(),
            plan=main.launches(),
            urgent_lanes=plan.urgent_lanes if device.type == "cuda" and not plan.sm_share else (),
            processes=isinstance(executor.main, ProcessExecutor),
            partition_sms=partition_sizes(device, plan.sm_share) if plan.sm_share else None,
            algorithms=main.algorithms,
            fused=main.is_fused,
            fusion_note=main.fusion_note,
            search=main.search,
        )

    def _with_steady_readings(self, result: ScheduleResult, state: StepState, executor: Executor) -> ScheduleResult:
        """Repeat the step while NVML watches."""
        report(Activity.TIMING, f"measuring {result.schedule}")
        work = timed_step(state, executor)
        step_ms = time_block_ms(work, 2, state.device)
        torch.cuda.empty_cache()  # What the check left cached is not this schedule's memory.
        readings = nvml.unavailable("profiling was off")
        if self._settings.profile:
            readings = nvml.watch(work, state.device, partial(self._listener.on_reading, result.schedule))
        synchronize(state.device)
        return result.model_copy(update={"step_ms": step_ms, "nvml": readings})

    def _findings(self) -> Iterator[str]:
        """Yield the notes that follow from the measured schedules."""
        for measured in self.schedules:
            if compiled := measured.compiled:
                yield from compiled.remarks()
                for modifier in compiled.main.idle_modifiers:
                    yield (
                        f"In {measured.result.schedule}, +{modifier} changes nothing: the operations and the plan "
                        "are the same without it."
                    )
                if compiled.program.unrecorded_optimizers:
                    yield "The timelines and plans of the replays leave out what steps on the host."
                segment_count = sum(segment is not None for segment in compiled.segments)
                if segment_count > 1:
                    yield f"Host calls divide the step into {segment_count} segments. The timelines show the largest."

    def _warnings(self) -> Iterator[str]:
        """Yield the notes that are reasons to distrust the measured schedules."""
        for measured in self.schedules:
            if measured.compiled:
                yield from (bug.note for bug in pytorch_bugs_in(measured.compiled.main.tape))
        results = [measured.result for measured in self.schedules]
        if other_programs := max((result.nvml.other_processes or 0 for result in results), default=0):
            yield f"Other programs were using this GPU ({other_programs}), which can distort every timing."


def reference_check(description: str) -> Check:
    """Return the Check of the step that the others are compared with."""
    return Check(passed=True, bit_identical=True, message=f"This is {description} itself.", reference=description)
