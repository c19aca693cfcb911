"""The replay cache, which stands in for a step function.

call ─▶ does an entry accept it? ─ yes ─▶ replay
                                 └ no ──▶ run the function, capturing it; once captured, compile a new entry
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ..activity import logger
from ..capture.arguments import Arguments
from ..capture.capturer import OTHER_VALUE, CapturedCall, Capturer, ObservedCall
from ..capture.recorded_call import record_call
from ..capture.segment_step import replay_modes
from ..capture.step_function import StepFunction
from ..errors import RunError, UnreplayableError
from ..runtime.cuda_graph import GraphPool
from ..schedules.recipe import Options
from ..spec.schedules import ScheduleSpec
from .audit import AuditClock
from .cache_entry import CacheEntry, FailedSpeculation
from .compiler import Compiler

MAX_ENTRIES = 8  # They share their working memory, but each holds its own gradients.
_STALE_ENTRIES_KEPT = 1  # A value that changed may well change back, as it does around an evaluation.
_MAX_FAILED_SPECULATIONS = 3


def _raise(error: RunError) -> None:
    raise error


class ReplayCache(AbstractContextManager["ReplayCache"]):
    """Calling it takes exactly one step. Leaving its `with` block closes the executors that it started."""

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
        self._function = step.function
        self._capturer = Capturer(step)
        self._spec = spec
        self._options_for = options_for
        self._audits = audit
        self._while_compiling = while_compiling
        self._on_error = on_error
        self._on_warning = on_warning
        self._borrowed: list[CacheEntry] = []
        self._pool = GraphPool()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        try:
            arguments = Arguments(args, kwargs)
            entry = self.find_entry(arguments)
        except UnreplayableError as error:  # An argument cannot be followed, which shows before the step is taken.
            self._on_error(error)
            self._note_miss("the step cannot be replayed")
            return self._function(*args, **kwargs)
        if entry is None:
            return self._call_and_capture(arguments)
        self.entries.remove(entry)
        self.entries.append(entry)
        if self._audits and entry.audit_clock.is_due(len(self.entries)):
            return self._audit(entry, arguments)
        return self._replay(entry, arguments)

    def borrow(self, entry: CacheEntry) -> None:
        """Add an entry that was compiled elsewhere. Its executor stays the caller's to close."""
        self._capturer.adopt(entry.specialization)
        self._borrowed.append(entry)
        self.entries.append(entry)

    def find_entry(self, arguments: Arguments) -> CacheEntry | None:
        modes = self._capturer.read_modes()
        for entry in reversed(self.entries):
            if entry.accepts(arguments, modes):
                return entry
        arguments.signature(self._capturer.used_names)  # It raises for an unsupported argument.
        if logger.isEnabledFor(logging.DEBUG):
            for number, entry in enumerate(self.entries, 1):
                logger.debug("Call %d misses cache entry %d: %s.", self.calls, number, entry.why_not(arguments, modes))
        return None

    def clear(self) -> None:
        for entry in list(self.entries):
            self._drop(entry)

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _replay(self, entry: CacheEntry, arguments: Arguments) -> Any:
        try:
            result = entry.replay(arguments)
        except FailedSpeculation:
            pass  # The function runs outside this block, so that its own errors do not mention the speculation.
        else:
            self._capturer.note_replay()
            entry.audit_clock.note_replay(self.calls)
            return result
        # The other value may be the usual one, as it is after a GradScaler's first overflows.
        if entry.failed_speculations > _MAX_FAILED_SPECULATIONS:
            self._drop(entry)
        self._note_miss(OTHER_VALUE)
        return self._function(*arguments.args, **arguments.kwargs)

    def _call_and_capture(self, arguments: Arguments) -> Any:
        captured = [entry.specialization for entry in self.entries]
        call = self._capturer.call(arguments, captured, has_room=len(self.entries) < MAX_ENTRIES)
        self._note_miss(call.reason)
        if call.gave_up:
            self._on_warning(
                f"The step runs as it is, without a replay, because {call.reason} from call to call. "
                "Pass what changes as a tensor of one shape."
            )
        try:
            if call.graph_breaks:
                raise UnreplayableError(call.graph_breaks)
            if call.observed:
                self._add_entry(call.observed)
        except RunError as error:
            self._on_error(error)
        return call.result

    def _add_entry(self, observed: ObservedCall) -> None:
        device = observed.call.specialization.device
        self._spec.require_device(device.type)
        self._make_room()
        with self._while_compiling(), replay_modes(device):
            entry = self._compile(observed.finish())
        self.entries.append(entry)
        if entry.compiled.fusion_remark and device.type == "cuda":
            self._on_warning(entry.compiled.fusion_remark)

    def _compile(self, captured: CapturedCall) -> CacheEntry:
        """Compile and check a program without the other ranks, which may be doing anything else meanwhile."""
        program = captured.program
        options = self._options_for(program.device)
        with ExitStack() as stack, program.alone():
            compiled = Compiler.for_program(program).compile(self._spec, options)
            executor = compiled.start(pool=self._pool)
            stack.callback(executor.close)
            check = compiled.check(executor)
            if not check.passed:
                raise RunError(f"The numerical check of {self._spec} failed. {check.message}")
            stack.pop_all()
        if program.communicates:  # Starting sends nothing: a CUDA graph only captures its collectives.
            with executor:
                executor = compiled.start(pool=self._pool)
        return CacheEntry(captured, compiled, executor, keep_gradients=options.keep_gradients)

    def _make_room(self) -> None:
        stale = [entry for entry in self.entries if not entry.guards_hold()]
        for entry in stale[:-_STALE_ENTRIES_KEPT]:
            self._drop(entry)
        if len(self.entries) == MAX_ENTRIES:
            self._drop(self.entries[0])

    def _audit(self, entry: CacheEntry, arguments: Arguments) -> Any:
        """Take the step for real under the recorder, and compare the recording with the entry's."""
        first_replayed_call = entry.audit_clock.first_replayed_call
        started = time.perf_counter()
        result, call = record_call(entry.specialization, arguments, entry.captured.call)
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

    def _note_miss(self, reason: str) -> None:
        logger.debug("Call %d runs eagerly, because %s.", self.calls, reason)
        self.miss_reasons[reason] += 1

    def _drop(self, entry: CacheEntry) -> None:
        self.entries.remove(entry)
        if entry not in self._borrowed:
            entry.executor.close()
