"""Reports what the engine is doing, through the `lanework` logger.

Each activity is logged at INFO level, with the `Activity` in the record's `activity` attribute. DEBUG level adds why a
call missed the cache, and the tape after each rewrite.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

logger = logging.getLogger("lanework")


class Activity(Enum):
    LOADING = auto()
    CAPTURING = auto()
    FUSING = auto()
    PLANNING = auto()
    SEARCHING = auto()
    CHECKING = auto()
    TRAINING = auto()
    CHOOSING_ALGORITHMS = auto()
    STARTING_BASELINE = auto()
    TIMING = auto()
    TRACING = auto()


ActivityObserver = Callable[[Activity, str], None]

_observers: ContextVar[tuple[ActivityObserver, ...]] = ContextVar("observers", default=())


def report(activity: Activity, description: str) -> None:
    """Announce that an activity begins. It lasts until the next one is announced."""
    logger.info(description, extra={"activity": activity})
    for observer in _observers.get():
        observer(activity, description)


@contextmanager
def observing(observer: ActivityObserver) -> Iterator[None]:
    """Call `observer` for each activity that this thread announces in the block, whatever the log level."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)
