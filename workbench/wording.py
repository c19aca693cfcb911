"""How figures are written, the same in the terminal, on the page and in reports."""

from lanework.engine.results import Check, Run, Timing

NOT_AVAILABLE = "not available"
DASH = "–"


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return DASH
    digits = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.9995 else 3
    return f"{value:,.{digits}f} {unit}".rstrip()


def times(value: float | None) -> str:
    return DASH if value is None else f"{value:.2f}×"


def percent(share: float | None, digits: int = 0) -> str:
    return DASH if share is None else f"{share:.{digits}%}"


def interval(timing: Timing) -> str:
    if timing.speedup_interval is None or timing.speedup_interval == (1, 1):
        return DASH
    low, high = timing.speedup_interval
    digits = 3 if high - low < 0.02 else 2
    return f"{low:.{digits}f}–{high:.{digits}f}"


def check_word(check: Check) -> str:
    return "FAILED" if not check.passed else "bit-identical" if check.bit_identical else "within rounding"


def shape(sizes: tuple[int, ...] | None) -> str:
    return DASH if sizes is None else "×".join(map(str, sizes)) or "scalar"


def hardware(run: Run) -> str:
    device = run.device
    return device.name if device.type == "cuda" else f"CPU threads, {device.cores} cores of {device.name}"


def setup(run: Run) -> str:
    settings, workload = run.settings, run.workload
    data = "synthetic data (random numbers)" if workload.synthetic else f"{workload.data} data"
    words = [f"batch {settings.batch}", settings.precision, settings.optimizer, data]
    return ", ".join([*words, "trimmed"] if settings.trimmed else words)
