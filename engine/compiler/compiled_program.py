"""A Program under one schedule, and the executor that runs its segments and host calls in turn."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..activity import Activity, report
from ..capture.host_calls import call_host
from ..capture.program import Program
from ..checks.verdict import chain_checks
from ..errors import RunError
from ..runs.run import Check
from ..runtime.executor import Executor, LaunchHook
from ..spec.schedules import FUSED, ScheduleSpec
from ..tape.tape import Tensors, View
from .compiled_segment import CompiledSegment


@dataclass(frozen=True)
class CompiledProgram:
    program: Program
    requested: ScheduleSpec
    segments: Sequence[CompiledSegment | None]  # None for a segment without operations.
    compile_s: float
    failed_check_remarks: tuple[str, ...] = ()  # What it gave up to pass the check, and why.

    @property
    def main(self) -> CompiledSegment:
        """The largest segment, which is the one that a Run shows."""
        segment = self.segments[self.program.main_index]
        assert segment
        return segment

    @property
    def schedule(self) -> ScheduleSpec:
        """What really runs: auto's choice, with `+fused` only if fusion succeeded."""
        spec = ScheduleSpec.parse(self.main.search.chosen) if self.main.search else self.requested
        is_fused = any(segment.is_fused for segment in self.segments if segment)
        return spec.plus(FUSED) if is_fused else spec.without(FUSED)

    def start(self, before_launch: LaunchHook | None = None, pool: Any = None) -> "ProgramExecutor":
        """Start an executor. CUDA graphs with the same `pool` share their working memory."""
        with ExitStack() as stack:
            executors = [
                stack.enter_context(part.start(before_launch, pool)) if part else None for part in self.segments
            ]
            stack.pop_all()
        return ProgramExecutor(self.program, executors)

    def on_one_lane(self) -> "CompiledProgram":
        return replace(self, segments=[segment and segment.on_one_lane() for segment in self.segments])

    def check(self, executor: "ProgramExecutor") -> Check:
        """Compare `executor`, which was started from this, with the real step. The state ends as it was."""

        def check_segment(index: int) -> Check:
            segment, segment_executor = self.segments[index], executor.executors[index]
            assert segment and segment_executor
            for update in segment.segment.updates:
                update.load()
            return segment.check(segment_executor)

        report(Activity.CHECKING, f"checking against {self.program.context.description}")
        if self.program.reads.draws:
            self.program.reads.draws.load_recorded()
        executor.outputs = {}  # Those of an earlier step would keep a released graph's memory reserved.
        # Segments that share a pool must be captured in order, or one could overwrite an earlier one's outputs.
        has_several = sum(segment is not None for segment in self.segments) > 1
        if has_several:
            executor.release_memory()
        checks = self.program.map_segments(check_segment)
        if has_several:
            executor.release_memory()
        return chain_checks(self.program.recording_check, [check for check in checks if check])

    def remarks(self) -> list[str]:
        """Return sentences that say where it is slower than it could be, and why."""
        remarks = [
            f"{type(optimizer).__name__} steps on the host, unrecorded, because {reason}."
            for optimizer, reason in self.program.unrecorded_optimizers.items()
        ]
        tapes = [segment.tape for segment in self.segments if segment]
        remarks += [f"Part of the step runs unfused: {part}." for tape in tapes for part in tape.unfused_parts]
        if self.main.search and self.main.search.memory_note:
            remarks.append(self.main.search.memory_note)
        return [*remarks, self.fallback_remark] if self.fallback_remark else remarks

    @property
    def fallback_remark(self) -> str | None:
        """Why it has less fusion or overlap than was asked for, if it has."""
        reason = self.main.fusion_note
        if reason:
            return f"Fusion is not available, so the step ran unfused: {reason}."
        return " ".join(self.failed_check_remarks) or None


class ProgramExecutor(Executor):
    def __init__(self, program: Program, executors: Sequence[Executor | None]) -> None:
        main = executors[program.main_index]
        assert main
        self.main = main
        self.executors = executors
        self.cores_per_lane = main.cores_per_lane
        self.memory_bytes = sum(executor.memory_bytes for executor in executors if executor)
        self.persistent_outputs = dict(program.persistent_outputs)
        self._program = program
        self._segment_index = 0  # How far the latest replay got.
        self._needs_host = len(executors) > 1 or bool(program.segments[0].updates or program.reads.speculations)

    @property
    def has_begun_update(self) -> bool:
        program, index = self._program, self._segment_index
        if any(segment.has_update for segment in program.segments[:index]):
            return True
        executor = self.executors[index]
        has_stepped = any(isinstance(stepper, Optimizer) for stepper in program.host_calls[:index])
        return has_stepped or bool(executor and executor.has_begun_update)

    def step(self) -> None:
        """Take a step for measurement, with all the host work of a replay but for its learning-rate schedulers."""
        reads = self._program.reads
        if reads.draws:
            reads.draws.load_recorded()  # The same numbers every time, since others may need another program.
        if reads.value_guards:
            with self.limited_to_lane_cores():
                if reads.first_failed_guard():
                    raise RunError("This batch gives Python other values than those that the replay was recorded for.")
        self.outputs: Tensors = {}
        if self._needs_host:
            self.replay(lambda outputs: [outputs[view].item() for view in reads.speculations], schedulers=False)
        else:
            self.main.step()
        self.outputs = self.main.outputs

    def replay(
        self,
        after_first_segment: Callable[[dict[View, Tensor]], object],
        *,
        schedulers: bool = True,
        first_update_loaded: bool = False,
        lending: Callable[[dict[View, Tensor]], AbstractContextManager[Mapping[View, Tensor]]] = nullcontext,
    ) -> dict[View, Tensor]:
        """Run every segment and host call. Return the outputs, by their views on the whole call's tape.

        A host call runs inside `lending`, and gets the gradients that it yields.
        """
        program = self._program
        outputs = dict(self.persistent_outputs)
        for index, piece in enumerate(program.pieces):
            self._segment_index = index
            if executor := self.executors[index]:
                results = self._run_segment(index, executor, first_update_loaded and index == 0)
                outputs.update((piece.call_views[key], tensor) for key, tensor in results.items())
            if index == 0:
                after_first_segment(outputs)
            stepper = program.host_calls[index] if index < len(program.host_calls) else None
            if stepper and (schedulers or isinstance(stepper, Optimizer)):
                with lending({view: outputs[view] for view in piece.gradients if view}) as lent:
                    tensors = [lent[view] if view else None for view in piece.gradients]
                    call_host(stepper, piece.host_setup, tensors, undo_stores=not schedulers)
        return outputs

    def release_memory(self) -> None:
        super().release_memory()
        for executor in filter(None, self.executors):
            executor.release_memory()

    @property
    def is_released(self) -> bool:
        return self.main.is_released

    def reserve_memory(self) -> None:
        for executor in filter(None, self.executors):
            executor.reserve_memory()

    def close(self) -> None:
        super().close()
        for executor in filter(None, self.executors):
            executor.close()

    def _run_segment(self, index: int, executor: Executor, first_update_loaded: bool) -> Tensors:
        updates = self._program.segments[index].updates
        # An optimizer may step twice, so each step is counted before the next is loaded. The last can wait.
        for update in updates:
            if not (first_update_loaded and update is updates[0]):
                update.load()
            if update is not updates[-1]:
                update.count()
        with self._program.running_modes():
            outputs = executor.run()
        if updates:
            updates[-1].count()
        return outputs
