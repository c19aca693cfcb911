"""Finds the repeating cycle in a script's updates. One turn of that cycle is a step.

    updates   critic actor actor   critic actor actor   critic actor actor
    cycle                 (actor)               (critic, actor, actor)

A cycle must have been seen twice in a row. Of those that end at the latest update, the best reaches furthest back.
"""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

MAX_CYCLE_LENGTH = 32


class CycleFinder(Generic[T]):
    def __init__(self) -> None:
        self.cycle: tuple[T, ...] = ()
        self.change_count = 0  # How often a cycle was adopted.
        self.updates_in_step = 0  # Since the last step ended, so 0 just after one has.
        self.step_was_regular = False  # Whether the last step had no other updates than the cycle's.
        self._recent: deque[T] = deque(maxlen=MAX_CYCLE_LENGTH)
        # By period, how many of the latest updates each equal the update one period earlier.
        self._repeats = dict.fromkeys(range(1, MAX_CYCLE_LENGTH + 1), 0)
        self._longest_run = 0  # The most updates in a row that have followed the cycle.
        self._tried: set[frozenset[T]] = set()

    def add(self, update: T) -> None:
        for period, earlier in enumerate(reversed(self._recent), 1):
            self._repeats[period] = self._repeats[period] + 1 if earlier == update else 0
        self._recent.append(update)
        self.updates_in_step += 1
        runs = {period: period + repeats for period, repeats in self._repeats.items() if repeats >= period}
        if runs:
            period = max(runs, key=runs.__getitem__)
            self._consider(self._latest(period), runs[period])
        if self.cycle and self.updates_in_step >= len(self.cycle) and self._latest(len(self.cycle)) == self.cycle:
            self.step_was_regular = self.updates_in_step == len(self.cycle)
            self.updates_in_step = 0

    def _latest(self, count: int) -> tuple[T, ...]:
        return tuple(self._recent)[-count:]

    def _consider(self, latest: tuple[T, ...], run: int) -> None:
        """Adopt the period that ends with `latest` if it explains more updates, or ones that the cycle lacks."""
        rotations = [latest[-shift:] + latest[:-shift] for shift in range(len(latest))]
        if self.cycle in rotations:
            self._longest_run = max(self._longest_run, run)
            return
        members = frozenset(latest)
        if run > self._longest_run or not (members <= set(self.cycle) or members in self._tried):
            self.cycle = rotations[run % len(latest)]  # It starts where the run did, as the script's loop does.
            self.change_count += 1
            self.updates_in_step = len(latest)
            self._longest_run = run
            self._tried.add(members)
