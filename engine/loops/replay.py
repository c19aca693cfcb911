"""A recorded call, checked against a real one, planned, and ready to be repeated."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler
from ..device import ranks
from ..errors import Blocker, RunError, UnreplayableError
from ..recording.peeks import answer_from
from ..recording.program import cut_at_host_calls
from ..runs.run import Check
from ..runtime.executor import Executor
from ..runtime.launcher import start_executor
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..tape.tape import Key, tensor_over
from .answers import Rollback
from .arguments import Arguments
from .call import Call, load_inputs, write_back
from .case import Case
from .data_parallel import Muting, unmuted
from .host_calls import call_host
from .observation import REFERENCE, Observation
from .segment_step import SegmentStep

_WORTH_SCHEDULING = 0.1  # Of the call's operations. A smaller segment runs on one lane.


class WrongGuess(Exception):
    """A tensor gave Python another answer in mid-step than when the step was recorded."""


@dataclass(frozen=True)
class Scheduled:
    compiler: Compiler
    compiled: CompiledStep
    executor: Executor
    setup_s: float


class Replay:
    """It is made from a case's first recording. The next real call fills `observation`, and then `start` may follow."""

    check: Check
    doubt = 0  # By how many its wrong guesses have lately outnumbered its right ones.

    def __init__(self, case: Case, call: Call, settings: Settings) -> None:
        muting = Muting(call.tape)
        tape, guesses = muting.tape, {Key("result", f"answer {n}"): view for n, view in enumerate(call.answers.guesses)}
        self.case, self.call, self.settings = case, call, settings
        self.scheduled: list[Scheduled | None] = []
        self._segments = cut_at_host_calls(replace(tape, outputs={**tape.outputs, **guesses}))
        state = [
            x for one in case.optimizers for held in (*one.state.values(), *one.param_groups) for x in held.values()
        ]
        by_host = [*case.parameters.values(), *(x for x in state if isinstance(x, Tensor))]
        whole, *self._steps = (
            SegmentStep(one, case.model, settings.precision, by_host)
            for one in (tape, *(s.tape for s in self._segments))
        )
        self.observation: Observation | None = Observation(whole, self._segments, muting)
        views = (
            *tape.outputs.values(),
            *guesses.values(),
            *(view for segment in self._segments for view in segment.gradients or ()),
        )
        self._lasting = {
            v: tensor_over(tape.persistent[v.buffer], v) for v in views if v and v.buffer in tape.persistent
        }
        self._rollback = Rollback(self._segments[0].tape) if guesses else None
        self._writes_inputs = any(own.untyped_storage().data_ptr() in call.written for own in case.inputs)
        self._gradients = [(p, tape.outputs.get(Key("gradient", name))) for name, p in case.parameters.items()]

    def start(self, pool: Any) -> None:
        """Planning and checking run the tapes, and then put back all that they changed. `pool` is for CUDA graphs."""
        observation, self.observation = self.observation, None  # It holds copies of the weights.
        assert observation
        with bare(self.case.device), ranks.alone(), ExitStack() as stack:
            recorded = observation.check(lambda index: self._steps[index].run(), self._lasting)
            if not recorded.passed:
                cause = "it does something that the recording cannot see, such as an extension that uses data_ptr()"
                raise UnreplayableError([Blocker(f"{cause}. {recorded.message.rstrip('.')}")])
            stack.push(lambda failure, *_: self.close() if failure else None)
            for step in self._steps:
                self.scheduled.append(self._schedule(step, pool) if step.record().operations else None)
                stack.enter_context(step.preserved())
                step.run()  # The next segment then finds real values to work on.
            executors = [one.executor if one else None for one in self.scheduled]
            self.check = observation.check(lambda index: executors[index].run(), self._lasting)  # type: ignore[union-attr]
        self._unmute(pool)
        observation.muting.forget()
        if not self.check.passed:  # Each schedule has passed its own check, which allows for its kernels' rounding.
            message = f"It agrees with its recording, which agrees with {REFERENCE}, each within rounding."
            self.check = recorded.model_copy(update={"bit_identical": False, "message": message})

    def fits(self, arguments: Arguments) -> bool:
        return not (self._writes_inputs and arguments.overlap()) and self.call.fits(self.case, arguments)

    def __call__(self, arguments: Arguments) -> object:
        """Raises WrongGuess, with nothing changed, if the step would have gone another way."""
        tensors, call = dict(self._lasting), self.call
        load_inputs(self.case, arguments)
        call.bring_gradients_home()
        if self._rollback:
            self._rollback.save()
        for index, (segment, scheduled) in enumerate(zip(self._segments, self.scheduled, strict=True)):
            if scheduled:
                with bare(self.case.device):
                    tensors.update((segment.provides[key], tensor) for key, tensor in scheduled.executor.run().items())
            guesses = call.answers.guesses.items() if index == 0 else ()
            if self._rollback and any(answer_from(tensors[view].item()) != answer for view, answer in guesses):
                self._rollback.put_back()
                raise WrongGuess
            if segment.gradients is not None:
                given = [tensors[view] if view else None for view in segment.gradients]
                call_host(call.steppers[index], segment.gradient_names, given)
        if self._writes_inputs:
            write_back(self.case, call, arguments)
        for tensor, view in self._gradients:
            tensor.grad = tensors[view] if view else None
        return call.effects.apply(arguments, lambda key: tensors[call.tape.outputs[key]])

    def close(self) -> None:
        for scheduled in filter(None, self.scheduled):
            scheduled.executor.close()

    def _unmute(self, pool: Any) -> None:
        """Starting an executor sends nothing: a CUDA graph only captures its collectives."""
        for index, one in enumerate(self.scheduled):
            if one and (tape := unmuted(one.compiled.tape)).operations != one.compiled.tape.operations:
                with bare(self.case.device):
                    executor = start_executor(tape, one.compiled.graph, one.compiled.plan, pool=pool)
                one.executor.close()
                self.scheduled[index] = replace(one, executor=executor)

    def _schedule(self, step: SegmentStep, pool: Any) -> Scheduled:
        started, compiler = time.perf_counter(), Compiler(step)
        small = len(step.record().operations) < _WORTH_SCHEDULING * len(self.call.tape.operations)
        name = BASELINE if small else self.settings.schedules[-1]
        compiled = compiler.compile(ScheduleSpec.parse(name), Options.of(self.settings, step.device))
        executor, setup_s = (
            start_executor(compiled.tape, compiled.graph, compiled.plan, pool=pool),
            time.perf_counter() - started,
        )
        if not (check := compiled.check(executor)).passed:
            executor.close()
            raise RunError(f"The numerical check of {name} failed. {check.message}")
        return Scheduled(compiler, compiled, executor, setup_s)


@contextmanager
def bare(device: torch.device) -> Iterator[None]:
    """The tape already holds what autocast did. Gradients stay on: without them, a CPU's LSTM keeps no workspace."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with on_device, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield
