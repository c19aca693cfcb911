"""Decides whether capturing one more kind of call will repay its cost.

Capturing costs as much as ten to a hundred eager calls. The first few captures are always made. A later one needs both:

1. Expected savings. A shape that keeps coming back is expected to keep its share of the calls. One that has only been
   seen in a single run of calls, as a bucket of sorted lengths is, is expected to last as long again.
2. Credit. All captures together may cost what replays have saved, plus a small share of the loop's time. This bounds
   the loss whenever the expectation is wrong. Common shapes, which repay soon, get a few dozen captures in advance.

Each combination of random branches, as LayerDrop takes them, counts as a shape of its own. Most of those that come
back do so by chance, so they get no captures in advance.
"""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import torch

from ..measure.stopwatch import Stopwatch

_FREE_CAPTURES = 12
_FREE_CAPTURES_OF_RARE_SHAPES = 4
_RARE_SHARE = 0.005  # Of the calls.
_ADVANCE_CAPTURES = 40
_ADVANCE_CALLS = 1500  # Such a capture must be expected to repay within so many calls.
_TIME_SHARE = 0.05
_MIN_CALLS_AHEAD = 3000  # A loop is assumed to go on for so many calls, or for as many as it has made.
_TIMED_REPLAYS = (2, 3, 4)  # The first launch of a CUDA graph is slow.
_SHAPES_REMEMBERED = 4096


@dataclass
class _ShapeHistory:
    is_random_branch: bool = False
    calls: int = 0
    runs: int = 0  # Of consecutive calls.
    replays: int = 0
    eager_s: float = math.inf  # The fastest call, other than the first, in which libraries choose their kernels.
    replay_s: float = math.inf


class CaptureBudget:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._histories: dict[Hashable, _ShapeHistory] = {}
        self._shapes: set[Hashable] = set()  # The first few.
        self._first_path: Hashable = ()  # At a rate of 0 it is the only one.
        self._current = _ShapeHistory()
        self._calls = 0
        self._captures = 0
        self._capture_costs_s: deque[float] = deque(maxlen=9)
        self._started_s = time.perf_counter()
        self._spent_s = 0.0
        self._shapes_seen_once = 0
        self._fastest_eager_s = math.inf
        self._replayed: list[_ShapeHistory] = []
        self._unread: deque[tuple[Stopwatch, _ShapeHistory, bool]] = deque()  # With whether it timed a replay.

    @property
    def shapes_vary(self) -> bool:
        """Whether the calls have had more shapes than a full batch and an epoch's last."""
        return len(self._shapes) > 2

    def begin_call(self, shapes: Hashable, drawn_path: Hashable = ()) -> None:
        """Count a call. The other methods refer to the shapes and the random branches of the latest one."""
        if not self.shapes_vary:
            self._shapes.add(shapes)
        self._first_path = self._first_path or drawn_path
        branch = () if drawn_path == self._first_path else drawn_path
        history = self._histories.get((shapes, branch))
        if history is None:
            history = self._histories[shapes, branch] = _ShapeHistory(is_random_branch=bool(branch))
            if len(self._histories) > _SHAPES_REMEMBERED:
                del self._histories[next(iter(self._histories))]
        if history is not self._current:
            history.runs += 1
        history.calls += 1
        if history.calls == 1:
            self._shapes_seen_once += 1
        elif history.calls == 2:
            self._shapes_seen_once -= 1
        self._current = history
        self._calls += 1

    def allows_capture(self) -> bool:
        history = self._current
        if self._captures == 0:
            return True
        if history.calls == 1:
            return False
        comes_back = history.runs > 1
        # Among many rare random branches, some always come twice.
        repeats = history.calls - (2 if history.is_random_branch else 1)
        # Shapes that have come once stand for the calls that will go to new ones (the Good-Turing estimate).
        share = repeats / self._calls * (1 - self._shapes_seen_once / self._calls)
        may_be_bucket = not comes_back and history.calls < self._calls
        is_rare = may_be_bucket or history.is_random_branch or share < _RARE_SHARE
        if self._captures < (_FREE_CAPTURES_OF_RARE_SHAPES if is_rare else _FREE_CAPTURES):
            return True
        self._read_stopwatches()
        if not comes_back:
            return self._would_repay(repeats) and self._credit_s() > 0
        may_advance = not history.is_random_branch and self._captures < _ADVANCE_CAPTURES
        if may_advance and self._would_repay(share * _ADVANCE_CALLS):
            return True
        return self._would_repay(share * max(_MIN_CALLS_AHEAD, self._calls)) and self._credit_s() > 0

    def replay_time_s(self) -> float:
        """Return about how long all replays of these shapes have taken."""
        self._read_stopwatches()
        history = self._current
        return history.replays * history.replay_s if math.isfinite(history.replay_s) else 0.0

    @contextmanager
    def capturing(self, *, begins: bool) -> Iterator[None]:
        """Charge the block's time. A capture `begins` in one call, and may go on in later ones."""
        if begins:
            self._captures += 1
            self._capture_costs_s.append(0.0)
        started_s = time.perf_counter()
        try:
            yield
        finally:
            cost_s = time.perf_counter() - started_s
            self._spent_s += cost_s
            if self._capture_costs_s:
                self._capture_costs_s[-1] += cost_s

    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        history = self._current
        with Stopwatch(self.device) as stopwatch:
            yield
        if history.calls > 1:
            self._unread.append((stopwatch, history, False))
        elif stopwatch.elapsed_s() is not None:
            self._unread.append((stopwatch, _ShapeHistory(), False))
        self._read_stopwatches()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        history = self._current
        history.replays += 1
        if history.replays not in _TIMED_REPLAYS:
            yield
            return
        with Stopwatch(self.device) as stopwatch:
            yield
        self._unread.append((stopwatch, history, True))

    def _read_stopwatches(self) -> None:
        while self._unread and (elapsed_s := self._unread[0][0].elapsed_s()) is not None:
            _, history, is_replay = self._unread.popleft()
            if not is_replay:
                history.eager_s = min(history.eager_s, elapsed_s)
                self._fastest_eager_s = min(self._fastest_eager_s, elapsed_s)
                continue
            if math.isinf(history.replay_s):
                self._replayed.append(history)
            history.replay_s = min(history.replay_s, elapsed_s)

    def _would_repay(self, replays: float) -> bool:
        """Return whether so many replays of the current shapes would save what a capture costs."""
        return replays > 0 and replays * self._saving_s(self._current) >= median(self._capture_costs_s)

    def _saving_s(self, history: _ShapeHistory) -> float:
        """Return what one replay saves. A time that was not measured for these shapes is taken from others."""
        if math.isinf(self._fastest_eager_s):
            return 0.0
        eager_s = history.eager_s if math.isfinite(history.eager_s) else self._fastest_eager_s
        replay_s = history.replay_s
        if math.isinf(replay_s):
            replay_s = median(other.replay_s for other in self._replayed) if self._replayed else 0.0
        return max(eager_s - replay_s, 0.0)

    def _credit_s(self) -> float:
        saved_s = sum(history.replays * self._saving_s(history) for history in self._replayed)
        loop_s = time.perf_counter() - self._started_s - self._spent_s
        return saved_s + _TIME_SHARE * loop_s - self._spent_s
