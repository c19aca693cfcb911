"""The replay cache, which stands in for a step function.

call ─▶ does an entry accept it? ─ yes ─▶ replay
                                 └ no ──▶ is a capture worth it? ─ no ──▶ run the function
                                                                 └ yes ─▶ run and capture it; then compile an entry
"""

import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..activity import logger
from ..capture.arguments import Arguments
from ..capture.capturer import BEING_CAPTURED, OTHER_VALUE, Capturer, ObservedCall
from ..capture.gradients import gradients_on_host
from ..capture.recorded_call import RecordedCall, record_call
from ..capture.segment_step import replay_modes
from ..capture.specialization import OTHER_SIGNATURE
from ..capture.step_function import StepFunction
from ..device.garbage import no_collections
from ..device.hardware import has_room_for, is_out_of_memory
from ..errors import RunError, UnreplayableError, first_line, type_and_message
from ..runs.run import Check
from ..runtime.cuda_graph import GraphPool
from ..runtime.executor import MIN_RELEASED_BYTES, has_room_beside
from ..runtime.signals import run_trial
from ..schedules.recipe import Options
from ..spec.schedules import ScheduleSpec
from .audit import AuditClock
from .cache_entry import CacheEntry, FailedSpeculation
from .capture_budget import CaptureBudget
from .entry_builder import EntryBuilder

_MAX_ENTRIES = 256  # Fewer once one has run out of memory.
MAX_FAILED_SPECULATIONS = 3
_MISSES_BEFORE_WARNING = 20
# Once random branches have missed the cache so often in a row, only one call in so many draws ahead to look.
_RARE_PATHS_BEFORE_BACKOFF = 50
_BACKOFF_CALLS = 8
# Fusion saves about a third of a step, so it repays its compile time in three times as much replaying.
_REPLAY_TIME_PER_FUSION_TIME = 3
OTHER_PATH = "a value that Python reads, or the set of gradients, changes"
OTHER_DRAWS = "its random numbers took branches that are new, or too rare to repay a replay"
_HOST_CALL_DREW = (
    "In call {}, an optimizer or a scheduler drew random numbers, as it had not when the step was recorded. The replay "
    "had drawn ahead from the same generator, so the numbers came in another order. Give it its own torch.Generator."
)
NO_MEMORY = "the GPU has no room for a replay beside the eager calls"


def _raise(error: RunError) -> None:
    raise error


class ReplayCache(AbstractContextManager["ReplayCache"]):
    """Calling it takes exactly one step. Leaving its `with` block closes the executors that it started."""

    _capturer_class: type[Capturer] = Capturer
    _entry_class: type[CacheEntry] = CacheEntry

    def __init__(
        self,
        step: StepFunction,
        spec: ScheduleSpec,
        options_for: Callable[[torch.device], Options],
        *,
        audit: bool = True,
        while_compiling: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_error: Callable[[RunError], None] = _raise,
        on_warning: Callable[[str], None] = logger.info,
    ) -> None:
        """`on_error` is told of a step that cannot be replayed. If it returns, the call still gets its result."""
        self.entries: list[CacheEntry] = []  # The most recently used is last.
        self.calls = 0
        self.miss_reasons: Counter[str] = Counter()
        self._step = step
        self._capturer = self._capturer_class(step)
        self._builder = EntryBuilder(spec, options_for, self._entry_class)
        self._budget = CaptureBudget()
        self._audits = audit
        self._while_compiling = while_compiling
        self._on_error = on_error
        self._on_warning = on_warning
        self._pool = GraphPool()
        self._max_entries = _MAX_ENTRIES
        self._warned_of: set[str] = set()
        self._misses_in_a_row = 0
        self._rare_paths_in_a_row = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if self._rare_paths_in_a_row >= _RARE_PATHS_BEFORE_BACKOFF and self.calls % _BACKOFF_CALLS:
            return self._call_without_lookup(args, kwargs, OTHER_DRAWS)
        failure = None
        try:
            arguments = Arguments(args, kwargs, self._step.state)
            entry = self.find_entry(arguments)
            is_under_way = entry is None and self._capturer.is_capturing(arguments, has_replays=bool(self.entries))
        except UnreplayableError as error:  # An argument cannot be followed, which shows before the step is taken.
            self._on_error(error)
            failure = "the step cannot be replayed"
        except Exception as error:  # noqa: BLE001  If a bad batch made a value guard fail, the step will raise too.
            failure = f"a guard failed with {type_and_message(error)}"
        if failure:
            return self._call_without_lookup(args, kwargs, failure)
        self._budget.begin_call(arguments.shapes, entry.drawn_path if entry else arguments.draws.path)
        if entry is None:
            return self._miss(arguments, is_under_way=is_under_way)
        self._rare_paths_in_a_row = 0
        self.entries.remove(entry)
        self.entries.append(entry)
        if self._is_due_for_fusion(entry):
            result = self._call_eagerly(arguments, "it was being fused")  # As before every other compilation.
            self._fuse(entry)
            return result
        if self._audits and entry.audit_clock.is_due(len(self.entries)) and self._has_room_for_real_call():
            return self._audit(entry, arguments)
        if not (entry.is_ready or self._restart(entry)):
            return self._call_eagerly(arguments, NO_MEMORY)
        return self._replay(entry, arguments)

    def borrow(self, entry: CacheEntry) -> None:
        """Add an entry that was compiled and started elsewhere."""
        self._capturer.adopt(entry.specialization)
        self._budget.device = self._capturer.device
        self.entries.append(entry)

    def find_entry(self, arguments: Arguments) -> CacheEntry | None:
        same_shapes = self._entries_for(arguments.shapes)
        modes = self._capturer.read_modes() if same_shapes else ()
        for entry in reversed(same_shapes):
            if entry.accepts(arguments, modes):
                return entry
        if self.entries and not same_shapes and (draws := self.entries[-1].captured.call.reads.draws):
            draws.hold(arguments.draws)  # This tells the budget which random branches the call will probably take.
        arguments.signature(self._capturer.used_names)  # It raises for an unsupported argument.
        if logger.isEnabledFor(logging.DEBUG):
            for number, entry in enumerate(self.entries, 1):
                logger.debug("Call %d misses cache entry %d: %s.", self.calls, number, entry.why_not(arguments, modes))
        return None

    def make_room_for_real_call(self) -> None:
        """Stop the executors if an eager call would not fit beside them. They start again when they are needed."""
        if not self._has_room_for_real_call():
            self._stop_replays()
        for entry in self.entries:
            if entry.is_borrowed and entry.executor and not has_room_beside([entry.executor], self._capturer.device):
                entry.executor.release_memory()

    def clear(self) -> None:
        self._stop_replays()
        self.entries.clear()
        self._capturer.forget_candidates()

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _entries_for(self, shapes: tuple[torch.Size, ...]) -> list[CacheEntry]:
        return [entry for entry in self.entries if entry.shapes == shapes]

    def _replay(self, entry: CacheEntry, arguments: Arguments) -> Any:
        try:
            with self._budget.replaying():
                result = entry.replay(arguments)
        except FailedSpeculation:
            pass  # The function runs outside this block, so that its own errors do not mention the speculation.
        else:
            self._misses_in_a_row = 0
            entry.audit_clock.note_replay(self.calls)
            if entry.host_call_has_drawn(arguments):
                self._drop(entry)
                self._on_error(RunError(_HOST_CALL_DREW.format(self.calls)))
            return result
        # The other value may be the usual one, as it is after a GradScaler's first overflows.
        if entry.failed_speculations > MAX_FAILED_SPECULATIONS:
            self._drop(entry)
        return self._call_eagerly(arguments, OTHER_VALUE)

    def _miss(self, arguments: Arguments, *, is_under_way: bool) -> Any:
        captured = [entry.captured for entry in self.entries]
        if not (is_under_way or self._budget.allows_capture()):
            if arguments.draws.fits_none:
                self._rare_paths_in_a_row += 1
                return self._call_eagerly(arguments, OTHER_DRAWS)
            if self._budget.shapes_vary and not self._entries_for(arguments.shapes):
                return self._call_eagerly(arguments, OTHER_SIGNATURE)
            return self._call_eagerly(arguments, self._capturer.why_no_match(arguments, captured) or OTHER_PATH)
        with self._budget.capturing(begins=not is_under_way), self._postponing_collections():
            self.make_room_for_real_call()
            parameters = {item for entry in self.entries for item in entry.specialization.parameters.values()}
            self._builder.gradient_memory.take_back(parameters)
            call = self._capturer.call(arguments, captured)
            self._budget.device = self._capturer.device
            self._note_miss(call.reason)
            if call.graph_breaks:
                self._on_error(UnreplayableError(call.graph_breaks))
            elif call.observed:
                self._add_entry(call.observed)
        return call.result

    def _postponing_collections(self) -> AbstractContextManager[None]:
        """Keep the garbage collector from scanning the whole heap again and again for a further capture's objects.

        The first capture is left alone, and so is one with little memory, since garbage may hold tensors.
        """
        return no_collections if self.entries and self._has_room_for_real_call() else nullcontext()

    def _call_without_lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        self._note_miss(reason)
        self.make_room_for_real_call()
        return self._step.function(*args, **kwargs)

    def _call_eagerly(self, arguments: Arguments, reason: str) -> Any:
        self._note_miss(reason)
        self.make_room_for_real_call()
        # cuDNN keeps its plans for each thread, and a recording runs the backward pass on this one.
        with self._budget.running_eagerly(), torch.autograd.set_multithreading_enabled(False):
            return self._step.function(*arguments.args, **arguments.kwargs)

    def _add_entry(self, observed: ObservedCall) -> None:
        """Compile and start an entry. The step has been taken, so whatever fails here is Lanework's own failure."""
        self._builder.spec.require_device(self._capturer.device.type)
        if isinstance(observed.observation, Check):  # Otherwise the tape must stay on the memory that was observed.
            observed = replace(observed, call=self._builder.gradient_memory.shared_by(observed.call))
        self._drop_stale_entries()
        while len(self.entries) >= self._max_entries:
            self._drop(self.entries[0])
        finish = cache(observed.finish)  # It can run only once, and a signal makes compiling start again.
        build = partial(self._builder.build, entries=self.entries[::-1], shapes_vary=self._budget.shapes_vary)
        error = self._compile(observed.call, lambda: build(finish()))
        if error and self.entries and is_out_of_memory(error):
            self._max_entries = len(self.entries)
        elif error:
            self._on_error(_as_run_error(error))

    def _is_due_for_fusion(self, entry: CacheEntry) -> bool:
        cost_s = entry.fusion_cost_s
        return bool(cost_s and self._budget.replay_time_s() > _REPLAY_TIME_PER_FUSION_TIME * cost_s)

    def _fuse(self, entry: CacheEntry) -> None:
        """Replace an unfused entry by a fused one."""
        entry.fusion_cost_s = None
        if error := self._compile(entry.captured.call, lambda: self._builder.build(entry.captured)):
            self._on_warning(f"A further shape stays unfused. {_as_run_error(error)}")
        else:
            self._drop(entry)

    def _compile(self, call: RecordedCall, build: Callable[[], CacheEntry]) -> Exception | None:
        """Build, start and add an entry, or return why that failed. A signal handler's own errors are raised."""
        device = self._capturer.device

        def attempt() -> CacheEntry | Exception:
            with self._without_eager_gradients(call) as destinations:
                try:
                    with replay_modes(device):
                        if call.reads.draws:
                            call.reads.draws.load_recorded()
                        entry = build()
                        destinations |= entry.start(self._pool)
                except Exception as error:  # noqa: BLE001  The caller reports it.
                    traceback.clear_frames(error.__traceback__)  # Their tensors may be what the next eager call lacks.
                    return error
            return entry

        with self._while_compiling():
            outcome = run_trial(attempt)
        if isinstance(outcome, Exception):
            return outcome
        self.entries.append(outcome)
        self._misses_in_a_row = 0
        if outcome.compiled.fallback_remark and device.type == "cuda":
            self._on_warning(outcome.compiled.fallback_remark)
        return None

    def _restart(self, entry: CacheEntry) -> bool:
        """Start an entry's executor again, and return whether that was affordable."""
        was_stopped = entry.executor is None
        if was_stopped and not self._budget.allows_capture():
            return False
        try:
            with (
                self._budget.capturing(begins=was_stopped),
                replay_modes(entry.specialization.device),
                self._without_eager_gradients(entry.captured.call) as destinations,
            ):
                destinations |= entry.start(self._pool)
        except torch.OutOfMemoryError:
            return False
        return True

    def _without_eager_gradients(self, call: RecordedCall) -> AbstractContextManager[dict[Tensor, Tensor]]:
        """While the first graph is set up, keep the last call's gradients on the host. They end in its own buffers."""
        parameters = call.specialization.parameters.values() if self._pool.is_empty else ()
        return gradients_on_host((item for item in parameters if item not in call.static_gradients), call.tape)

    def _drop_stale_entries(self) -> None:
        """Drop entries whose guards fail, but for the latest ones: a value may change back, as around an evaluation."""
        stale = [entry for entry in self.entries if not entry.guards_hold()]
        for entry in stale:
            if entry.specialization.tracer is not stale[-1].specialization.tracer:
                self._drop(entry)

    def _audit(self, entry: CacheEntry, arguments: Arguments) -> Any:
        """Take the step for real under the recorder, and compare the recording with the entry's."""
        first_replayed_call = entry.audit_clock.first_replayed_call
        started = time.perf_counter()
        result, call = record_call(entry.specialization, arguments, entry.captured.call.with_current_gradients())
        entry.audit_clock = AuditClock(time.perf_counter() - started)
        self._note_miss("it was being audited")
        if call.reads.values != entry.captured.call.reads.values:  # It took another path, which proves nothing.
            entry.audit_clock.first_replayed_call = first_replayed_call
        elif call.graph_breaks:
            self._drop(entry)
            self._on_error(
                RunError(
                    f"An audit at call {self.calls} found that the step no longer does what was recorded, through "
                    f"something that the guards cannot see. Calls {first_replayed_call} to {self.calls - 1} were "
                    f"replayed, and may have trained wrongly; this one ran eagerly.\n"
                    f"{UnreplayableError(call.graph_breaks)}"
                )
            )
        return result

    def _has_room_for_real_call(self) -> bool:
        """Return whether an eager call fits beside the CUDA graphs' pool. It needs about as much as the pool holds.

        With few activations it needs more: the gradients, and the optimizer's temporaries of the same size.
        """
        pool_bytes = self._pool.size_bytes
        if pool_bytes < MIN_RELEASED_BYTES:
            return True
        device = self._capturer.device
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - pool_bytes
        gradient_bytes = sum(buffer.storage.nbytes() for buffer in self._builder.gradient_memory.buffers.values())
        return has_room_for(max(pool_bytes, 2 * gradient_bytes) - max(cached_bytes, 0), device)

    def _stop_replays(self) -> None:
        for entry in self.entries:
            entry.stop()
        self._builder.gradient_memory.buffers.clear()

    def _note_miss(self, reason: str) -> None:
        logger.debug("Call %d runs eagerly, because %s.", self.calls, reason)
        self.miss_reasons[reason] += 1
        self._misses_in_a_row += 1
        if self._misses_in_a_row >= _MISSES_BEFORE_WARNING and reason not in (BEING_CAPTURED, *self._warned_of):
            self._warned_of.add(reason)
            advice = (
                ""
                if reason in (NO_MEMORY, OTHER_DRAWS)
                else " from call to call. Pass what changes as a tensor of one shape"
            )
            self._on_warning(f"The step runs as it is, without a replay, because {reason}{advice}.")

    def _drop(self, entry: CacheEntry) -> None:
        self.entries.remove(entry)
        entry.stop()


def _as_run_error(error: Exception) -> RunError:
    if isinstance(error, RunError):
        return error
    cause = "ran out of memory" if is_out_of_memory(error) else f"failed with {type(error).__name__}"
    run_error = RunError(f"Setting up the replay {cause}: {first_line(error)}")
    run_error.__cause__ = error
    return run_error
