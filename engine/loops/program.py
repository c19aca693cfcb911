"""A recorded call as it is replayed: segments, which hold the optimizers that can be recorded, and host calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from torch import Tensor
from torch.optim import Optimizer

from ..capture.host_calls import Stepper, call_host
from ..capture.optimizers.recorded import RecordedUpdate
from ..capture.optimizers.support import why_host_call, with_update
from ..capture.segments import HOST_CALL, Segment, cut_at_host_calls
from ..device.torch_private import has_step_hooks
from ..runtime.executor import Executor
from ..tape.tape import Tape, View, tensor_over
from .segment_step import SegmentStep, bare


class Program:
    def __init__(
        self,
        tape: Tape,
        steppers: Sequence[Stepper],
        as_step: Callable[..., SegmentStep],
        *,
        exact: bool,
        guesses: bool,
    ) -> None:
        """With `exact`, every update keeps its bits. One that `guesses` must be able to stop before any update."""
        self.lasting = lasting_tensors(tape)
        self.left_on_host: dict[Optimizer, str] = {}  # And why.
        self._steppers: list[Stepper] = []
        updates: list[list[RecordedUpdate]] = [[]]  # By segment.
        host_calls = [operation for operation in tape.operations if operation.operator is HOST_CALL]
        for stepper, host_call in zip(steppers, host_calls, strict=True):
            if isinstance(stepper, Optimizer):
                why = "it has hooks" if has_step_hooks(stepper) else None
                why = "the step first asks a tensor whether to update" if guesses else why
                if not (why := why or why_host_call(stepper, tape, host_call, exact=exact)):
                    tape, update = with_update(tape, host_call, stepper)
                    updates[-1].append(update)
                    continue
                self.left_on_host[stepper] = why
            self._steppers.append(stepper)
            updates.append([])
        self.segments = cut_at_host_calls(tape)
        self.steps = [as_step(one.tape, updates=own) for one, own in zip(self.segments, updates, strict=True)]

    def run(
        self,
        executors: Sequence[Executor | None],
        look: Callable[[Mapping[View, Tensor]], object],
        passed_over: tuple[type, ...] = (),
        *,
        loaded: bool = False,
    ) -> dict[View, Tensor]:
        """Gives each output, as the call's tape knows it. `look` comes before the first host call.

        With `loaded`, the first segment's first update has its settings already.
        """
        tensors = dict(self.lasting)
        for index, (segment, executor) in enumerate(zip(self.segments, executors, strict=True)):
            if executor:
                tensors.update(self._run_segment(segment, executor, self.steps[index].updates, loaded and not index))
            if not index:
                look(tensors)
            if segment.gradients is not None and not isinstance(self._steppers[index], passed_over):
                given = [tensors[view] if view else None for view in segment.gradients]
                call_host(self._steppers[index], segment.gradient_names, given)
        return tensors

    @staticmethod
    def _run_segment(
        segment: Segment, executor: Executor, updates: Sequence[RecordedUpdate], loaded: bool
    ) -> dict[View, Tensor]:
        """An optimizer may step twice, so each update counts before the next loads. The last one can wait."""
        for update in updates:
            if not (loaded and update is updates[0]):
                update.load()
            if update is not updates[-1]:
                update.count()
        with bare(device) if (device := segment.tape.device).type == "cpu" else nullcontext():  # A graph heeds no mode.
            outputs = executor.run()
        if updates:
            updates[-1].count()
        return {segment.provides[key]: tensor for key, tensor in outputs.items()}


def lasting_tensors(tape: Tape) -> dict[View, Tensor]:
    """Those of a call's outputs, and of the gradients that its host calls see, that no segment makes."""
    seen = (view for operation in tape.operations if operation.operator is HOST_CALL for view in operation.views())
    views = (*tape.outputs.values(), *seen)
    return {view: tensor_over(tape.persistent[view.buffer], view) for view in views if view.buffer in tape.persistent}
