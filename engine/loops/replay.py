"""A recorded call, checked against a real one, planned, and ready to be repeated."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..capture.data_dependent_reads import answer_from
from ..capture.optimizers.recorded import RecordedUpdate
from ..capture.segments import cut_at_host_calls
from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler, Untimed
from ..device import ranks
from ..errors import GraphBreak, RunError, UnreplayableError
from ..runs.run import Check
from ..runtime.executor import Executor
from ..runtime.launcher import start_executor
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, FUSED, ScheduleSpec
from ..spec.settings import Settings
from ..tape.tape import Key, Tape, View
from .answers import Rollback
from .arguments import Arguments
from .call import Call, load_inputs, on_own_tensors, write_back
from .case import Case
from .data_parallel import Muting, unmuted
from .observation import Observation, by_way_of
from .program import Program, lasting_tensors
from .segment_step import SegmentStep, bare

_WORTH_SCHEDULING = 0.1  # Of the call's operations. A smaller segment runs on one lane.


class WrongGuess(Exception):
    """A tensor gave Python another answer in mid-step than when the step was recorded."""


@dataclass(frozen=True)
class Scheduled:
    compiler: Compiler
    compiled: CompiledStep
    executor: Executor
    check: Check  # Against its segment on one lane.
    setup_s: float


class Replay:
    """It is made from a case's first recording. The next real call fills `observation`, and then `start` may follow."""

    program: Program
    recorded: Check  # Of the recording against that call.
    doubt = 0  # By how many its wrong guesses have lately outnumbered its right ones.

    def __init__(self, case: Case, call: Call, settings: Settings, arguments: Arguments) -> None:
        muting = Muting(call.tape)
        guesses = {Key("result", f"answer {n}"): view for n, view in enumerate(call.answers.guesses)}
        self.case, self.call, self.settings, self.example = case, call, settings, on_own_tensors(case, arguments)
        self.scheduled: list[Scheduled | None] = []
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind := case.device.type) else None
        self._tape = replace(muting.tape, outputs={**call.tape.outputs, **guesses})
        segments = cut_at_host_calls(self._tape)
        self.observation: Observation | None = Observation(self._as_step(muting.tape), segments, muting)
        self._rollback = Rollback(segments[0].tape) if guesses else None
        self._writes_inputs = any(own.untyped_storage().data_ptr() in call.written for own in case.inputs)
        self._gradients = [(p, call.tape.outputs.get(Key("gradient", name))) for name, p in case.parameters.items()]

    @property
    def check(self) -> Check:
        return by_way_of(self.recorded, [one.check for one in self.scheduled if one])

    @property
    def schedule(self) -> str:
        every, asked = [one.compiled for one in self.scheduled if one], self.settings.schedules[-1]
        spec = ScheduleSpec.parse(next((one.search.chosen for one in every if one.search), asked))
        return str(spec.plus(FUSED) if any(one.tape.unfused for one in every) else spec.without(FUSED))

    @property
    def fusion_note(self) -> str | None:
        """Of the largest segment. Another may hold nothing to fuse."""
        every = (one.compiled for one in self.scheduled if one)
        largest = max(every, key=lambda one: len((one.tape.unfused or one.tape).operations), default=None)
        why = largest.fusion_note if largest else None
        return why and f"Fusion is not available, so the replay is unfused: {why}."

    def start(self, pool: Any, on_activity: Callable[[str], None]) -> None:
        """Planning and checking run the tapes, and then put back all that they changed. `pool` is for CUDA graphs."""
        observation, self.observation = self.observation, None  # It holds copies of the weights.
        assert observation
        muting, exact, guesses = observation.muting, not self.settings.fuse, bool(self._rollback)
        with bare(self.case.device), ranks.alone(), ExitStack() as stack:
            self.recorded = observation.check(lasting_tensors(self._tape))
            del observation
            if not self.recorded.passed:
                cause = "it does something that the recording cannot see, such as an extension that uses data_ptr()"
                raise UnreplayableError([GraphBreak(f"{cause}. {self.recorded.message.rstrip('.')}")])
            self.program = Program(self._tape, self.call.steppers, self._as_step, exact=exact, guesses=guesses)
            stack.push(lambda failure, *_: self.close() if failure else None)
            for step in self.program.steps:
                self.scheduled.append(self._schedule(step, pool, on_activity) if step.record().operations else None)
                if any(later.record().operations for later in self.program.steps[len(self.scheduled) :]):
                    stack.enter_context(step.preserved())
                    step.run()  # The next segment then finds real values to work on.
        self._unmute(pool)
        muting.forget()

    def remarks(self) -> list[str]:
        """Where it is slower than it could be, and why."""
        hosts = self.program.left_on_host.items()
        remarks = [f"{type(one).__name__} steps on the host, unrecorded, because {why}." for one, why in hosts]
        return remarks + ([self.fusion_note] if self.fusion_note else [])

    def holds(self) -> bool:
        """Is all that it took from Python as it was?"""
        return self.case.guards.hold() and all(update.fits() for step in self.program.steps for update in step.updates)

    def fits(self, arguments: Arguments) -> bool:
        """If it has value_guards, this loads the inputs and the first settings: a GPU idles from answer to launch."""
        for update in self.program.steps[0].updates[:1] if self.call.answers.value_guards else ():
            update.load()
        return not (self._writes_inputs and arguments.overlap()) and self.call.fits(self.case, arguments)

    def __call__(self, arguments: Arguments) -> object:
        """It follows `fits`. Raises WrongGuess, with nothing changed, if the step would have gone another way."""
        call, loaded = self.call, bool(self.call.answers.value_guards)
        if not loaded:
            load_inputs(self.case, arguments)
        call.bring_gradients_home()
        if self._rollback:
            self._rollback.save()
        executors = [one.executor if one else None for one in self.scheduled]
        tensors = self.program.run(executors, self._look_at_guesses, loaded=loaded)
        if self._writes_inputs:
            write_back(self.case, call, arguments)
        for tensor, view in self._gradients:
            tensor.grad = tensors[view] if view else None
        return call.effects.apply(arguments, lambda key: tensors[call.tape.outputs[key]])

    def close(self) -> None:
        for scheduled in filter(None, self.scheduled):
            scheduled.executor.close()

    def _as_step(self, tape: Tape, updates: Sequence[RecordedUpdate] = ()) -> SegmentStep:
        case = self.case
        held = (
            x for one in case.optimizers for some in (*one.state.values(), *one.param_groups) for x in some.values()
        )
        by_host = [*case.parameters.values(), *(x for x in held if isinstance(x, Tensor))]
        return SegmentStep(tape, case.model, by_host, updates, self.settings.precision)

    def _look_at_guesses(self, tensors: Mapping[View, Tensor]) -> None:
        guesses = self.call.answers.guesses.items()
        if self._rollback and any(answer_from(tensors[view].item()) != answer for view, answer in guesses):
            self._rollback.put_back()
            raise WrongGuess

    def _unmute(self, pool: Any) -> None:
        """Starting an executor sends nothing: a CUDA graph only captures its collectives."""
        for index, one in enumerate(self.scheduled):
            if one and (tape := unmuted(one.compiled.tape)).operations != one.compiled.tape.operations:
                with bare(self.case.device):
                    executor = start_executor(tape, one.compiled.graph, one.compiled.plan, pool=pool)
                one.executor.close()
                self.scheduled[index] = replace(one, executor=executor)

    def _schedule(self, step: SegmentStep, pool: Any, on_activity: Callable[[str], None]) -> Scheduled:
        started, compiler = time.perf_counter(), Compiler(step)
        small = len(step.record().operations) < _WORTH_SCHEDULING * len(self.call.tape.operations)
        name = BASELINE if small else self.settings.schedules[-1]
        for update in step.updates:  # Timing repeats one batch hundreds of times, which must not lead to NaN.
            update.load([group | {"lr": 0.0} for group in update.optimizer.param_groups])
        compiled = compiler.compile(ScheduleSpec.parse(name), Options.of(self.settings, step.device), on_activity)
        executor, setup_s = (
            start_executor(compiled.tape, compiled.graph, compiled.plan, pool=pool),
            time.perf_counter() - started,
        )
        on_activity(Untimed("checking"))
        for update in step.updates:
            update.load()
        if not (check := compiled.check(executor)).passed:
            executor.close()
            raise RunError(f"The numerical check of {name} failed. {check.message}")
        return Scheduled(compiler, compiled, executor, check, setup_s)
