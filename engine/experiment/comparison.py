"""All schedules side by side: the paired timing rounds, and after them the timelines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

from ..activity import Activity, report
from ..analysis.overlap import overlap_of
from ..compiler.compiled_program import CompiledProgram, ProgramExecutor
from ..device.hardware import using_cores
from ..errors import UnavailableError
from ..measure import cpu_timeline, cuda_timeline
from ..measure.costs import measure_costs_us
from ..measure.eager_timeline import eager_gpu_timeline
from ..measure.neighbours import CpuWatch
from ..measure.peaks import measure_core_scaling
from ..measure.timing import Work, paired_timing, time_rounds, typical_ms
from ..runs.run import ONE_THREAD, BaselineTiming, Kernel, ScheduleResult
from ..runtime.executor import Executor, has_room_beside
from ..runtime.processes import ProcessExecutor
from ..runtime.step import Step, StepState
from ..runtime.threads import ThreadExecutor
from ..spec.schedules import BASELINE
from .listener import Progress


class EagerExecutor(Executor):
    def __init__(self, step: Step) -> None:
        self.eager_step = step

    def step(self) -> None:
        self.outputs = {}  # Free the last gradients first, as `zero_grad` would.
        self.outputs = self.eager_step.run()


@dataclass(frozen=True)
class MeasuredSchedule:
    result: ScheduleResult
    runs: CompiledProgram | Step  # A Step runs eagerly.

    @property
    def compiled(self) -> CompiledProgram | None:
        return self.runs if isinstance(self.runs, CompiledProgram) else None


@dataclass(frozen=True)
class StartedBaseline:
    """Another way to run the step, ready to be timed. The other fields are those of its `BaselineTiming` in the Run."""

    work: Work
    peak_memory_mib: float | None = None
    setup_s: float | None = None
    layers_us: dict[str, float] = field(default_factory=dict)
    cores_worth: float | None = None


def start_executor_for(runs: CompiledProgram | Step) -> Executor:
    return runs.start() if isinstance(runs, CompiledProgram) else EagerExecutor(runs)


def timing_batches(state: StepState) -> list[Sequence[Tensor]]:
    """Return the batches that a timed step takes in turn."""
    return list(islice(state.batches(), 2))


def timed_step(state: StepState, executor: Executor, batches: Sequence[Sequence[Tensor]] = ()) -> Work:
    """Return a step as it is timed: copy a batch that is already on the device, and train on it."""
    upcoming = cycle(batches or timing_batches(state))

    def work() -> None:
        with executor.limited_to_lane_cores():
            state.load(next(upcoming))
            executor.step()

    return work


class Comparison(ExitStack):
    """Keeps an executor of each schedule running. Leaving its `with` block closes them, and restores the state.

    If they do not fit on the GPU together, each holds its memory only during its own turn.
    """

    def __init__(self, state: StepState, schedules: Sequence[MeasuredSchedule]) -> None:
        super().__init__()
        self.schedules = list(schedules)
        self.baselines: tuple[BaselineTiming, ...] = ()
        self.disturbance: str | None = None  # Set if other programs took cores that the timing needed.
        self._device = state.device
        self._start = self.enter_context(state.snapshot())
        self._serial = next((item for item in schedules if item.result.schedule == BASELINE), None)
        self._executors: dict[str, Executor] = {}
        self._started: list[Executor] = []
        self._take_turns = False  # The GPU has no room for all executors at once.
        self._batches_of = cache(timing_batches)  # Shared, since a pair for each executor can fill what room is left.
        self.callback(self._batches_of.cache_clear)

    def time(self, baselines: Mapping[str, StartedBaseline], progress: Progress) -> None:
        """Time the schedules, each also on one lane, and the baselines, in interleaved rounds."""
        report(Activity.TIMING, "timing")
        baselines = {**baselines, **self._start_one_thread_baseline()}
        works = {name: baseline.work for name, baseline in baselines.items()}
        for measured in self.schedules:
            name, state = measured.result.schedule, self._batch_source(measured)
            self._executors[name] = self._start_executor(measured.runs)
            works[name] = self._in_turn(state, self._executors[name])
            if measured.compiled and name != BASELINE:
                works[_on_one_lane(name)] = self._in_turn(state, self._start_executor(measured.compiled.on_one_lane()))
        self._start.restore()
        cpu_watch = CpuWatch()
        rounds_ms = time_rounds(works, self._device, lambda done: progress(done, "timing"))
        if self._device.type == "cpu":
            self.disturbance = cpu_watch.note(torch.get_num_threads())
        self.schedules = [self._with_timing(measured, rounds_ms) for measured in self.schedules]
        self.baselines = tuple(
            BaselineTiming(
                name=name,
                peak_memory_mib=baseline.peak_memory_mib,
                setup_s=baseline.setup_s,
                layers_us=baseline.layers_us,
                cores_worth=baseline.cores_worth,
                **dict(paired_timing(rounds_ms[name], rounds_ms.get(BASELINE))),  # type: ignore[arg-type]
            )
            for name, baseline in baselines.items()
        )

    def trace(self, progress: Progress) -> None:
        """Add each schedule's timeline. This comes after the timing, since a profiler slows later launches."""
        for index, measured in enumerate(self.schedules):
            description = f"tracing {measured.result.schedule}"
            report(Activity.TRACING, description)
            progress(index / len(self.schedules), description)
            self._start.restore()
            try:
                timeline = self._timeline(measured)
            except UnavailableError as error:
                update: dict[str, object] = {"timeline_note": str(error)}
            else:
                update = {"timeline": timeline, "timeline_note": None, "overlap_share": overlap_of(timeline).share}
                if self._serial and not measured.compiled:  # Eager runs serial's operations.
                    update |= {"operations": self._serial.result.operations, "plan": self._serial.result.plan}
            self.schedules[index] = replace(measured, result=measured.result.model_copy(update=update))

    def _start_executor(self, runs: CompiledProgram | Step) -> Executor:
        self._release_all_but(None)
        executor = self.enter_context(start_executor_for(runs))
        self._started.append(executor)
        self._take_turns = self._take_turns or not has_room_beside(self._started, self._device)
        return executor

    def _in_turn(self, state: StepState, executor: Executor) -> Work:
        """Return the executor's timed step. A timed block begins with an untimed step, in which the turn changes."""
        step = timed_step(state, executor, self._batches_of(state))

        def work() -> None:
            self._release_all_but(executor)
            step()

        return work

    def _release_all_but(self, executor: Executor | None) -> None:
        if self._take_turns:
            for other in self._started:
                if other is not executor:
                    other.release_memory()

    def _guide(self, measured: MeasuredSchedule) -> CompiledProgram | None:
        """Return the compiled program whose operations this schedule runs, if there is one."""
        return measured.compiled or (self._serial.compiled if self._serial else None)

    def _batch_source(self, measured: MeasuredSchedule) -> StepState:
        """Eager gets serial's batches, which pass its value guards, so that the two take the same path."""
        if guide := self._guide(measured):
            return guide.program
        assert isinstance(measured.runs, Step)
        return measured.runs

    def _start_one_thread_baseline(self) -> dict[str, StartedBaseline]:
        """Beside a schedule whose lanes are processes of one core each, also time serial on one core."""
        serial = self._serial.compiled if self._serial else None
        uses_processes = any(item.compiled.main.plan.processes for item in self.schedules if item.compiled)
        if not (serial and uses_processes and self._device.type == "cpu"):
            return {}
        layers_us: dict[str, float] = defaultdict(float)
        with using_cores(1):
            work = timed_step(serial.program, self.enter_context(serial.start()))
            work()  # The costs are measured on the batch that this loads.
            tape = serial.main.tape
            for operation, cost_us in zip(tape.operations, measure_costs_us(tape), strict=True):
                layers_us[operation.origin.layer] += cost_us
        cores_worth = measure_core_scaling(torch.get_num_threads())
        return {ONE_THREAD: StartedBaseline(work, layers_us=layers_us, cores_worth=cores_worth)}

    def _with_timing(self, measured: MeasuredSchedule, rounds_ms: Mapping[str, list[float]]) -> MeasuredSchedule:
        name = measured.result.schedule
        update = dict(paired_timing(rounds_ms[name], rounds_ms.get(BASELINE)))
        if one_lane_ms := rounds_ms.get(_on_one_lane(name)):
            update["one_lane_step_ms"] = typical_ms(one_lane_ms)
        if self._serial and not measured.compiled:  # Several ranks change eager's result as they change serial's.
            update |= self._serial.result.model_dump(include={"same_maths", "maths_note"})
        return replace(measured, result=measured.result.model_copy(update=update))

    def _timeline(self, measured: MeasuredSchedule) -> tuple[Kernel, ...]:
        guide = self._guide(measured)
        state = self._batch_source(measured)
        executor = self._executors[measured.result.schedule]
        self._release_all_but(executor)
        executor.reserve_memory()
        if isinstance(executor, ProgramExecutor):
            executor = executor.main
        if isinstance(executor, EagerExecutor) and self._device.type == "cpu":
            state.load(next(state.batches()))
            return cpu_timeline.eager_timeline(executor.step, state.model, guide.main.tape if guide else None)
        if guide is None:
            assert isinstance(measured.runs, Step)
            return eager_gpu_timeline(measured.runs)
        main, work = guide.main, timed_step(state, executor, self._batches_of(state))
        if isinstance(executor, ThreadExecutor | ProcessExecutor):
            return cpu_timeline.planned_timeline(work, executor, main.tape, main.graph, main.plan)
        # A replay is held back until all of it is queued. Eager really is limited by its launches, so it is not.
        hold_back_ms = 3 * measured.result.step_ms + 0.5 if measured.compiled else 0.0
        events = cuda_timeline.trace_step(work, hold_back_ms, self._device)
        self._release_all_but(None)
        expected = cuda_timeline.kernels_by_operation(main.tape, main.without_overlap().plan)
        return cuda_timeline.label_events(events, expected, main.tape, main.plan, len(state.inputs))


def _on_one_lane(schedule: str) -> str:
    return f"{schedule} on one lane"
