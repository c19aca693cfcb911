"""Captures a module from real calls, as `Capturer` does a step, with one more call after the trace.

traced     shows which code runs, and so what to guard
reviewed   runs on the script's own tensors, and shows whether one autograd node can stand in for it
recorded   gives the tape, once its backward pass has come
observed   is recorded again, and a replay of the tape must give its results

Batches often vary in length, so these calls need not have the same shapes, provided that they run the same kernels.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from ...errors import GraphBreak
from ...runs.run import Check
from ..arguments import Arguments, tensor_entries, without_sizes
from ..capturer import BEING_CAPTURED, CaptureCandidate, CapturedCall, Capturer, Conclusion, EagerCall, ObservedCall
from ..guards.code_tracer import CodeTracer
from ..likeness import calls_are_alike
from ..recorded_call import RecordedCall
from ..recorder import own_failure
from ..results import objects_in
from ..specialization import Modes, Specialization
from ..step_function import StepFunction
from .autocast_region import AutocastRegion, is_caching_casts
from .autograd_graph import InnerGraph
from .forward import WatchedForward, sources_of
from .hook_order import HookOrder
from .masks import MaskHistory
from .recorded_passes import NEW_CODE, RecordedPasses
from .recording import PassRecording, static_inputs_of

_MAX_TRACES_IN_A_ROW = 6
_MAX_SHAPE_CHANGES = 8  # Within one capture.
_FAILED_AUDIT = "an audit found that it no longer does what was recorded, so its latest replays may have been wrong"


@dataclass(frozen=True)
class RecordingListener:
    """Learns what a call's backward pass shows, long after the forward pass has returned."""

    on_progress: Callable[[EagerCall], None]
    on_irregular: Callable[[GraphBreak], None]
    around_backward: Callable[[], AbstractContextManager[object]]
    watch_backward: Callable[[list[Tensor], InnerGraph], None]  # For a call that stores tensors besides returning some.


def keeps_changing(reason: str) -> GraphBreak:
    """Return the graph break for a guard that fails in every call. `reason` names what changes."""
    return GraphBreak(f"{reason} from call to call. Keep it in a tensor, and update that in place, as copy_() does")


class PassCapturer(Capturer):
    def __init__(self, step: StepFunction) -> None:
        super().__init__(step)
        self.listener: RecordingListener | None = None  # Set it before each call.
        self.unfinished_recordings = 0  # Those in a row whose backward pass never came.
        self.region = AutocastRegion()
        self._is_unfinished = False
        self._reviewed: WeakSet[CodeTracer] = WeakSet()
        self._hook_orders: WeakKeyDictionary[CodeTracer, HookOrder] = WeakKeyDictionary()  # Of the reviewed calls.
        self._latest_order = HookOrder(())
        self._masks = MaskHistory()
        self._shape_changes: WeakKeyDictionary[CodeTracer, int] = WeakKeyDictionary()
        self._recording: Callable[[], PassRecording | None] = lambda: None
        self._interrupted: CaptureCandidate | None = None  # What to go on with if that recording never ends.
        self._traced_shapes: deque[object] = deque(maxlen=_MAX_TRACES_IN_A_ROW)

    def is_capturing(self, arguments: Arguments, *, has_replays: bool) -> bool:
        return super().is_capturing(arguments, has_replays=has_replays) or bool(self._find_other_shapes(arguments))

    def call(self, arguments: Arguments, captured: Sequence[CapturedCall] = ()) -> EagerCall:
        modes = self.read_modes()
        is_known = self._find_candidate(arguments, modes) or self._find_relative(arguments, modes, captured)
        candidate = None if is_known else self._find_other_shapes(arguments)
        if candidate is None:
            return super().call(arguments, captured)
        self._candidates.remove(candidate)
        began = candidate.specialization
        self._shape_changes[began.tracer] = self._shape_changes.get(began.tracer, 0) + 1
        specialization = replace(began.copy(), inputs=[], signature=arguments.signature(began.used_names))
        if candidate.recorded is None:
            return self._record(specialization, arguments, may_refuse=not captured)
        return self._observe_other_shapes(candidate.recorded, specialization, arguments)

    def fails_only_guards(self, arguments: Arguments) -> bool:
        """Return whether captures of calls with this input signature have begun, and none of their guards hold."""
        modes = self.read_modes()
        matching = [specialization for specialization in self._known(()) if specialization.matches(arguments, modes)]
        return bool(matching) and not any(specialization.guards.hold() for specialization in matching)

    def awaits_backward(self) -> bool:
        """Return whether a recorded forward pass may still get its backward pass, or hooks have yet to run."""
        recording = self._recording()
        if (recording and recording.is_wanted) or self._latest_order.is_awaited:
            return True
        self._latest_order.finish()
        if self._is_unfinished:
            self._is_unfinished = False
            self.unfinished_recordings += 1
        if self._interrupted:
            self._candidates.append(self._interrupted)
            self._interrupted = None
        return False

    def stop_waiting(self) -> None:
        if recording := self._recording():
            recording.is_wanted = False

    def audit(self, recorded: RecordedPasses, arguments: Arguments) -> Any:
        """Run the call for real, and return its result. If it differs from the recording, that is a graph break."""

        def conclude(call: RecordedCall, _recording_s: float) -> EagerCall:
            causes = [item.cause for item in call.graph_breaks]
            if isinstance(call.observation, Check) and not call.observation.passed:
                causes.append(call.observation.message.rstrip("."))
            is_same_path = not call.tape.operations or call.reads.values == recorded.reads.values
            graph_breaks = [GraphBreak(f"{_FAILED_AUDIT}: {cause}") for cause in causes if is_same_path]
            return EagerCall(None, BEING_CAPTURED, graph_breaks)

        return self._record_passes(recorded.specialization, arguments, conclude, recorded, checks=True)

    def forget_candidates(self) -> None:
        super().forget_candidates()
        self.stop_waiting()
        self._latest_order.finish()
        self._interrupted = None

    def _find_other_shapes(self, arguments: Arguments) -> CaptureCandidate | None:
        """Return a capture that has begun, and that this call would continue but for its shapes."""
        modes = self.read_modes()
        for candidate in reversed(self._candidates):
            began = candidate.specialization
            signature = arguments.signature(began.used_names)
            if (
                self._shape_changes.get(began.tracer, 0) < _MAX_SHAPE_CHANGES
                and began.modes == modes
                and tensor_entries(began.signature) != tensor_entries(signature)
                and without_sizes(began.signature) == without_sizes(signature)
                and began.guards.hold()
            ):
                return candidate
        return None

    def _observe_other_shapes(
        self, first: RecordedCall, specialization: Specialization, arguments: Arguments
    ) -> EagerCall:
        example, batch = self._example_of(specialization, arguments)

        def conclude(second: RecordedCall, recording_s: float) -> EagerCall:
            self._note_code_size(specialization)
            if second.graph_breaks:
                return EagerCall(None, BEING_CAPTURED, second.graph_breaks)
            if not calls_are_alike(first, second):
                self._candidates.append(CaptureCandidate(specialization, second))
                return EagerCall(None, BEING_CAPTURED)
            assert second.observation
            observed = ObservedCall(second, second.observation, example, batch, recording_s)
            return EagerCall(None, BEING_CAPTURED, observed=observed)

        self._interrupted = CaptureCandidate(first.specialization, first, was_restarted=True)
        return EagerCall(self._record_passes(specialization, arguments, conclude, None, checks=True), BEING_CAPTURED)

    def _trace(self, arguments: Arguments, modes: Modes, reason: str) -> EagerCall:
        self._traced_shapes.append(arguments.shapes)
        if self._traced_shapes.count(arguments.shapes) == _MAX_TRACES_IN_A_ROW:
            self._traced_shapes.clear()
            return EagerCall(self.step.function(*arguments.args, **arguments.kwargs), reason, [keeps_changing(reason)])
        return super()._trace(arguments, modes, reason)

    def _record(self, specialization: Specialization, arguments: Arguments, *, may_refuse: bool) -> EagerCall:
        # The quick check passes for a new CPU storage at an old one's address, and the module must not get the blame.
        if changed := next(specialization.guards.changed(), None):
            return self._trace(arguments, specialization.modes, f"'{changed.label}' changes")
        self._traced_shapes.clear()
        if specialization.tracer in self._reviewed:
            return super()._record(specialization, arguments, may_refuse=may_refuse)
        stored_count = len(specialization.stored)
        watched = WatchedForward(specialization, arguments, arguments)
        with specialization.guards.watching_iterators() as advanced_iterators:
            result = self.step.function(*arguments.args, **arguments.kwargs)
        try:
            graph_breaks = []
            if self.region.is_shared and is_caching_casts(specialization.device):
                graph_breaks += watched.find_shared_casts(result, self.region)
            outcome = watched.finish(result, advanced_iterators)
            graph_breaks += outcome.graph_breaks
            if self.listener and specialization.stored and not graph_breaks:
                self.listener.watch_backward([outcome.made[key] for key in outcome.differentiable], outcome.graph)
            if specialization.steppers:
                graph_breaks.append(GraphBreak("it steps an optimizer or a scheduler"))
            if len(specialization.stored) > stored_count:
                specialization.rebuild_guards(arguments, own_objects=list(objects_in(result)))
        except Exception as error:  # noqa: BLE001 - it becomes a graph break.
            graph_breaks = [own_failure(error)]
        if not graph_breaks:
            self._reviewed.add(specialization.tracer)
            self._latest_order = HookOrder(sources_of(specialization, arguments.tensors))
            self._hook_orders[specialization.tracer] = self._latest_order
            self._candidates.append(CaptureCandidate(specialization))
        return EagerCall(result, BEING_CAPTURED, graph_breaks)

    def _take_recorded(
        self,
        specialization: Specialization,
        arguments: Arguments,
        conclude: Conclusion,
        earlier: RecordedCall | None = None,
    ) -> EagerCall:
        assert earlier is None or isinstance(earlier, RecordedPasses)
        if specialization.may_hide_writes:  # A further shape starts afresh instead.
            self._interrupted = CaptureCandidate(specialization, earlier, was_restarted=True)
        result = self._record_passes(specialization, arguments, conclude, earlier, checks=earlier is not None)
        return EagerCall(result, BEING_CAPTURED)

    def _record_passes(
        self,
        specialization: Specialization,
        arguments: Arguments,
        conclude: Conclusion,
        earlier: RecordedPasses | None,
        *,
        checks: bool,
    ) -> Any:
        listener, shapes = self.listener, arguments.shapes
        assert listener

        def on_done(call: RecordedCall, recording_s: float) -> None:
            interrupted, self._interrupted, self._is_unfinished = self._interrupted, None, False
            self.unfinished_recordings = 0
            if isinstance(call, RecordedPasses) and (varying := self._masks.graph_breaks(shapes, call.mask_counts)):
                listener.on_progress(EagerCall(None, BEING_CAPTURED, varying))
            elif interrupted and call.graph_breaks == (NEW_CODE,):  # Guard that code too, and review it.
                specialization.rebuild_guards(arguments)
                self._reviewed.discard(specialization.tracer)
                self._candidates.append(CaptureCandidate(specialization))
            else:
                listener.on_progress(conclude(call, recording_s))

        recording = PassRecording(
            specialization, arguments, earlier, on_done, listener.on_irregular, listener.around_backward, checks=checks
        )
        self._recording, self._is_unfinished = weakref.ref(recording), True
        return recording.forward(self.region, self._hook_orders[specialization.tracer].finish())

    def _example_of(self, specialization: Specialization, arguments: Arguments) -> tuple[Arguments, Sequence[Tensor]]:
        """No batch is kept on the host, since a module's tape leaves its inputs as they are."""
        return arguments.with_tensors(static_inputs_of(specialization, arguments)), ()
