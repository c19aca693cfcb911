"""Describe how much faster a profiled script could run."""

from ..runs.run import Run
from ..spec.schedules import EAGER
from .figures import three_digits
from .speedup import clear_winner, factors, title_of


def gain_notes(run: Run, between_ms: float) -> list[str]:
    """Return notes on where the script's step goes, the measured speedup, and the speedup predicted for its loop.

    `between_ms` is the time per step outside the script's modules, backward passes, updates and DataLoader.
    """
    eager, serial = run.result(EAGER), run.baseline
    assert eager
    wait_ms = eager.data_wait_ms or 0.0
    between_ms = min(between_ms, eager.step_ms - wait_ms)
    if eager.data_wait_ms is None:
        data = "It reads no DataLoader, so its wait for data is not measured separately. About"
        basis = "with fetching the batch counted as Python"
    else:
        data = (
            f"Of that, {three_digits(wait_ms)} ms ({wait_ms / eager.step_ms:.0%}) is waiting for data, "
            "which no schedule fixes. About another"
        )
        basis = "data aside"
    notes = [
        f"The script's own step takes {three_digits(eager.step_ms)} ms. {data} {three_digits(between_ms)} ms "
        "is spent in code outside the network and the optimizer."
    ]
    if not (serial and serial.check.passed):
        return notes

    fastest = clear_winner(run) or serial
    gains = factors(run, fastest)
    notes.append(
        f"Measured, {basis}: {title_of(fastest)} takes {three_digits(fastest.step_ms)} ms, and so runs at "
        f"{(eager.step_ms - wait_ms) / fastest.step_ms:.2f}× the script's speed: {gains.launch or 0:.2f}× from launch "
        f"overhead and Python, {gains.rewrites or 1:.2f}× from kernels and {gains.overlap or 1:.2f}× from overlap."
    )
    lowest_speedup = eager.step_ms / (fastest.step_ms + wait_ms + between_ms)
    highest_speedup = eager.step_ms / (fastest.step_ms + wait_ms)
    notes.append(
        f"Predicted for the whole loop: {lowest_speedup:.2f}× if all the code outside the network stays as it is, "
        f"and {highest_speedup:.2f}× if all of it goes."
    )
    return notes
