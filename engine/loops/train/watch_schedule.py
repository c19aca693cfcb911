"""Decides when to watch a script's step for modules that it has begun to train. A watch slows that step down.

Routine watches come ever more rarely. New weights or a new optimizer bring one at once, unless several such watches in
a row have found nothing, or earlier replays have not yet repaid their set-up. Times are counted in updates.
"""

from collections.abc import Callable

_FIRST_ROUTINE_WATCH = 64
_UPDATES_BETWEEN_BUDGET_CHECKS = 16
_EMPTY_WATCHES_BEFORE_BACK_OFF = 4


class WatchSchedule:
    def __init__(self, can_afford_setup: Callable[[], bool]) -> None:
        self.next_routine_watch = _FIRST_ROUTINE_WATCH
        self.is_postponed = False  # Whether new weights or optimizers are waiting for a watch.
        self.has_skipped_models = False  # Whether a model may have run unseen during such a wait.
        self._can_afford_setup = can_afford_setup
        self._earliest_watch = 0
        self._empty_watches = 0  # In a row, among those that new weights or optimizers brought.
        self._is_watch_late = False

    def note_new_weights(self, update_count: int) -> bool:
        """Return whether to begin a watch now. If not, `is_time_to_watch` will say when."""
        if update_count < self._earliest_watch:
            self.is_postponed = True
        elif not self._can_afford_setup():
            self.is_postponed = self.has_skipped_models = True
            self._earliest_watch = update_count + _UPDATES_BETWEEN_BUDGET_CHECKS
        else:
            self._is_watch_late, self.is_postponed = self.is_postponed, False
            self._empty_watches += 1  # Until it finds a module.
        return not self.is_postponed

    def is_time_to_watch(self, update_count: int) -> bool:
        """Return whether to begin a watch after this update."""
        if update_count >= self.next_routine_watch:
            self.next_routine_watch = 4 * update_count
            if not self.is_postponed:
                return True
            self._earliest_watch = update_count
        return self.is_postponed and self.note_new_weights(update_count)

    def note_watch_end(self, update_count: int, *, found_any: bool) -> None:
        if found_any:
            self.has_skipped_models |= self._is_watch_late or self.is_postponed
            self._empty_watches = self._earliest_watch = 0
        elif self._empty_watches >= _EMPTY_WATCHES_BEFORE_BACK_OFF:
            self._earliest_watch = update_count + update_count // 8
        self._is_watch_late = False
