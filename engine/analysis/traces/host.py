"""The host's side of a trace: which call launched a GPU event, from which operator, and in which step."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from .events import HostEvent, TimeWindow

STEP_PREFIX = "ProfilerStep#"
_BLOCKING_CALL = re.compile(r"Synchronize|^(cuda|hip)Free$")
_BLOCKING_COPY_NS = 100_000  # A copy call returns within microseconds unless it waits for the GPU.


class RawHostEvent(NamedTuple):
    """A host event on the file's own clock. It is a tuple because a trace may hold millions."""

    start_ns: int
    end_ns: int | float  # Infinite if the profiler stopped before it ended.
    name: str
    process: str
    thread: str
    external_id: int | None


@dataclass
class _OperatorTree:
    """One thread's operators, sorted by start, and the index of the operator that encloses each one (or -1)."""

    operators: list[RawHostEvent] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)

    def enclosing(self, index: int, end_ns: float) -> int:
        """Return the innermost of operator `index` and its ancestors that lasts until `end_ns`, or -1."""
        while index >= 0 and self.operators[index].end_ns < end_ns:
            index = self.parents[index]
        return index


@dataclass
class HostLog:
    """One rank's host events. Add every event and set `zero_ns` before the first query, as the indexes are cached."""

    rank: str
    zero_ns: int = 0
    operators: list[RawHostEvent] = field(default_factory=list)  # Annotations too.
    steps: list[RawHostEvent] = field(default_factory=list)
    blocking_calls: list[RawHostEvent] = field(default_factory=list)
    # By correlation id. None means that two processes used the same id.
    calls: dict[int, RawHostEvent | None] = field(default_factory=dict)

    def add_call(self, call: RawHostEvent, correlation: int | None) -> None:
        """Record a CUDA API call."""
        is_blocking_copy = "Memcpy" in call.name and call.end_ns - call.start_ns > _BLOCKING_COPY_NS
        if is_blocking_copy or _BLOCKING_CALL.search(call.name):
            self.blocking_calls.append(call)
        if correlation is not None:
            first = self.calls.setdefault(correlation, call)
            if first and first.process != call.process:
                self.calls[correlation] = None

    def raw_events(self) -> Iterator[RawHostEvent]:
        return chain(self.steps, self.operators, self.blocking_calls, filter(None, self.calls.values()))

    def launch_of(self, correlation: int | None) -> HostEvent | None:
        call = None if correlation is None else self.calls.get(correlation)
        return self.with_operator(call) if call else None

    def step_of(self, correlation: int | None, start_ns: int) -> str | None:
        """Return the step that launched a GPU event. The GPU lags the host, so it may run during a later one.

        Correlation ids increase with time, so a call that was not recorded came no later than the next that was.
        """
        launched_ns = start_ns
        index = bisect_left(self._correlations, correlation or 0)
        if correlation and index < len(self._correlations):
            if correlation < self._correlations[0]:
                return None  # It was launched before the profiler started.
            call = self.calls[self._correlations[index]]
            assert call
            was_recorded = self._correlations[index] == correlation
            launched_ns = call.start_ns if was_recorded else min(call.start_ns, start_ns)
        index = bisect_right(self._sorted_steps, launched_ns, key=lambda step: step.start_ns) - 1
        if index < 0 or launched_ns > self._sorted_steps[index].end_ns:
            return None
        return self._sorted_steps[index].name.removeprefix(STEP_PREFIX)

    def step_markers(self) -> Iterator[HostEvent]:
        """Yield the steps, each named by its number. An unfinished step lasts until the host's last event."""
        for step in self.steps:
            marker = replace(self._converted(step), name=step.name.removeprefix(STEP_PREFIX))
            if step.end_ns == math.inf and self.window:
                marker = replace(marker, end_us=self.window.end_us)
            yield marker

    def activities(self) -> Iterator[HostEvent]:
        """Yield the operators and annotations that finished."""
        return (self._converted(raw) for raw in self.operators if raw.end_ns < math.inf)

    def with_operator(self, call: RawHostEvent) -> HostEvent:
        """Return a CUDA API call together with the operator that made it."""
        return self._converted(call, self._operator_of(call))

    @cached_property
    def window(self) -> TimeWindow | None:
        """The time from the first event to the last. The profiler writes a start of 0 for a time that it missed."""
        timed = [raw for raw in self.raw_events() if raw.start_ns > 0 or not is_wall_clock(self.zero_ns)]
        if not timed:
            return None
        start_ns = min(raw.start_ns for raw in timed)
        end_ns = max(raw.end_ns if raw.end_ns < math.inf else raw.start_ns for raw in timed)
        return TimeWindow((start_ns - self.zero_ns) / 1e3, (end_ns - self.zero_ns) / 1e3)

    def _converted(self, raw: RawHostEvent, operator: str | None = None) -> HostEvent:
        start_us = (raw.start_ns - self.zero_ns) / 1e3
        end_us = (raw.end_ns - self.zero_ns) / 1e3 if raw.end_ns < math.inf else start_us
        return HostEvent(raw.name, start_us, end_us, raw.thread, self.rank, operator)

    def _operator_of(self, call: RawHostEvent) -> str | None:
        """Return the operator that the profiler links to `call` if it was running, or else the innermost one.

        Some profiler versions link none.
        """
        linked = self._by_external_id.get(call.external_id)
        if linked and linked.start_ns <= call.start_ns <= linked.end_ns:
            return linked.name
        tree = self._trees.get(call.thread)
        if tree is None:
            return None
        latest = bisect_right(tree.operators, call.start_ns, key=lambda operator: operator.start_ns) - 1
        index = tree.enclosing(latest, call.end_ns)
        return tree.operators[index].name if index >= 0 else None

    @cached_property
    def _correlations(self) -> list[int]:
        return sorted(correlation for correlation, call in self.calls.items() if call and correlation)

    @cached_property
    def _sorted_steps(self) -> list[RawHostEvent]:
        return sorted(self.steps, key=lambda step: step.start_ns)

    @cached_property
    def _by_external_id(self) -> dict[int | None, RawHostEvent]:
        return {operator.external_id: operator for operator in self.operators if operator.external_id}

    @cached_property
    def _trees(self) -> dict[str, _OperatorTree]:
        trees: dict[str, _OperatorTree] = defaultdict(_OperatorTree)
        for operator in sorted(self.operators, key=lambda operator: (operator.start_ns, -operator.end_ns)):
            tree = trees[operator.thread]
            tree.parents.append(tree.enclosing(len(tree.operators) - 1, operator.end_ns))
            tree.operators.append(operator)
        return trees


def is_wall_clock(timestamp_ns: int) -> bool:
    """Return whether a timestamp is too large (over a minute) to count from the start of its trace."""
    return timestamp_ns > 60 * 10**9
