"""Compares the times of a module's eager and replayed calls, as they occur in the running script."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ...measure.stopwatch import Stopwatch

_REPLAYS_TIMED = 5


@dataclass
class PassTimes:
    forward: list[Stopwatch] = field(default_factory=list)
    backward: list[Stopwatch] = field(default_factory=list)


@dataclass(frozen=True)
class CallTimes:
    """The fastest forward pass plus the fastest backward pass. Each is the host's time or the GPU's, if longer."""

    eager_ms: float
    replay_ms: float


class CallTimings:
    """Keeps the times by kind of call, and compares them for the first kind that has enough."""

    def __init__(self) -> None:
        self.eager: dict[Hashable, PassTimes] = defaultdict(PassTimes)
        self.replayed: dict[Hashable, PassTimes] = defaultdict(PassTimes)
        self.result: CallTimes | None = None

    def eager_host_ms(self) -> float:
        """Return the host's time for the two passes of the slowest kind of eager call."""
        passes = [(times.forward, times.backward) for times in self.eager.values()]
        fastest = ([min(item.host_s for item in stopwatches) for stopwatches in both if stopwatches] for both in passes)
        return 1e3 * max(map(sum, fastest), default=0.0)

    def wants_replay(self, kind: Hashable) -> bool:
        """Return whether to time a replay of this kind. If there are enough, try to set `result` instead."""
        if self.result or kind not in self.eager:
            return False
        eager, replayed = self.eager[kind], self.replayed[kind]
        if len(replayed.backward) < _REPLAYS_TIMED:
            return len(replayed.forward) < 20 * _REPLAYS_TIMED
        pairs = [(eager.forward, replayed.forward)]
        if eager.backward:  # It is unknown if the module's first operation gets no gradient.
            pairs.append((eager.backward, replayed.backward))
        times_s = [[[stopwatch.elapsed_s() for stopwatch in side] for side in pair] for pair in pairs]
        if not any(time_s is None for pair in times_s for side in pair for time_s in side):
            eager_s, replay_s = (sum(min(filter(None, pair[side])) for pair in times_s) for side in (0, 1))
            self.result = CallTimes(eager_s * 1e3, replay_s * 1e3)
        return False
