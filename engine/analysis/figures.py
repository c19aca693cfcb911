"""Numbers in sentences."""


def three_digits(value: float) -> str:
    """Like the format `.3g`, but 3.10 keeps its zero, and 2,890 does not become 2.89e+03."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
