"""What is known of one kind of a module's calls, and what must be known before a capture of them begins.

Calls are of one kind if they have the same mode, keywords and need for gradients, whatever their shapes. A graph
break counts against a kind, so that a critic's gradient penalty does not cost the replay of its other calls.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

BEING_WATCHED = "its eager calls were being watched and timed"

_NO_BACKWARD = "no backward pass had followed such a call"
_NEW_SHAPES = "its arguments had shapes that had not come before"
_PROBES_BEFORE_BACKOFF = 8
_EAGER_CALLS_TIMED = 2
_SHAPES_REMEMBERED = 4096
_MAX_RECOMPUTED_SHARE = 0.34
_RECOMPUTATIONS_IGNORED = 4


@dataclass(frozen=True)
class Postponement:
    """Why a call runs eagerly, and is not captured yet."""

    reason: str
    is_probed: bool


@dataclass(eq=False)
class CallKind:
    is_refused: bool = False
    is_being_captured: bool = False
    has_calls_without_backward: bool = False  # Whether a recording has waited for one in vain.
    most_launches: int = 0  # About how many kernels one of its backward passes runs.
    replays: int = 0
    recomputed: int = 0  # The replays whose backward pass was not the recorded one.
    calls_in_vain: int = 0  # Those traced or recorded since a capture last gave an entry.
    latest_change: str | None = None  # Why the latest of those began a capture anew.
    misses_in_a_row: int = 0  # Of calls whose shapes have an entry, or whose capture a failed guard has ended.
    latest_site: int = 0  # A hash of the latest miss's shapes and call stack.
    drawn_paths: set[Hashable] = field(default_factory=set)  # The random branches that its misses have taken.
    _misses: int = 0
    _timed_calls: int = 0
    _shape_counts: Counter[Hashable] = field(default_factory=Counter)
    _site_counts: Counter[int] = field(default_factory=Counter)  # Of the misses whose backward pass was in doubt.
    _sites_with_backward: set[int] = field(default_factory=set)  # Of the calls that were probed.

    @property
    def rarely_recomputes(self) -> bool:
        """Whether only a few calls get other gradients than the recorded ones, as the last step of an RNN does."""
        return self.recomputed <= max(_MAX_RECOMPUTED_SHARE * self.replays, _RECOMPUTATIONS_IGNORED)

    @property
    def has_waited_for_backward(self) -> bool:
        """Whether all of its first calls have been probed, and none was seen to get a backward pass."""
        return not self._sites_with_backward and self._misses >= _PROBES_BEFORE_BACKOFF

    def note_miss(self, shapes: Hashable, call_stack: Hashable) -> None:
        self.latest_site = hash((shapes, call_stack))
        self._misses += 1
        if len(self._shape_counts) > _SHAPES_REMEMBERED:
            self._shape_counts.clear()
            self._site_counts.clear()
        self._shape_counts[shapes] += 1

    def note_backward(self, site: int, launch_count: int) -> None:
        """Note that a probed call got an ordinary backward pass."""
        self._sites_with_backward.add(site)
        self.most_launches = max(self.most_launches, launch_count)

    def has_come_back(self, shapes: Hashable) -> bool:
        """Return whether the shapes have come before. Their first call is slow, as libraries choose their kernels."""
        return self._shape_counts[shapes] > 1

    def postponement(self, shapes: Hashable, *, needs_times: bool) -> Postponement | None:
        """Return why the latest miss should not be captured, or None if it may be."""
        if not self._sites_with_backward:
            is_probed = self._misses <= _PROBES_BEFORE_BACKOFF or self._misses % _PROBES_BEFORE_BACKOFF == 0
            return Postponement(BEING_WATCHED if self._misses == 1 else _NO_BACKWARD, is_probed)
        if self.has_calls_without_backward and self.latest_site not in self._sites_with_backward:
            # An actor's rollouts and a generator's detached samples need gradients too, but come from other lines.
            self._site_counts[self.latest_site] += 1
            return Postponement(_NO_BACKWARD, is_probed=self._site_counts[self.latest_site].bit_count() == 1)
        if self.is_being_captured:
            return None
        if not self.has_come_back(shapes):
            is_early = self._misses <= _PROBES_BEFORE_BACKOFF
            return Postponement(BEING_WATCHED if is_early else _NEW_SHAPES, is_probed=False)
        if needs_times and self._timed_calls < _EAGER_CALLS_TIMED:
            self._timed_calls += 1
            return Postponement(BEING_WATCHED, is_probed=True)
        return None
