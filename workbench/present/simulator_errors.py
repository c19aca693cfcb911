"""Describes the simulator's prediction error, for the What if page and the simulator's benchmark."""

from collections.abc import Sequence

from lanework.engine.analysis.calibration import SimulatedCase, errors_of

from .tables import Table
from .wording import count, number, percent


def error_sentences(comparisons: Sequence[SimulatedCase]) -> list[str]:
    """Return the median and worst error: overall, and on the cases that were replanned."""
    overall = errors_of(comparisons)
    worst = overall.worst.case
    sentences = [
        f"Over all {count(overall.count, 'measured step time')} that What if can predict, the median error is "
        f"{percent(overall.median, 1)}. The worst is {overall.worst.error:+.1%}, for {worst.network} under "
        f"{worst.schedule} on {count(worst.lanes, 'stream')}."
    ]
    if replanned := [comparison for comparison in comparisons if comparison.case.replanned]:
        errors = errors_of(replanned)
        sentences.append(
            f"{errors.count} of them come from a sweep, and were replanned for a different number of streams: "
            f"median {percent(errors.median, 1)}, worst {errors.worst.error:+.1%}."
        )
    return sentences


def error_table(comparisons: Sequence[SimulatedCase]) -> Table:
    """Return a row for each prediction, with the largest error first."""
    rows = []
    for comparison in sorted(comparisons, key=lambda comparison: abs(comparison.error), reverse=True):
        case = comparison.case
        rows.append(
            [
                case.network,
                f"{case.schedule}, {case.fragments} fragments" if case.fragments > 1 else case.schedule,
                str(case.batch),
                f"{case.lanes} (swept)" if case.replanned else str(case.lanes),
                number(case.measured_ms),
                number(comparison.predicted_ms),
                f"{comparison.error:+.1%}",
            ]
        )
    headers = ["Network", "Schedule", "Batch", "Streams", "Measured (ms)", "Predicted (ms)", "Error"]
    return Table(headers, rows)
