"""Suspends, resumes or kills a benchmark's processes, any of which may have ended meanwhile."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


def signal_each(send: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    """Call `send`, such as `psutil.Process.resume`, on each of the processes that still exists."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)
