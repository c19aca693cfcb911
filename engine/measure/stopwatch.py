"""Times a call in a running training loop, without making the host wait for the GPU."""

import time
from contextlib import AbstractContextManager
from typing import Self

import torch


class Stopwatch(AbstractContextManager["Stopwatch"]):
    """Measures its `with` block: the time of the host or of the GPU work that it queues, whichever is longer."""

    def __init__(self, device: torch.device, started_s: float | None = None) -> None:
        """With `started_s`, a reading of `time.perf_counter`, the host's time counts from then."""
        self._earlier_start_s = started_s
        self._device = device
        self.host_s = 0.0
        self._events: list[torch.cuda.Event] = []

    def __enter__(self) -> Self:
        self._record_event()
        self._started_s = self._earlier_start_s or time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.host_s = time.perf_counter() - self._started_s
        self._record_event()

    def elapsed_s(self) -> float | None:
        """Return the time, or None while the GPU is still working on the block."""
        if not self._events:
            return self.host_s
        start, end = self._events
        return max(self.host_s, start.elapsed_time(end) / 1e3) if end.query() else None

    def _record_event(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._events.append(event)
