"""A recorded call, planned and ready to be repeated."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.compiled_step import Prepared, Preparer
from ..compiler.search import Searcher
from ..device.torch_private import tree_unflatten
from ..errors import RunError
from ..measure.agreement import check_against
from ..recording.program import Segment, TapeState, cut_at_host_steps
from ..runs.run import Check
from ..runtime.buffers import tensor_over
from ..runtime.launcher import PlanExecutor, using_cores_of
from ..schedules.recipe import Options, recipe_for
from ..spec.schedules import AUTO, BASELINE
from ..spec.settings import Settings
from ..tape.tape import Tape, View
from .call import Call, gradient_addresses, parameters_of

_WORTH_SCHEDULING = 0.1  # Of the call's operations. A smaller segment runs on one lane.


@dataclass(frozen=True)
class Scheduled:
    serial: Prepared
    prepared: Prepared
    executor: PlanExecutor
    check: Check
    setup_s: float


class Replay:
    def __init__(
        self, call: Call, inputs: list[Tensor], model: nn.Module, parameters: list[nn.Parameter], settings: Settings
    ) -> None:
        """Planning runs the tape, and then puts back all that it changed."""
        tape = call.tape
        self.inputs, self._call, self._parameters = inputs, call, parameters
        self._segments = cut_at_host_steps(tape)
        self._state = TapeState([segment.tape for segment in self._segments], model)
        views = (*tape.outputs, *(view for segment in self._segments for view in segment.gradients or ()))
        self._lasting = {
            v: tensor_over(tape.persistent[v.buffer], v) for v in views if v and v.buffer in tape.persistent
        }
        self._used = {storage.data_ptr() for storage in tape.persistent.values()}
        self.scheduled: list[Scheduled | None] = []
        with self.trying_out():
            for segment in self._segments:
                self.scheduled.append(_schedule(segment, tape, model, settings) if segment.tape.operations else None)

    @contextmanager
    def trying_out(self) -> Iterator[None]:
        before = self._state.snapshot()
        try:
            with _bare(self._call.tape.device):
                yield
        finally:
            self._state.restore(before)

    def fits_gradients(self) -> bool:
        """A gradient that the recorded call added to must be that very one, and one that it created must be absent."""
        pairs = zip(self._call.found_gradients, gradient_addresses(self._parameters), strict=True)
        return all(then == now or (then is not None and then not in self._used) for then, now in pairs)

    def __call__(self, given: Sequence[Tensor]) -> Any:
        tensors: dict[View | None, Tensor | None] = {None: None}
        tensors.update(self._lasting.items())
        for own, tensor in zip(self.inputs, given, strict=True):
            own.copy_(tensor)
        for index, (segment, scheduled) in enumerate(zip(self._segments, self.scheduled, strict=True)):
            if scheduled:
                with _bare(self._call.tape.device):
                    scheduled.executor.step()
                tensors.update(zip(segment.provides, scheduled.executor.outputs(), strict=True))
            if segment.gradients is not None:
                stepper = self._call.steppers[index]
                for parameter, view in zip(parameters_of(stepper), segment.gradients, strict=True):
                    parameter.grad = tensors[view]
                stepper.step()
        for own, tensor in zip(self.inputs, given, strict=True):
            if own.untyped_storage().data_ptr() in self._call.written:
                tensor.copy_(own)
        outputs = (tensors[view] for view in self._call.tape.outputs)
        leaves = [_copy(next(outputs)) if leaf is Tensor else leaf for leaf in self._call.returned]
        for parameter, gradient in zip(self._parameters, outputs, strict=True):
            parameter.grad = gradient
        return tree_unflatten(leaves, self._call.structure)

    def close(self) -> None:
        for scheduled in filter(None, self.scheduled):
            scheduled.executor.close()


def _copy(tensor: Tensor | None) -> Tensor | None:
    """The next replay writes to the same memory."""
    return None if tensor is None else tensor.clone()


@contextmanager
def _bare(device: torch.device) -> Iterator[None]:
    """The tape already holds what autograd and autocast did."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with on_device, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _schedule(segment: Segment, whole: Tape, model: nn.Module, settings: Settings) -> Scheduled:
    """It leaves the segment run once, so that the next one finds real values to work on."""
    started, tape = time.perf_counter(), segment.tape
    state = TapeState([tape], model)
    before = state.snapshot()
    preparer, options = Preparer(lambda fragments, fused: tape, settings.precision), Options(settings, tape.device)
    name = settings.schedules[-1] if len(tape.operations) >= _WORTH_SCHEDULING * len(whole.operations) else BASELINE
    serial = preparer.follow(recipe_for(BASELINE, options))
    prepared = Searcher(preparer, options).choose() if name == AUTO else preparer.follow(recipe_for(name, options))
    executor, setup_s = prepared.start(), time.perf_counter() - started
    state.restore(before)
    with ExitStack() as stack:
        stack.enter_context(using_cores_of(executor))
        reference = stack.enter_context(closing(serial.start()))
        alone = stack.enter_context(closing(prepared.without_overlap().start())) if prepared.new_kernels else None
        check = check_against(
            state, executor, reference, "the recorded step on one lane", [()], settings.precision, alone
        )
    if not check.passed:
        executor.close()
        raise RunError(f"The numerical check of {name} failed. {check.message}")
    state.restore(before)
    executor.step()
    return Scheduled(serial, prepared, executor, check, setup_s)
