"""A recorded call, checked against a real one, planned, and ready to be repeated."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler
from ..errors import Blocker, RunError, UnreplayableError
from ..recording.program import cut_at_host_calls
from ..runs.run import Check
from ..runtime.executor import Executor
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..tape.tape import Key, tensor_over
from .arguments import Arguments
from .call import Call, gradient_addresses, load_inputs, write_back
from .case import Case
from .host_calls import parameters_of
from .observation import REFERENCE, Observation
from .segment_step import SegmentStep

_WORTH_SCHEDULING = 0.1  # Of the call's operations. A smaller segment runs on one lane.


@dataclass(frozen=True)
class Scheduled:
    compiler: Compiler
    compiled: CompiledStep
    executor: Executor
    setup_s: float


class Replay:
    """It is made from a case's first recording. The next real call fills `observation`, and then `start` may follow."""

    check: Check

    def __init__(self, case: Case, call: Call, settings: Settings) -> None:
        tape = call.tape
        self.case, self.call, self.settings = case, call, settings
        self.scheduled: list[Scheduled | None] = []
        self._segments = cut_at_host_calls(tape)
        state = [
            x for one in case.optimizers for held in (*one.state.values(), *one.param_groups) for x in held.values()
        ]
        by_host = [*case.parameters.values(), *(x for x in state if isinstance(x, Tensor))]
        whole, *self._steps = (
            SegmentStep(one, case.model, settings.precision, by_host)
            for one in (tape, *(s.tape for s in self._segments))
        )
        self.observation: Observation | None = Observation(whole, self._segments)
        views = (*tape.outputs.values(), *(view for segment in self._segments for view in segment.gradients or ()))
        self._lasting = {
            v: tensor_over(tape.persistent[v.buffer], v) for v in views if v and v.buffer in tape.persistent
        }
        used = {storage.data_ptr() for storage in tape.persistent.values()}
        found = dict(zip(case.parameters.values(), call.found_gradients, strict=True))
        self._watched = [parameter for parameter, address in found.items() if address is None or address in used]
        self._wanted = tuple(found[parameter] for parameter in self._watched)
        self._writes_inputs = any(own.untyped_storage().data_ptr() in call.written for own in case.inputs)
        self._gradients = [(p, tape.outputs.get(Key("gradient", name))) for name, p in case.parameters.items()]

    def start(self) -> None:
        """Planning and checking run the tapes, and then put back all that they changed."""
        observation, self.observation = self.observation, None  # It holds copies of the weights.
        assert observation
        with bare(self.case.device), ExitStack() as stack:
            recorded = observation.check(lambda index: self._steps[index].run(), self._lasting)
            if not recorded.passed:
                cause = "it does something that the recording cannot see, such as an extension that uses data_ptr()"
                raise UnreplayableError([Blocker(f"{cause}. {recorded.message.rstrip('.')}")])
            stack.push(lambda failure, *_: self.close() if failure else None)
            for step in self._steps:
                self.scheduled.append(self._schedule(step) if step.record().operations else None)
                stack.enter_context(step.preserved())
                step.run()  # The next segment then finds real values to work on.
            executors = [one.executor if one else None for one in self.scheduled]
            self.check = observation.check(lambda index: executors[index].run(), self._lasting)  # type: ignore[union-attr]
        if not self.check.passed:  # Each schedule has passed its own check, which allows for its kernels' rounding.
            message = f"It agrees with its recording, which agrees with {REFERENCE}, each within rounding."
            self.check = recorded.model_copy(update={"bit_identical": False, "message": message})

    def fits(self, arguments: Arguments) -> bool:
        """A gradient that the recorded call added to must be that very one, and one that it created must be absent."""
        if self._writes_inputs and arguments.overlap():
            return False
        return gradient_addresses(self._watched) == self._wanted

    def __call__(self, arguments: Arguments) -> object:
        tensors, call = dict(self._lasting), self.call
        load_inputs(self.case, arguments)
        for index, (segment, scheduled) in enumerate(zip(self._segments, self.scheduled, strict=True)):
            if scheduled:
                with bare(self.case.device):
                    tensors.update((segment.provides[key], tensor) for key, tensor in scheduled.executor.run().items())
            if segment.gradients is not None:
                for parameter, view in zip(parameters_of(call.steppers[index]), segment.gradients, strict=True):
                    parameter.grad = tensors[view] if view else None
                call.steppers[index].step()
        if self._writes_inputs:
            write_back(self.case, call, arguments)
        for tensor, view in self._gradients:
            tensor.grad = tensors[view] if view else None
        return call.effects.apply(arguments, lambda key: tensors[call.tape.outputs[key]])

    def close(self) -> None:
        for scheduled in filter(None, self.scheduled):
            scheduled.executor.close()

    def _schedule(self, step: SegmentStep) -> Scheduled:
        started, compiler = time.perf_counter(), Compiler(step)
        small = len(step.record().operations) < _WORTH_SCHEDULING * len(self.call.tape.operations)
        name = BASELINE if small else self.settings.schedules[-1]
        compiled = compiler.compile(ScheduleSpec.parse(name), Options.of(self.settings, step.device))
        executor, setup_s = compiled.start(), time.perf_counter() - started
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
