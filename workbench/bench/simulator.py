"""`lanework bench --suite simulator`: fit the simulator again, and show its errors."""

from lanework.engine.analysis import calibration
from lanework.engine.analysis.simulator import FITTED

from .. import store
from ..present import tables, terminal


def print_simulator_fit() -> None:
    runs = [entry.load() for entry in store.recorded_entries(techniques=False)]
    comparisons = calibration.compare(runs)
    terminal.say(f"In use: {FITTED}\nBest fit to the recorded runs: {calibration.fit(runs)}")
    terminal.print_table(*tables.simulator_errors(comparisons))
    terminal.say(f"Median error on networks outside the fit: {calibration.unseen_median_error(comparisons):.1%}")
