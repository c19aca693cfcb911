"""Postpones Python signal handlers while the weights hold values that no real step gave.

A handler runs between any two bytecodes of the main thread. One that saves a checkpoint on SIGTERM would otherwise save
the state of a trial step, or of half an update.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar

from ..activity import Activity, observing

T = TypeVar("T")

# The signals by which people and job schedulers ask for a checkpoint. Looking at all would slow a replay down.
CHECKPOINT_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
    if hasattr(signal, name)
)


class _Interrupted(BaseException):
    """Unwinds trial work, which restores the state, so that a postponed handler can run."""


@contextmanager
def postponing_signals(
    numbers: Iterable[int] = CHECKPOINT_SIGNALS, on_signal: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Run the handlers of these signals only when the block has ended. Only the main thread can do so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    received: dict[int, FrameType | None] = {}

    def postpone(number: int, frame: FrameType | None) -> None:
        received[number] = frame
        on_signal()

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as stack:  # Every handler runs, even if another raises.
            for number, frame in reversed(received.items()):
                stack.callback(handlers[number], number, frame)


def run_trial(work: Callable[[], T]) -> T:
    """Return `work()`, which trains on trial and restores the state however it ends. Handlers see only the real state.

    Such work can take minutes, which a job that is told to stop does not have. So a signal interrupts it at the next
    safe point, and it starts again if the handler returns. That happens only once, or a timer could keep it from
    ever finishing.
    """
    # Ctrl+C's default handler only raises, which unwinds the work before any of the user's code runs.
    numbers = [n for n in signal.valid_signals() if signal.getsignal(n) is not signal.default_int_handler]
    is_signalled = False
    activity = None

    def on_signal() -> None:
        nonlocal is_signalled
        is_signalled = True
        if activity is Activity.FUSING:  # Inductor is slow, and changes no state.
            interrupt()

    def on_activity(started: Activity, _: str) -> None:
        nonlocal activity
        activity = started
        if is_signalled:
            interrupt()

    def interrupt() -> None:
        nonlocal activity
        activity = None
        raise _Interrupted

    other_numbers = set(numbers).difference(CHECKPOINT_SIGNALS)
    with postponing_signals(other_numbers), postponing_signals(set(numbers) - other_numbers, on_signal):
        try:
            with observing(on_activity):
                return work()
        except _Interrupted:
            pass
        finally:
            activity = None
    with postponing_signals(numbers):
        return work()
