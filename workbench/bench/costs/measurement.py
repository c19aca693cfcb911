"""Measures one case on the GPU, with the functions that `run` uses."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from lanework.engine.analysis.occupancy import footprint
from lanework.engine.analysis.traces.events import DeviceEvent
from lanework.engine.capture.program import Program
from lanework.engine.capture.recorder import record_once
from lanework.engine.compiler.compiled_program import ProgramExecutor
from lanework.engine.device.hardware import describe_device, peak_memory_mib, reset_memory_peak
from lanework.engine.device.torch_private import spin
from lanework.engine.errors import UnavailableError
from lanework.engine.experiment.comparison import timed_step
from lanework.engine.measure.costs import GpuReservation, measure_costs_us
from lanework.engine.measure.cuda_timeline import cut_at_markers, trace_events
from lanework.engine.measure.timing import time_block_ms
from lanework.engine.planning.placement import one_lane
from lanework.engine.planning.plan import Launch
from lanework.engine.prediction.signatures import OperationSignature
from lanework.engine.runtime.cuda_graph import CudaGraphExecutor
from lanework.engine.runtime.snapshot import HOST, Snapshot
from lanework.engine.schedules.recipe import Recipe, recipe_for
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import LOSS_KEY, Key, Tape, Tensors
from lanework.engine.workloads.trainer import Trainer

from .cases import CostCase
from .networks import load_benchmark_workload
from .records import TimedSchedule, TracedOperation

_LEARNING_RATE = 1e-9  # Nothing restores the weights between timings, so they must hardly move.
_BLOCK_MS = 6.0
_BLOCKS = 2
_BATCH_DIVISORS = (1, 4, 16)  # The kernels are traced at these shares of the case's batch.
_NAME_LENGTH = 48


class UnrestoredTrainer(Trainer):
    """A Trainer that saves no state. Saving it would take most of the time, and no timing depends on it."""

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        return Snapshot()

    def _take_trial_step(self) -> set[Key]:
        return set(self.run())

    def record(self, fragments: int = 1, samples: int | None = None) -> Tape:
        """Record one step on the first samples of the batch, with no guards and no check."""
        inputs = [tensor[:samples] for tensor in self.inputs]

        def step() -> Tensors:
            loss = self.train_step(*inputs, fragments=fragments)
            self.zero_grad()
            return {LOSS_KEY: loss}

        return record_once(step, self.model, inputs, self.device).tape


class CaseMeter:
    """Collects a case's measurements. They stay valid if `measure` fails part of the way."""

    def __init__(self, case: CostCase, device: torch.device, reserve_gpu: GpuReservation) -> None:
        self.input_bytes: tuple[int, ...] = ()
        self.signatures: dict[OperationSignature, int] = {}
        self.traced: list[TracedOperation] = []
        self.schedules: list[TimedSchedule] = []
        self._purpose = case.purpose
        self._settings = case.settings.model_copy(update={"lr": _LEARNING_RATE})
        self._device = device
        self._reserve_gpu = reserve_gpu

    def measure(self) -> None:
        settings = self._settings
        trainer_class = Trainer if self._purpose == "run" else UnrestoredTrainer
        trainer = trainer_class(load_benchmark_workload(settings), settings, self._device)
        self.input_bytes = tuple(tensor.nbytes for tensor in trainer.inputs)
        options = trainer.compile_options(settings)
        if self._purpose == "kernels":
            assert isinstance(trainer, UnrestoredTrainer)
            recipe = recipe_for(ScheduleSpec.parse("branch-parallel"), options)
            for samples in dict.fromkeys(max(settings.batch // divisor, 2) for divisor in _BATCH_DIVISORS):
                self._trace_kernels(_rewritten(trainer.record(samples=samples), recipe))
            return
        tapes: dict[int, Tape] = {}
        for schedule in settings.schedules:
            recipe = recipe_for(ScheduleSpec.parse(schedule), options)
            if isinstance(trainer, UnrestoredTrainer):
                if recipe.fragments not in tapes:
                    tapes[recipe.fragments] = trainer.record(recipe.fragments)
                self._time_schedule(schedule, recipe, tapes[recipe.fragments], trainer)
            else:
                program = trainer.capture(recipe.fragments).program
                (segment,) = program.segments
                self._time_schedule(schedule, recipe, segment.tape, program)

    def _time_schedule(self, schedule: str, recipe: Recipe, recorded: Tape, source: Trainer | Program) -> None:
        tape = _rewritten(recorded, recipe)
        source.load(next(source.batches()))
        costs_us = measure_costs_us(tape, self._reserve_gpu)
        graph = operation_graph(tape, costs_us)
        graph = recipe.limit(graph) if recipe.limit else graph
        plan = recipe.place(graph, switches=recipe.switches)

        reset_memory_peak(self._device)
        resting_mib = peak_memory_mib(self._device)
        with CudaGraphExecutor(tape, plan) as graph_executor:
            executor = ProgramExecutor(source, [graph_executor]) if isinstance(source, Program) else graph_executor
            source.load(next(source.batches()))
            executor.step()
            peak_mib = peak_memory_mib(self._device)
            step = timed_step(source, executor)
            count = max(math.ceil(_BLOCK_MS * 1e3 / sum(costs_us)), 2)
            with self._reserve_gpu():
                blocks_ms = tuple(time_block_ms(step, count, self._device) for _ in range(_BLOCKS))
        self.schedules.append(
            TimedSchedule(
                schedule=schedule,
                value_guards=len(source.reads.value_guards) if isinstance(source, Program) else 0,
                blocks_ms=blocks_ms,
                peak_memory_mib=peak_mib or 0.0,
                resting_memory_mib=resting_mib or 0.0,
                signatures=self._signature_indices(tape),
                costs_us=tuple(round(cost_us, 1) for cost_us in costs_us),
                order=tuple(launch.operation for launch in plan.launches),
                lanes=tuple(launch.lane for launch in plan.launches),
                waits=tuple(launch.waits for launch in plan.launches),
            )
        )

    def _trace_kernels(self, tape: Tape) -> None:
        """Profile the tape on one stream, with a marker before each operation."""
        workspaces = WorkspaceMeter(tape)

        def before_launch(launch: Launch) -> None:
            workspaces.begin(launch.operation)
            spin(1)

        with CudaGraphExecutor(tape, one_lane(operation_graph(tape)), before_launch) as executor:
            executor.step()
            groups = cut_at_markers(trace_events(partial(self._run_alone, executor.step), self._device))
        if len(groups) != len(tape.operations):
            raise UnavailableError(f"the profiler saw {len(groups)} of {len(tape.operations)} operations")
        by_signature = defaultdict(list)
        for position, signature in enumerate(self._signature_indices(tape)):
            by_signature[signature].append(position)
        for signature, positions in by_signature.items():
            workspace_bytes = workspaces.sizes_bytes.get(positions[-1], 0)
            self.traced.append(_summarize(signature, [groups[at] for at in positions], workspace_bytes, self._device))

    def _run_alone(self, step: Callable[[], None]) -> None:
        with self._reserve_gpu():
            step()
            torch.cuda.synchronize(self._device)

    def _signature_indices(self, tape: Tape) -> tuple[int, ...]:
        signatures = map(OperationSignature.of, tape.operations)
        return tuple(self.signatures.setdefault(signature, len(self.signatures)) for signature in signatures)


class WorkspaceMeter:
    """Measures the memory that each operation allocates beyond its results, while the tape is being captured."""

    def __init__(self, tape: Tape) -> None:
        self.sizes_bytes: dict[int, int] = {}
        self._tape = tape
        self._current: tuple[int, int] | None = None  # An operation, and the bytes in use with its results.

    def begin(self, operation: int) -> None:
        """End the previous operation's measurement, and begin this one's."""
        requested = torch.cuda.memory_stats_as_nested_dict(self._tape.device)["requested_bytes"]["all"]
        if self._current:
            previous, with_results = self._current
            self.sizes_bytes[previous] = max(requested["peak"] - with_results, 0)
        torch.cuda.reset_peak_memory_stats(self._tape.device)
        results = sum(self._tape.buffer_bytes[buffer] for buffer in self._tape.operations[operation].allocates)
        self._current = operation, requested["current"] + results


def _rewritten(tape: Tape, recipe: Recipe) -> Tape:
    for rewrite in recipe.rewrites:
        tape = rewrite(tape)
    return tape


def _summarize(
    signature: int, repeats: list[list[DeviceEvent]], workspace_bytes: int, device: torch.device
) -> TracedOperation:
    events = repeats[-1]
    described = describe_device(device)
    filled_us = active_us = 0.0
    for event in events:
        if usage := footprint(event.as_kernel(0.0), described):
            filled_us += event.duration_us * min(usage.waves, 1.0)
            active_us += event.duration_us * usage.active_share
    total_us = sum(event.duration_us for event in events) or 1.0
    return TracedOperation(
        signature=signature,
        repeats=len(repeats),
        names=tuple(dict.fromkeys(event.name[:_NAME_LENGTH] for event in events)),
        kernels=len(events),
        time_us=round(median(map(_busy_us, repeats)), 2),
        fill=round(filled_us / total_us, 3),
        active_sms=round(active_us / total_us, 3),
        workspace_bytes=workspace_bytes,
    )


def _busy_us(events: list[DeviceEvent]) -> float:
    """Return how long an operation's kernels take. cuDNN runs those of a recurrent layer on several streams at once."""
    span_us = max(event.end_us for event in events) - events[0].start_us if events else 0.0
    return min(sum(event.duration_us for event in events), span_us)
