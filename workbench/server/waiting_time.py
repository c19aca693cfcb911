"""Estimate how long a waiting run will wait, from the time that this server's recent runs took."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from statistics import median

from .tickets import Ticket

_FIRST_ESTIMATE_S = 30.0  # For one run, until any has finished.
_RECENT_RUNS = 9
_MIN_TIME_LEFT_S = 5.0


def wait_s(ticket: Ticket, tickets: Sequence[Ticket], running_time_left_s: float | None) -> float:
    """Return the estimated time until `ticket` starts.

    `tickets` are all the server's, in order. `running_time_left_s` is the running job's own estimate, if it has one.
    """
    durations_s: dict[str | None, list[float]] = defaultdict(list)  # By network, and all of them under None.
    for other in tickets:
        if other.state == "complete" and other.duration_s is not None:
            durations_s[other.settings.network].append(other.duration_s)
            durations_s[None].append(other.duration_s)

    def expected_s(other: Ticket) -> float:
        similar_s = durations_s[other.settings.network] or durations_s[None] or [_FIRST_ESTIMATE_S]
        return median(similar_s[-_RECENT_RUNS:])

    total_s = 0.0
    for other in takewhile(lambda earlier: earlier is not ticket, tickets):
        if other.state == "waiting":
            total_s += expected_s(other)
        elif other.state == "running" and running_time_left_s is not None:
            total_s += running_time_left_s
        elif other.state == "running":
            elapsed_s = time.time() - (other.started_at_s or time.time())
            total_s += max(expected_s(other) - elapsed_s, _MIN_TIME_LEFT_S)
    return total_s
