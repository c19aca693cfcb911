"""A recorded call, planned and ready to be repeated."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.compiled_step import CompiledStep
from ..compiler.compiler import Compiler
from ..device.torch_private import tree_unflatten
from ..errors import RunError
from ..recording.program import cut_at_host_calls
from ..runs.run import Check
from ..runtime.executor import Executor
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from ..tape.tape import Key, Tape, tensor_over
from .call import Call, gradient_addresses, parameters_of
from .segment_step import SegmentStep

_WORTH_SCHEDULING = 0.1  # Of the call's operations. A smaller segment runs on one lane.


@dataclass(frozen=True)
class Scheduled:
    compiler: Compiler
    compiled: CompiledStep
    executor: Executor
    check: Check
    setup_s: float


class Replay:
    def __init__(
        self,
        call: Call,
        inputs: list[Tensor],
        model: nn.Module,
        parameters: dict[str, nn.Parameter],
        settings: Settings,
    ) -> None:
        """Planning runs the tape, and then puts back all that it changed."""
        tape = call.tape
        self.inputs, self._call, self._parameters = inputs, call, parameters
        self._segments = cut_at_host_calls(tape)
        views = (*tape.outputs.values(), *(view for segment in self._segments for view in segment.gradients or ()))
        self._lasting = {
            v: tensor_over(tape.persistent[v.buffer], v) for v in views if v and v.buffer in tape.persistent
        }
        self._used = {storage.data_ptr() for storage in tape.persistent.values()}
        self.scheduled: list[Scheduled | None] = []
        with bare(tape.device), ExitStack() as stack:
            for segment in self._segments:
                step = SegmentStep(segment.tape, model, settings.precision)
                self.scheduled.append(_schedule(step, tape, settings) if segment.tape.operations else None)
                stack.enter_context(step.preserved())
                step.run()  # The next segment then finds real values to work on.

    def fits_gradients(self) -> bool:
        """A gradient that the recorded call added to must be that very one, and one that it created must be absent."""
        pairs = zip(self._call.found_gradients, gradient_addresses(self._parameters.values()), strict=True)
        return all(then == now or (then is not None and then not in self._used) for then, now in pairs)

    def __call__(self, given: Sequence[Tensor]) -> Any:
        tensors = dict(self._lasting)
        for own, tensor in zip(self.inputs, given, strict=True):
            own.copy_(tensor)
        for index, (segment, scheduled) in enumerate(zip(self._segments, self.scheduled, strict=True)):
            if scheduled:
                with bare(self._call.tape.device):
                    scheduled.executor.step()
                tensors.update((segment.provides[key], tensor) for key, tensor in scheduled.executor.outputs.items())
            if segment.gradients is not None:
                stepper = self._call.steppers[index]
                for parameter, view in zip(parameters_of(stepper), segment.gradients, strict=True):
                    parameter.grad = tensors[view] if view else None
                stepper.step()
        for own, tensor in zip(self.inputs, given, strict=True):
            if own.untyped_storage().data_ptr() in self._call.written:
                tensor.copy_(own)
        outputs = self._call.tape.outputs  # They are copied, since the next replay writes to the same memory.
        leaves = [tensors[outputs[x]].clone() if isinstance(x, Key) else x for x in self._call.returned]
        for name, parameter in self._parameters.items():
            parameter.grad = tensors[outputs[key]] if (key := Key("gradient", name)) in outputs else None
        return tree_unflatten(leaves, self._call.structure)

    def close(self) -> None:
        for scheduled in filter(None, self.scheduled):
            scheduled.executor.close()


@contextmanager
def bare(device: torch.device) -> Iterator[None]:
    """The tape already holds what autograd and autocast did."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with on_device, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _schedule(step: SegmentStep, whole: Tape, settings: Settings) -> Scheduled:
    started, compiler = time.perf_counter(), Compiler(step)
    small = len(step.record().operations) < _WORTH_SCHEDULING * len(whole.operations)
    name = BASELINE if small else settings.schedules[-1]
    compiled = compiler.compile(ScheduleSpec.parse(name), Options.of(settings, step.device))
    executor, setup_s = compiled.start(), time.perf_counter() - started
    if not (check := compiled.check(executor)).passed:
        executor.close()
        raise RunError(f"The numerical check of {name} failed. {check.message}")
    return Scheduled(compiler, compiled, executor, check, setup_s)
