"""How a job in the pool asks for the GPU, or the whole machine, to itself."""

import ctypes
import time
from enum import Enum, auto
from multiprocessing.connection import Connection

_POLL_S = 0.01


class TurnMessage(Enum):
    WANTS_MACHINE = auto()
    WANTS_GPU = auto()
    HAS_TURN = auto()
    ENDS_TURN = auto()


class JobState(ctypes.Structure):
    """In memory that a job shares with the pool. It has no lock, which a suspended process could hold."""

    _fields_ = (
        ("suspended_s", ctypes.c_double),
        ("is_host_only", ctypes.c_bool),  # The job leaves the GPU alone for now.
        ("is_gpu_taken", ctypes.c_bool),  # Another job has its turn.
    )


class Turns:
    """A job's link to the pool."""

    def __init__(self, connection: Connection, state: JobState) -> None:
        self._connection = connection
        self._state = state
        self._waited_s = 0.0
        self.has_turn = False

    def share(self, sharing: bool, *, gpu_only: bool = False) -> None:
        """Let the other jobs run, or wait until they are suspended. `gpu_only` lets their host-only work go on."""
        if sharing and self.has_turn:
            self._connection.send(TurnMessage.ENDS_TURN)
        elif not (sharing or self.has_turn):
            self._connection.send(TurnMessage.WANTS_GPU if gpu_only else TurnMessage.WANTS_MACHINE)
            self._connection.recv()
        self.has_turn = not sharing

    def set_host_only(self, is_host_only: bool) -> bool:
        """Begin work that needs no GPU, or end it and wait for any other job's turn. Return the previous setting."""
        previous: bool = self._state.is_host_only
        # The pool sets its flag before it reads this one. So either it suspends this job, or this job waits.
        self._state.is_host_only = is_host_only
        started_s = self.clock_s()
        while not is_host_only and self._state.is_gpu_taken:
            time.sleep(_POLL_S)
        self._waited_s += self.clock_s() - started_s
        return previous

    def clock_s(self) -> float:
        """Read a clock that stands still while this job is held up by another's turn."""
        suspended_s: float = self._state.suspended_s
        return time.perf_counter() - suspended_s - self._waited_s
