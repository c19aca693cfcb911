"""`lanework bench --suite simulator`: fit the simulator again, and show its errors."""

from lanework.engine.analysis import calibration
from lanework.engine.analysis.simulator import FITTED

from .. import store
from ..present import terminal
from ..present.simulator_errors import error_sentences, error_table


def print_simulator_fit() -> None:
    """Print the best fit to the recorded runs, and the errors of the parameters in use."""
    runs = [entry.load() for entry in store.recorded_entries()]
    comparisons = calibration.compare(runs)
    terminal.say(f"In use: {FITTED}\nBest fit to the recorded runs: {calibration.fit(runs)}")
    terminal.print_table(*error_table(comparisons))
    terminal.say("\n".join(error_sentences(comparisons)))
