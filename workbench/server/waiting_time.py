"""Estimate how long a waiting run will wait, from the time that this server's recent runs took."""

import time
from collections.abc import Sequence
from statistics import median

from .tickets import Ticket

_FIRST_ESTIMATE_S = 30.0  # For one run, until any has finished.
_RECENT_RUNS = 9
_MIN_TIME_LEFT_S = 5.0


def wait_s(ticket: Ticket, tickets: Sequence[Ticket], running_time_left_s: float | None) -> float:
    """Return the estimated time until `ticket` starts.

    `tickets` are all the server's, in order. `running_time_left_s` is the running job's own estimate, if it has one.
    """
    finished = [other for other in tickets if other.state == "complete" and other.duration_s is not None]
    total_s = 0.0
    for other in tickets:
        if other is ticket:
            break
        if other.state == "waiting":
            total_s += _expected_duration_s(other, finished)
        elif other.state == "running" and running_time_left_s is not None:
            total_s += running_time_left_s
        elif other.state == "running":
            elapsed_s = time.time() - (other.started_at_s or time.time())
            total_s += max(_expected_duration_s(other, finished) - elapsed_s, _MIN_TIME_LEFT_S)
    return total_s


def _expected_duration_s(ticket: Ticket, finished: Sequence[Ticket]) -> float:
    """Return the median duration of the recent runs of the same network, or else of any."""
    similar = [other for other in finished if other.settings.network == ticket.settings.network] or finished
    durations_s = [other.duration_s or 0.0 for other in similar[-_RECENT_RUNS:]]
    return median(durations_s) if durations_s else _FIRST_ESTIMATE_S
