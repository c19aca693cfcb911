"""`lanework bench --suite simulator`: show the simulator's errors on the recorded runs."""

from lanework.engine.analysis import calibration

from .. import store
from ..present import terminal
from ..present.simulator_errors import error_sentences, error_table


def print_simulator_errors() -> None:
    runs = [entry.load() for entry in store.recorded_entries()]
    comparisons = calibration.compare(runs)
    terminal.print_table(*error_table(comparisons))
    terminal.say("\n".join(error_sentences(comparisons)))
