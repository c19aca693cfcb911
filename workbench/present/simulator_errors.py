"""How far the simulator's predictions lie from measurements, for What if and its benchmark alike."""

from collections.abc import Sequence

from lanework.engine.analysis.calibration import Comparison, errors_of

from .tables import Table
from .wording import count, number, percent


def error_sentences(comparisons: Sequence[Comparison]) -> list[str]:
    every = errors_of(comparisons)
    worst = every.worst.case
    sentences = [
        f"Over all {count(every.count, 'measured step time')} that What if can predict, the median error is "
        f"{percent(every.median, 1)}. The worst is {every.worst.error:+.1%}, for {worst.network} under "
        f"{worst.schedule} on {count(worst.lanes, 'lane')}."
    ]
    groups = {
        "were not used to fit the simulator": [one for one in comparisons if not one.case.fitted],
        "are for another lane count than the plan's own, which a sweep measured": [
            one for one in comparisons if one.case.replanned
        ],
    }
    for words, some in groups.items():
        if some:
            errors = errors_of(some)
            sentences.append(
                f"{errors.count} of them {words}: median {percent(errors.median, 1)}, worst {errors.worst.error:+.1%}."
            )
    return sentences


def error_table(comparisons: Sequence[Comparison]) -> Table:
    """The worst first."""
    return Table(
        ["Network", "Schedule", "Batch", "Lanes", "Measured (ms)", "Predicted (ms)", "Error", "In the fit"],
        [
            [
                one.case.network,
                one.case.schedule + (f", {one.case.fragments} fragments" if one.case.fragments > 1 else ""),
                str(one.case.batch),
                f"{one.case.lanes}{' (swept)' * one.case.replanned}",
                number(one.case.measured_ms),
                number(one.predicted_ms),
                f"{one.error:+.1%}",
                "yes" if one.case.fitted else "no",
            ]
            for one in sorted(comparisons, key=lambda one: -abs(one.error))
        ],
    )
