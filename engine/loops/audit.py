"""When to audit: to run the real step under the recorder again, in case it has changed where no guard looks."""

import time
from dataclasses import dataclass, field

_SHARE_OF_TIME = 0.018  # It leaves room, below 2%, for an audit that takes longer than the last.
_FEWEST_REPLAYS = 50


@dataclass
class AuditClock:
    cost_s: float  # Of the last recording.
    replayed_from: int | None = None  # The number of the first call that was replayed since the last audit.
    replays: int = 0
    _since_s: float = field(default_factory=lambda: time.perf_counter())

    def is_due(self, cases: int) -> bool:
        """So many cases share the time."""
        return self.replays >= _FEWEST_REPLAYS and cases * self.cost_s <= _SHARE_OF_TIME * (
            time.perf_counter() - self._since_s
        )

    def note_replay(self, call: int) -> None:
        self.replayed_from, self.replays = self.replayed_from or call, self.replays + 1
