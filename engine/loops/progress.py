"""Tells the user on standard error what `accelerate` is doing, when compiling takes long enough to notice."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..activity import Activity, logger, observing

_QUIET_S = 3.0


@contextmanager
def showing_progress(name: str) -> Iterator[None]:
    """Print each activity in the block, once the block has taken a few seconds.

    If the `lanework` logger has been given a level, nothing is printed, and the records go to logging alone.
    """
    if logger.level != logging.NOTSET:
        yield
        return
    started = time.perf_counter()
    current = "compiling"
    is_slow = threading.Event()

    def show(text: str) -> None:
        print(f"Lanework, {name} ({time.perf_counter() - started:.0f} s): {text}", file=sys.stderr, flush=True)

    def on_activity(_: Activity, description: str) -> None:
        nonlocal current
        current = description
        if is_slow.is_set():
            show(description)

    def on_timeout() -> None:
        is_slow.set()
        show(current)

    timer = threading.Timer(_QUIET_S, on_timeout)
    timer.start()
    try:
        with observing(on_activity):
            yield
    finally:
        timer.cancel()
        timer.join()
    if is_slow.is_set():
        show("ready to replay")
