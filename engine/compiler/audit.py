"""When to audit a cache entry: to record the real step again, in case it has changed where no guard looks."""

import time
from dataclasses import dataclass, field

_TIME_BUDGET = 0.018  # A share of the time. It stays below 2% even if an audit takes longer than the last.
_MIN_REPLAYS = 50


@dataclass
class AuditClock:
    recording_s: float  # What the last recording took.
    first_replayed_call: int | None = None  # Since the last audit.
    replays: int = 0
    _started_s: float = field(default_factory=lambda: time.perf_counter())

    def is_due(self, entry_count: int) -> bool:
        """Return whether an audit fits the time budget, which all cache entries share."""
        elapsed_s = time.perf_counter() - self._started_s
        return self.replays >= _MIN_REPLAYS and entry_count * self.recording_s <= _TIME_BUDGET * elapsed_s

    def note_replay(self, call_number: int) -> None:
        self.first_replayed_call = self.first_replayed_call or call_number
        self.replays += 1
