"""Format numbers and nouns for use in sentences."""

from collections.abc import Iterable

from ..runs.run import Run


def three_digits(value: float) -> str:
    """Format like `.3g`, except that 3.10 keeps its zero and 2,890 does not become 2.89e+03."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def as_ms(time_us: float) -> str:
    """Format a time in microseconds as milliseconds, with the unit."""
    return f"{three_digits(time_us / 1e3)} ms"


def count(number: int, noun: str) -> str:
    """Return "1 kernel" or "2,000 kernels"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def in_prose(names: Iterable[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    *others, last = list(names) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def lane_noun(run: Run) -> str:
    """Return what a lane is on the run's device."""
    return "stream" if run.device.type == "cuda" else "thread"
