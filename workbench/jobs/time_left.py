"""Estimates how long a job will still take."""

from collections import Counter

_MIN_DONE = 0.05
_MIN_ELAPSED_S = 3.0
_MIN_TRAINING_S = 1.0


class TimeLeft:
    """Follows a job's reports. All times are in seconds on one clock.

    Training may take a moment or hours, whatever its share of the progress bar. So its remaining steps are priced at
    the latest schedule's pace, and only the rest of the job is extrapolated from the bar.
    """

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._done = 0.0
        self._started_s: float | None = None
        self._steps: Counter[str] = Counter()
        self._training_s: dict[str, tuple[float, float]] = {}  # Each schedule's first and latest loss.

    def on_progress(self, done: float, now_s: float) -> None:
        if done > 0 and self._started_s is None:  # Waiting for the device, and loading, say nothing about the rest.
            self._started_s = now_s
        self._done = done

    def on_step(self, schedule: str, now_s: float) -> None:
        self._steps[schedule] += 1
        first_s, _ = self._training_s.get(schedule, (now_s, now_s))
        self._training_s[schedule] = (first_s, now_s)

    def estimate_s(self, now_s: float) -> float | None:
        """Return the time left, or None if it is too early to say."""
        if self._started_s is None or now_s - self._started_s < _MIN_ELAPSED_S:
            return None
        durations_s = {name: last_s - first_s for name, (first_s, last_s) in self._training_s.copy().items()}
        trained_s = sum(durations_s.values())
        if self._done < _MIN_DONE and trained_s < _MIN_TRAINING_S:
            return None
        step_s = 0.0
        for schedule, duration_s in durations_s.items():
            if self._steps[schedule] > 1:
                step_s = duration_s / (self._steps[schedule] - 1)
        steps_left = max(self._total_steps - sum(self._steps.copy().values()), 0)
        other_s = max(now_s - self._started_s - trained_s, 0.0)
        return steps_left * step_s + other_s * (1 - self._done) / max(self._done, _MIN_DONE)
