"""What a profiled script would gain, in sentences."""

from ..runs.run import Run
from ..spec.schedules import EAGER
from .figures import three_digits
from .speedup import clear_winner, factors, title_of


def gain_notes(run: Run, between_ms: float) -> list[str]:
    """`between_ms` is the script's time outside its modules, backward passes, updates and DataLoader."""
    eager, serial = run.result(EAGER), run.baseline
    assert eager
    wait_ms, own = eager.data_wait_ms or 0.0, f"The script's own step takes {three_digits(eager.step_ms)} ms."
    between_ms = min(between_ms, eager.step_ms - wait_ms)
    data = (
        "It reads no DataLoader, so its wait for data is not measured apart. About"
        if eager.data_wait_ms is None
        else f"Of that, {three_digits(wait_ms)} ms ({wait_ms / eager.step_ms:.0%}) is waiting for data, "
        "which no schedule mends. About another"
    )
    notes = [f"{own} {data} {three_digits(between_ms)} ms goes on code outside the network and the optimizer."]
    if not (serial and serial.check.passed):
        return notes
    shown = clear_winner(run) or serial
    parts = factors(run, shown)
    basis = "with fetching the batch counted as Python" if eager.data_wait_ms is None else "data aside"
    notes.append(
        f"Measured, {basis}: {title_of(shown)} takes {three_digits(shown.step_ms)} ms, and so runs at "
        f"{(eager.step_ms - wait_ms) / shown.step_ms:.2f}× the script's speed: {parts.launch or 0:.2f}× from launch "
        f"overhead and Python, {parts.rewrites or 1:.2f}× from kernels and {parts.overlap or 1:.2f}× from overlap."
    )
    least, most = (eager.step_ms / (shown.step_ms + wait_ms + kept_ms) for kept_ms in (between_ms, 0.0))
    notes.append(
        f"Predicted for the whole loop: {least:.2f}× if all the code outside the network stays as it is, "
        f"and {most:.2f}× if none of it does."
    )
    return notes
