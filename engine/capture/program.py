"""The Program: a recorded step that has been compared with a real one, in the form that the compiler takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..activity import Activity, report
from ..device.torch_private import has_step_hooks
from ..errors import GraphBreak, UnreplayableError
from ..runs.run import Check
from ..runtime.generators import GLOBAL_GENERATORS
from ..runtime.snapshot import HOST, Snapshot
from ..runtime.step import StepState
from ..tape.tape import Key, Operation, Tape, Tensors
from .collectives import collectives_on, muting
from .data_dependent_reads import ClassifiedReads
from .gradients import gradients_on_host
from .host_calls import Stepper
from .observation import Observation
from .optimizers.recorded import RecordedUpdate
from .optimizers.support import why_host_call, with_update
from .segment_step import Segment, StepContext, replay_modes
from .segments import host_calls_on, persistent_outputs, split_at_host_calls

T = TypeVar("T")


class Program(StepState):
    """Segments, with a host call after each but the last. Most programs are one segment, optimizer included."""

    def __init__(
        self,
        tape: Tape,
        steppers: Sequence[Stepper],
        reads: ClassifiedReads,
        context: StepContext,
        observation: Observation | Check,
        *,
        exact_updates: bool,
    ) -> None:
        """Check `tape` against the observed step, and put on it those of its `steppers` that can be recorded.

        Raises UnreplayableError if the replay differs from the observed step. In place of an observation, a tape may
        come with the Check that the same kernels passed on other shapes.
        """
        self.reads = reads
        self.context = context
        self.device = tape.device
        self.generators = (*tape.generators, *(reads.draws.generators if reads.draws else ()))
        self.model = context.model
        self.precision = context.precision
        self.inputs = context.inputs
        speculated = {Key("result", f"speculated value {n}"): view for n, view in enumerate(reads.speculations)}
        self.tape = replace(tape, outputs={**tape.outputs, **speculated})
        self.persistent_outputs = persistent_outputs(self.tape)
        self.host_calls: list[Stepper] = []
        self.unrecorded_optimizers: dict[Optimizer, str] = {}  # With the reason for each.

        report(Activity.CHECKING, f"checking the recording against {context.description}")
        with replay_modes(self.device), self.alone():
            if isinstance(observation, Check):
                self.recording_check = observation
            else:
                with gradients_on_host(context.parameters.values(), tape):
                    self.recording_check = observation.check(self.tape, context, reads.draws)
            if not self.recording_check.passed:
                cause = "it does something that the recording cannot see, such as an extension that uses data_ptr()"
                raise UnreplayableError([GraphBreak(f"{cause}. {self.recording_check.message.rstrip('.')}")])
            tape, updates = self._record_updates(steppers, exact_updates)
        self.pieces = split_at_host_calls(tape)
        self.segments = [Segment(piece.tape, context, own) for piece, own in zip(self.pieces, updates, strict=True)]
        # The largest segment is the one that a Run's plan and timeline show.
        self.main_index = max(range(len(self.pieces)), key=lambda index: len(self.pieces[index].tape.operations))

    @property
    def communicates(self) -> bool:
        return bool(collectives_on(self.tape))

    def alone(self) -> AbstractContextManager[None]:
        """Return a context in which the program runs without the other ranks, and sends them nothing."""
        return muting(self.tape)

    def running_modes(self) -> AbstractContextManager[None]:
        """Return the context in which an executor must run. A CUDA graph needs none, as no mode affects it."""
        return replay_modes(self.device) if self.device.type == "cpu" else nullcontext()

    def state(self) -> Tensors:
        return {
            Key(key.kind, f"{key.name} in segment {index}"): tensor
            for index, segment in enumerate(self.segments)
            for key, tensor in segment.state().items()
        }

    def batches(self) -> Iterator[Sequence[Tensor]]:
        return self.context.batches()

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        snapshot = super().snapshot(device)
        for generator in GLOBAL_GENERATORS if self.reads.draws else ():  # Another random branch may use them.
            snapshot.add_generator(generator)
        for stepper in (*self.context.optimizers, *self.host_calls):
            if isinstance(stepper, Optimizer):
                snapshot.add_optimizer(stepper)
        return snapshot

    @contextmanager
    def sharing_snapshots(self) -> Iterator[None]:
        """Save the state once for the block. Snapshots within it then share those copies."""
        with ExitStack() as stack:
            for segment in self.segments:
                stack.enter_context(segment.snapshot())
            yield

    def updates_are_valid(self) -> bool:
        """Return whether each recorded optimizer would still do what its operations do."""
        return all(update.fits() for segment in self.segments for update in segment.updates)

    def map_segments(self, function: Callable[[int], T]) -> list[T | None]:
        """Call `function` with the index of each segment that has operations. The state ends as it was.

        The earlier segments have run by then, so that each segment finds real values to work on.
        """
        results: list[T | None] = []
        with ExitStack() as stack:
            for index, segment in enumerate(self.segments):
                results.append(function(index) if segment.tape.operations else None)
                if segment.tape.operations and any(later.tape.operations for later in self.segments[index + 1 :]):
                    stack.enter_context(segment.snapshot())
                    segment.run()
        return results

    def _record_updates(self, steppers: Sequence[Stepper], exact: bool) -> tuple[Tape, list[list[RecordedUpdate]]]:
        """Replace each optimizer's marker by operations, where possible. Also return each segment's updates."""
        tape = self.tape
        updates: list[list[RecordedUpdate]] = [[]]
        for stepper, marker in zip(steppers, host_calls_on(tape), strict=True):
            if isinstance(stepper, Optimizer):
                reason = self._why_host_call(stepper, tape, marker, exact)
                if reason is None:
                    tape, update = with_update(tape, marker, stepper)
                    updates[-1].append(update)
                    continue
                self.unrecorded_optimizers[stepper] = reason
            self.host_calls.append(stepper)
            updates.append([])
        return tape, updates

    def _why_host_call(self, optimizer: Optimizer, tape: Tape, marker: Operation, exact: bool) -> str | None:
        if self.reads.speculations:  # A failed speculation must be able to stop the replay before any update.
            return "the step first reads a tensor to decide whether to update"
        if has_step_hooks(optimizer):
            return "it has hooks"
        if marker.kwargs["setup"].places:
            return "the step first changes its state in Python"
        return why_host_call(optimizer, tape, marker, exact=exact)
