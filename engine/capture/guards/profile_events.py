"""Suspends a thread's profile events, so that Lanework's own code runs at full speed inside a traced step.

Changing the profile function would do the same, but from 3.12 on Python then instruments every function anew.
"""

import ctypes

_get_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))


class ProfileEvents:
    """The events of the thread that creates it. Python counts suspensions, so each must be ended exactly once."""

    def __init__(self) -> None:
        self._thread_state = _get_thread_state()
        self._is_suspended = False

    def set_suspended(self, suspended: bool) -> None:
        if suspended != self._is_suspended:
            self._is_suspended = suspended
            (_suspend if suspended else _resume)(self._thread_state)
