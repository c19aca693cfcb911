"""The host's side of a trace: which call launched a GPU event, from which operator, and in which step."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .events import HostEvent

STEP = "ProfilerStep#"
_WAITS = re.compile(r"Synchronize|^(cuda|hip)Free$")
_SLOW_COPY_NS = 100_000  # A copy's call returns within microseconds unless it waits for the GPU.


class Raw(NamedTuple):
    """A host event on the file's own clock. Tuples, as there may be millions."""

    start_ns: int
    end_ns: int | float  # Infinite if the profiler stopped before it ended.
    name: str
    process: str
    thread: str
    external_id: int | None


class _Nest(NamedTuple):
    """One thread's operators in order of start, and for each the position of the one around it, or -1."""

    operators: list[Raw]
    parents: list[int]


@dataclass
class Host:
    """One rank's. The reader fills it, sets `zero_ns`, and only then asks it anything."""

    rank: str
    zero_ns: int = 0
    operators: list[Raw] = field(default_factory=list)  # And annotations.
    steps: list[Raw] = field(default_factory=list)
    blocking: list[Raw] = field(default_factory=list)
    launches: dict[int, Raw | None] = field(default_factory=dict)  # None: two processes used this number.

    def add_call(self, call: Raw, correlation: int | None) -> None:
        if _WAITS.search(call.name) or ("Memcpy" in call.name and call.end_ns - call.start_ns > _SLOW_COPY_NS):
            self.blocking.append(call)
        if correlation is not None and (first := self.launches.setdefault(correlation, call)):
            self.launches[correlation] = first if first.process == call.process else None

    def launch_of(self, correlation: int | None) -> HostEvent | None:
        call = None if correlation is None else self.launches.get(correlation)
        return call and self.call(call)

    def step_of(self, correlation: int | None, start_ns: int) -> str | None:
        """The GPU lags the host, so an event belongs to the step that launched it, not the one it ran in.

        Calls are numbered in order, so one that was not recorded came no later than the next that was.
        """
        launched_ns = start_ns
        if correlation and (at := bisect_left(self._numbers, correlation)) < len(self._numbers):
            if at == 0 and correlation < self._numbers[0]:
                return None  # Launched before the profiler started.
            call = self.launches[self._numbers[at]]
            assert call
            launched_ns = call.start_ns if self._numbers[at] == correlation else min(call.start_ns, start_ns)
        at = bisect_right(self._steps, launched_ns, key=lambda step: step.start_ns) - 1
        return self._steps[at].name.removeprefix(STEP) if at >= 0 and launched_ns <= self._steps[at].end_ns else None

    def activities(self) -> Iterator[HostEvent]:
        return (self._event(raw) for raw in self.operators if raw.end_ns < math.inf)

    def call(self, call: Raw) -> HostEvent:
        return self._event(call, self._operator_of(call))

    def _event(self, raw: Raw, operator: str | None = None) -> HostEvent:
        start_us, end_us = (raw.start_ns - self.zero_ns) / 1e3, (raw.end_ns - self.zero_ns) / 1e3
        return HostEvent(raw.name, start_us, end_us if end_us < math.inf else start_us, raw.thread, self.rank, operator)

    def _operator_of(self, call: Raw) -> str | None:
        """The one that the profiler names, if that was running; some versions name none. Else the innermost."""
        named = self._by_external_id.get(call.external_id)
        if named and named.start_ns <= call.start_ns <= named.end_ns:
            return named.name
        nest = self._by_thread.get(call.thread, _Nest([], []))
        at = bisect_right(nest.operators, call.start_ns, key=lambda operator: operator.start_ns) - 1
        while at >= 0 and nest.operators[at].end_ns < call.end_ns:
            at = nest.parents[at]
        return nest.operators[at].name if at >= 0 else None

    @cached_property
    def _numbers(self) -> list[int]:
        return sorted(number for number, call in self.launches.items() if call and number)

    @cached_property
    def _steps(self) -> list[Raw]:
        return sorted(self.steps, key=lambda step: step.start_ns)

    @cached_property
    def _by_external_id(self) -> dict[int | None, Raw]:
        return {operator.external_id: operator for operator in self.operators if operator.external_id}

    @cached_property
    def _by_thread(self) -> dict[str, _Nest]:
        threads: dict[str, _Nest] = defaultdict(lambda: _Nest([], []))
        for operator in sorted(self.operators, key=lambda operator: (operator.start_ns, -operator.end_ns)):
            operators, parents = threads[operator.thread]
            at = len(operators) - 1
            while at >= 0 and operators[at].end_ns < operator.end_ns:
                at = parents[at]
            operators.append(operator)
            parents.append(at)
        return threads
