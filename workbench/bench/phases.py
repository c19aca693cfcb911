"""Processes that work one at a time, except in phases that they all share."""

from contextlib import suppress
from multiprocessing.context import SpawnContext
from threading import BrokenBarrierError


class Phases:
    """Give each process a copy. None works alone while another is in a shared phase, however early some end."""

    def __init__(self, context: SpawnContext, processes: int) -> None:
        self._alone, self._meeting = context.Lock(), context.Barrier(processes)
        self._working = context.Value("i", processes)
        self._sharing = False

    def begin(self) -> None:
        self._alone.acquire()

    def share(self, sharing: bool) -> None:
        """Enter a shared phase, or leave it and wait until this process may work alone."""
        if sharing == self._sharing:
            return
        self._sharing = sharing
        if sharing:
            self._alone.release()
        self._meeting.wait()
        if not sharing:
            self._alone.acquire()

    def end(self) -> None:
        """Returns once all have ended. Until then it attends each meeting, as the others wait for it there."""
        if not self._sharing:
            self._alone.release()
        with self._working.get_lock():
            self._working.value -= 1
            if not self._working.value:
                self._meeting.abort()
        with suppress(BrokenBarrierError):
            while True:
                self._meeting.wait()
