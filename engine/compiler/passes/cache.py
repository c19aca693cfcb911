"""The replay cache of one module, which stands in for its calls that need gradients.

call ─▶ does an entry accept it? ─ yes ─▶ replay the forward pass, and later the backward pass
                                 └ no ──▶ has this kind of call a graph break? ─ yes ─▶ leave it to the submodules
                                          is its backward pass known, and timed? ─ no ─▶ run it, and look on
                                          go on as `ReplayCache` does

A capture ends in the backward pass, but its entry is compiled at the start of the next call, when least memory is used.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...activity import logger
from ...capture.arguments import Arguments
from ...capture.capturer import BEING_CAPTURED, OTHER_VALUE, EagerCall, ObservedCall
from ...capture.passes.capturer import PassCapturer, RecordingListener, keeps_changing
from ...capture.passes.module_arguments import ModuleArguments
from ...capture.passes.recorded_passes import OTHER_BACKWARD
from ...capture.recorded_call import RecordedCall
from ...capture.recorder import own_failure
from ...capture.results import objects_in
from ...capture.segment_step import replay_modes
from ...capture.source_lines import call_stack, definition_of
from ...capture.step_function import StepFunction
from ...device.hardware import is_out_of_memory
from ...device.torch_private import is_profiling, next_autograd_number
from ...errors import GraphBreak, LaneworkError, RunError, UnreplayableError, type_and_message
from ...measure.stopwatch import Stopwatch
from ...schedules.recipe import Options
from ...spec.schedules import AUTO, ScheduleSpec
from ..cache import MAX_FAILED_SPECULATIONS, NO_MEMORY, OTHER_DRAWS, OTHER_PATH, ReplayCache
from ..cache_entry import FailedSpeculation
from .call_kind import CallKind
from .entry import PassEntry, StartedPasses
from .memory_room import MemoryRoom
from .probe import Probe
from .real_call import RealCall
from .replayed_call import ActivationMemory, ReplayedCall
from .timings import CallTimings, PassTimes

_TOO_MANY_PENDING = "too many of its calls were waiting for their backward pass"
_TOO_SMALL = "it has too few operations for a replay to be faster"
_NO_FASTER = "its replay was no faster"
_NO_ROOM = "its replay would leave the rest of the script too little GPU memory"
_STALE_CASTS = "it is called again in one autocast region after a backward pass, and may compute with old casts there"
_HIDDEN_OUTPUTS = GraphBreak(
    "no tensor with a gradient can be found in what it returns. Return such tensors in a tuple"
)
_MANY_DRAWN_PATHS = GraphBreak("its random branches, such as LayerDrop's, come in too many combinations")
_CHANGING_OPERATIONS = GraphBreak("its operations keep changing from one call to the next")
_UNMEASURED = nullcontext()

# Below both of these, the guards and the copies of a replay take as long as launching the module's own kernels.
_MIN_LAUNCHES = 10
_MIN_HOST_MS = 1.0
_MAX_ENTRIES_RESTARTED = 3
_MAX_CALLS_WAITED = 1000  # For the backward pass of a recorded call.
_MAX_PENDING_CALLS = 64
_MAX_CALLS_IN_VAIN = 30
_MAX_MISSES_IN_A_ROW = 50
_MAX_DRAWN_PATHS = 5  # With more, the layers that a branch skips are better replayed one by one.


class PassCache(ReplayCache):
    """Calling it runs the forward pass exactly once. Only the module's own errors are raised."""

    _capturer_class = PassCapturer
    _entry_class = PassEntry
    _capturer: PassCapturer

    def __init__(
        self,
        step: StepFunction,
        spec: ScheduleSpec,
        options_for: Callable[[torch.device], Options],
        *,
        name: str,
        call_submodules: Callable[..., Any],
        while_compiling: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`call_submodules` runs the module's forward pass with its submodules free to replay theirs."""
        self._real_call = RealCall(step.function)
        step = replace(step, function=self._real_call)
        super().__init__(step, spec, options_for, while_compiling=while_compiling, on_error=self._on_failure)
        assert step.model is not None
        self._module = step.model
        self.graph_breaks: list[GraphBreak] = []
        self.why_never: str | None = None  # Set once no replay of the module, or of any part of it, can pay.
        self.refusals_in_a_row = 0
        self.replays = 0
        self.miss_count = 0
        self.last_miss = ""  # The reason.
        self.setup_calls = 0
        self.setup_s = 0.0
        self.timings = CallTimings()
        self._name = name
        self._call_submodules = call_submodules
        self._must_pay = AUTO in spec
        self._memories = [ActivationMemory()]
        self._max_pending_calls = _MAX_PENDING_CALLS
        self._pool = self._memories[0]
        self._kinds: dict[Hashable, CallKind] = defaultdict(CallKind)
        self._failing = CallKind()  # What a failure to compile counts against.
        self._observed: list[tuple[CallKind, ObservedCall]] = []
        self._calls_waited = 0
        self._next_recording_call = 0
        self._room: MemoryRoom | None = None  # Set when the first capture begins.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        region = self._capturer.region
        is_later_call = region.is_still_open
        if is_later_call and self._step.exact_updates:
            self._share_casts()
            if region.may_be_stale:
                self.why_never = _STALE_CASTS
                self._note_miss(_STALE_CASTS)
                return self._step.function(*args, **kwargs)
        result = self._call(args, kwargs, may_capture=region.is_shared or not is_later_call)
        if not self.refusals_in_a_row:
            region.note()
            if region.is_shared and self.entries and region.is_still_open:  # An eager call's backward pass counts too.
                region.casts_of(self.entries[-1].specialization.shared_casts[:1])
        return result

    def _share_casts(self) -> None:
        """Start again, with recordings that leave the sums of 16-bit gradients to autograd."""
        if not self._capturer.region.is_shared:
            self._capturer.region.is_shared = True
            self._observed = []
            self.clear()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, may_capture: bool) -> Any:
        if self._observed:
            self._add_observed()
        started_s = time.perf_counter()
        kind = None
        try:
            arguments = ModuleArguments(args, kwargs, self._step.state)
            needs_gradient = (tensor.requires_grad for tensor in arguments.tensors)
            kind = self._kinds[self._module.training, len(args), *kwargs, *needs_gradient]
            entry = None if kind.is_refused else self.find_entry(arguments)
        except UnreplayableError as error:  # An argument cannot be followed.
            kind = kind or self._kinds[None]
            self._refuse(kind, *error.graph_breaks)
        except Exception as error:  # noqa: BLE001 - if a bad batch made a value guard fail, the module raises too.
            self._note_miss(f"a guard failed with {type_and_message(error)}")
            kind = None
        if kind is None:
            return self._step.function(*args, **kwargs)
        if kind.is_refused:
            self.refusals_in_a_row += 1
            return self._call_submodules(*args, **kwargs)
        self.refusals_in_a_row = 0
        self._budget.begin_call(arguments.shapes, entry.drawn_path if entry else arguments.draws.path)
        if isinstance(entry, PassEntry):
            kind.misses_in_a_row = 0
            return self._hit(entry, arguments, kind, started_s, may_audit=may_capture)
        if not may_capture:  # The recording would lack the casts.
            return self._call_eagerly(arguments, BEING_CAPTURED)
        return self._real_call.within(
            partial(self._capture_or_run, arguments, kind),
            on_failure=partial(self._on_own_failure, kind),
            instead=lambda: self._call_submodules(*args, **kwargs),
        )

    def _hit(self, entry: PassEntry, arguments: Arguments, kind: CallKind, started_s: float, *, may_audit: bool) -> Any:
        if entry is not self.entries[-1]:
            self.entries.remove(entry)
            self.entries.append(entry)
        if self._is_due_for_fusion(entry):
            self._failing = kind
            with self._setting_up():
                self._fuse(entry)
            return self._call_eagerly(arguments, "it was being fused")
        if may_audit and entry.audit_clock.is_due(len(self.entries)) and self._can_audit():
            return self._audit_passes(entry, arguments, kind)
        memory = self._free_memory(entry)
        started = memory and (entry.started.get(memory) or self._start(entry, memory, kind))
        if not (memory and started):
            return self._call_eagerly(arguments, NO_MEMORY if memory is self._pool else _TOO_MANY_PENDING)
        times = self._times_to_take(kind, arguments)
        around_backward = partial(self._measuring, "backward", times.backward if times else None)
        replayed = ReplayedCall(started, memory, partial(self._on_recomputed, kind), around_backward)
        try:
            with self._budget.replaying(), self._measuring("forward", times.forward if times else None, started_s):
                result = started.forward(arguments, self._capturer.region, replayed)
        except FailedSpeculation:
            replayed.release()  # The module runs outside this block, so that its own errors do not mention this one.
        else:
            self.replays += 1
            kind.replays += 1
            entry.replays += 1
            entry.failed_speculations = max(entry.failed_speculations - 1, 0)
            entry.audit_clock.note_replay(self.calls)
            return result
        entry.failed_speculations += 1
        if entry.failed_speculations > MAX_FAILED_SPECULATIONS:
            self._drop(entry)
        return self._call_eagerly(arguments, OTHER_VALUE)

    def _free_memory(self, entry: PassEntry) -> ActivationMemory | None:
        """Return memory that holds no call's activations, or None if too many calls hold some."""
        for memory in self._memories if entry.can_overlap_calls else self._memories[:1]:
            if memory.user() is None:
                return memory
        if len(self._memories) >= self._max_pending_calls or not entry.can_overlap_calls:
            return None
        self._memories.append(ActivationMemory())
        return self._memories[-1]

    def _start(self, entry: PassEntry, memory: ActivationMemory, kind: CallKind) -> StartedPasses | None:
        """Start an executor of the entry in this memory, if that is affordable."""
        if not self._budget.allows_capture():
            return None
        try:
            with self._setting_up(), self._budget.capturing(begins=True), replay_modes(self._capturer.device):
                entry.start(memory)
        except Exception as error:  # noqa: BLE001 - the call runs eagerly instead.
            if not is_out_of_memory(error):
                self._on_own_failure(kind, error)
        if memory is self._pool:
            self._give_up_unless_room()
        elif not self._has_room_for_real_call() and (started := entry.started.pop(memory, None)):
            started.executor.__exit__()
            self._max_pending_calls = self._memories.index(memory)
            del self._memories[self._max_pending_calls :]
        return entry.started.get(memory)

    def _times_to_take(self, kind: CallKind, arguments: Arguments) -> PassTimes | None:
        timings = self.timings
        if timings.result is not None:
            return None
        if timings.wants_replay(key := (kind, arguments.shapes)):
            return timings.replayed[key]
        if self._must_pay and timings.result and timings.result.replay_ms >= timings.result.eager_ms:
            self.why_never = _NO_FASTER
        return None

    def _measuring(
        self, phase: str, stopwatches: list[Stopwatch] | None, started_s: float | None = None
    ) -> AbstractContextManager[object]:
        """Return a context that times a replayed pass if that is wanted, and labels it for PyTorch's profiler."""
        if is_profiling():
            return torch.profiler.record_function(f"Lanework {phase}: {self._name}")
        if stopwatches is None:
            return _UNMEASURED
        stopwatches.append(Stopwatch(self._capturer.device, started_s))
        return stopwatches[-1]

    def _capture_or_run(self, arguments: Arguments, kind: CallKind) -> Any:
        self.make_room_for(arguments.args, arguments.kwargs)
        kind.note_miss(arguments.shapes, call_stack())
        if any(isinstance(entry, PassEntry) and entry.was_reseeded for entry in self.entries):
            self.clear()  # This call makes the new state, which cannot be recorded.
            return self._call_eagerly(arguments, "the script had seeded the GPU's generator")
        if self._is_waiting_for_backward(kind):
            return self._call_eagerly(arguments, BEING_CAPTURED)
        if postponement := kind.postponement(arguments.shapes, needs_times=self._must_pay):
            if postponement.is_probed:
                return self._probe(arguments, kind, postponement.reason)
            return self._call_eagerly(arguments, postponement.reason)
        if not kind.is_being_captured:
            is_small = kind.most_launches < _MIN_LAUNCHES and self.timings.eager_host_ms() < _MIN_HOST_MS
            if self._must_pay and is_small and not self.entries:
                self.why_never = _TOO_SMALL
                return self._call_eagerly(arguments, _TOO_SMALL)
            kind.is_being_captured = True
            self._room = self._room or MemoryRoom(next(self._module.parameters()).device)
            self._room.note_batch(arguments.tensors)
            if not (self.entries or self._room.could_hold_graphs()):
                self.why_never = _NO_ROOM
                return self._call_eagerly(arguments, _NO_ROOM)
        return self._capture(arguments, kind)

    def _is_waiting_for_backward(self, kind: CallKind) -> bool:
        """Return whether to record nothing now. After each recording in vain the next comes later, at another call."""
        unfinished = self._capturer.unfinished_recordings
        self._calls_waited = self._calls_waited + 1 if self._capturer.awaits_backward() else 0
        if self._calls_waited > _MAX_CALLS_WAITED:
            self._capturer.stop_waiting()
        if self._capturer.unfinished_recordings > unfinished:
            self._next_recording_call = self.calls + unfinished
            kind.has_calls_without_backward = True
        return self._calls_waited > 0 or self.calls < self._next_recording_call

    def _probe(self, arguments: Arguments, kind: CallKind, reason: str) -> Any:
        shapes, site = arguments.shapes, kind.latest_site
        times = self.timings.eager[kind, shapes] if kind.has_come_back(shapes) else PassTimes()

        def on_backward() -> None:
            kind.note_backward(site, probe.launch_count)

        self._note_miss(reason)
        self.setup_calls += 1
        probe = Probe(next(self._module.parameters()).device, times, on_backward, partial(self._refuse, kind))
        if self._step.exact_updates:
            probe.on_shared_cast = self._share_casts
        try:
            return probe.run(lambda: self._step.function(*arguments.args, **arguments.kwargs))
        finally:  # A hook that has taken its features may end every call with an exception.
            if probe.hides_outputs and kind.has_waited_for_backward:
                self._refuse(kind, _HIDDEN_OUTPUTS)

    def _capture(self, arguments: Arguments, kind: CallKind) -> Any:
        captured = [entry.captured for entry in self.entries]
        is_under_way = self._capturer.is_capturing(arguments, has_replays=bool(captured))
        kind.drawn_paths.add(arguments.draws.path)
        if len(kind.drawn_paths) > _MAX_DRAWN_PATHS and self.replays < self.miss_count:
            self._refuse(kind, _MANY_DRAWN_PATHS)
            return self._call_eagerly(arguments, OTHER_DRAWS)
        has_entry = any(entry.shapes == arguments.shapes for entry in self.entries)
        if has_entry or (not is_under_way and self._capturer.fails_only_guards(arguments)):
            kind.misses_in_a_row += 1
        if not (is_under_way or self._budget.allows_capture()):
            reason = self._capturer.why_no_match(arguments, captured) or OTHER_PATH
            if kind.misses_in_a_row > _MAX_MISSES_IN_A_ROW:
                self._refuse(kind, keeps_changing(reason))
            return self._call_eagerly(arguments, reason)
        kind.calls_in_vain += 1
        if kind.calls_in_vain > _MAX_CALLS_IN_VAIN:
            self._refuse(kind, keeps_changing(kind.latest_change) if kind.latest_change else _CHANGING_OPERATIONS)
            return self._call_eagerly(arguments, BEING_CAPTURED)
        self._listen_for(kind)
        first_number = next_autograd_number()
        with self._setting_up(), self._budget.capturing(begins=not is_under_way), self._postponing_collections():
            call = self._capturer.call(arguments, captured)
        self._budget.device = self._capturer.device
        self._note_miss(call.reason)
        if call.reason not in (BEING_CAPTURED, OTHER_VALUE, OTHER_DRAWS):
            kind.latest_change = call.reason
        self._on_progress(kind, call)
        # Only some calls of a kind may be irregular, as MAML's inner ones are. That should show before a replay.
        probe = self._untimed_probe(kind)
        probe.watch_result(call.result, first_number)
        if not (is_under_way or self.entries):  # The call was only traced, and so ran on the script's own tensors.
            outputs = (value for value in objects_in(call.result) if isinstance(value, Tensor) and value.grad_fn)
            probe.watch_contents((*arguments.tensors, *outputs))
        return call.result

    def _untimed_probe(self, kind: CallKind) -> Probe:
        return Probe(self._capturer.device, PassTimes(), lambda: None, partial(self._refuse, kind))

    def _listen_for(self, kind: CallKind) -> None:
        self._capturer.listener = RecordingListener(
            on_progress=partial(self._on_progress, kind),
            on_irregular=partial(self._refuse, kind),
            around_backward=self._recording_backward,
            watch_backward=self._untimed_probe(kind).watch,
        )

    @contextmanager
    def _recording_backward(self) -> Iterator[None]:
        with self._setting_up(), self._budget.capturing(begins=False), self._postponing_collections():
            yield

    def _on_progress(self, kind: CallKind, progress: EagerCall) -> None:
        if progress.graph_breaks:
            self._refuse(kind, *progress.graph_breaks)
        elif progress.observed:
            kind.calls_in_vain, kind.latest_change = 0, None
            self._observed.append((kind, progress.observed))

    def _add_observed(self) -> None:
        observed, self._observed = self._observed, []
        for kind, call in observed:
            self._failing = kind
            with self._setting_up(), self._budget.capturing(begins=False), self._postponing_collections():
                try:
                    if not kind.is_refused:
                        self._add_entry(call)
                except LaneworkError as error:  # The schedule does not run on this device.
                    self.why_never = str(error).rstrip(".")
                except Exception as error:  # noqa: BLE001 - the module runs eagerly instead.
                    self._on_own_failure(kind, error)
            self._give_up_unless_room()

    def _give_up_unless_room(self) -> None:
        if not self._has_room_for_real_call():
            self._stop_replays()
            self.why_never = _NO_ROOM

    def _has_room_for_real_call(self) -> bool:
        return self._room is None or self._room.fits_eager_call()

    def make_room_for_real_call(self) -> None:
        pass  # `make_room_for` has seen to it, and knows the batch.

    def make_room_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Stop the executors if an eager call with these arguments might not fit beside them."""
        if self._room and self._room.is_worth_checking and not self._pool.is_empty:
            tensors = (value for value in objects_in((args, kwargs)) if isinstance(value, Tensor))
            if not self._room.fits_eager_call(tensors):
                self._stop_replays()

    def _can_audit(self) -> bool:
        is_idle = not self._capturer.awaits_backward() and all(memory.user() is None for memory in self._memories)
        return is_idle and self._has_room_for_real_call()

    def _audit_passes(self, entry: PassEntry, arguments: Arguments, kind: CallKind) -> Any:
        """Record the call again, in case it has changed where no guard looks."""
        self._note_miss("it was being audited")
        entry.restart_audit_clock()
        self._listen_for(kind)
        with self._setting_up():
            if len(self.entries) <= _MAX_ENTRIES_RESTARTED:  # The real call then needs no memory beside theirs.
                for other in self.entries:
                    other.stop()
                torch.cuda.empty_cache()
            return self._capturer.audit(entry.call, arguments)

    def _refuse(self, kind: CallKind, *graph_breaks: GraphBreak) -> None:
        """Leave this kind of call to the submodules from now on."""
        if not kind.is_refused:
            kind.is_refused = True
            lines = definition_of(type(self._module).forward)
            located = (item if item.lines else replace(item, lines=lines) for item in graph_breaks)
            self.graph_breaks += [
                replace(item, subject=item.subject.replace("the step", "the module"))
                for item in UnreplayableError(located).graph_breaks
            ]

    def _on_own_failure(self, kind: CallKind, error: Exception) -> None:
        logger.debug("Capturing %s failed.", self._name, exc_info=error)
        self._refuse(kind, own_failure(error))

    def _on_recomputed(self, kind: CallKind, graph_break: GraphBreak) -> None:
        kind.recomputed += 1
        if not (graph_break is OTHER_BACKWARD and kind.rarely_recomputes):
            self._refuse(kind, graph_break)

    def _on_failure(self, error: RunError) -> None:
        if is_out_of_memory(error.__cause__ or error):
            self.why_never = _NO_ROOM
        elif isinstance(error, UnreplayableError):
            self._refuse(self._failing, *error.graph_breaks)
        else:
            self._refuse(self._failing, GraphBreak(str(error).rstrip(".")))

    def _note_miss(self, reason: str) -> None:
        logger.debug("Call %d of %s runs eagerly, because %s.", self.calls, self._name, reason)
        self.miss_count += 1
        self.last_miss = reason

    def _without_eager_gradients(self, call: RecordedCall) -> AbstractContextManager[dict[Tensor, Tensor]]:
        return nullcontext({})  # The script may rely on which tensors they are.

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        started_s = time.perf_counter()
        self.setup_calls += 1
        try:
            yield
        finally:
            self.setup_s += time.perf_counter() - started_s
