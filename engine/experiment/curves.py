"""Loss curves that part. The check takes two steps on equal terms; a whole training magnifies any difference at all."""

from collections.abc import Sequence

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER


def with_honest_curves(run: Run) -> Run:
    """A schedule stays bit-identical only if its whole curve is. Where curves part by rounding, a note says why."""
    reference = run.result(EAGER) or run.baseline
    parted = {
        result.schedule: (step, _cause(run, result))
        for result in run.results
        if reference and result.check.passed and (step := _first_difference(result.losses, reference.losses))
    }
    if not (reference and parted):
        return run

    def honest(result: ScheduleResult) -> ScheduleResult:
        if result.schedule not in parted or not result.check.bit_identical:
            return result
        step, cause = parted[result.schedule]
        message = f"Over two steps on equal terms, every tensor equals that of {result.check.reference}. "
        message += f"In training, its losses part from {reference.schedule}'s at step {step}, because {cause}."
        return result.model_copy(
            update={"check": result.check.model_copy(update={"bit_identical": False, "message": message})}
        )

    by_cause: dict[str, list[str]] = {}
    for result in run.results:
        if result.schedule in parted and result.same_maths:  # Other maths has a note of its own.
            by_cause.setdefault(parted[result.schedule][1], []).append(result.schedule)
    reasons = " ".join(f"For {' and '.join(names)}, {cause}." for cause, names in by_cause.items())
    note = f"Losses and accuracies part from {reference.schedule}'s by rounding, which training magnifies. {reasons}"
    return run.model_copy(
        update={"results": tuple(map(honest, run.results)), "notes": (*run.notes, *[note] * bool(reasons))}
    )


def _first_difference(losses: Sequence[float | None], others: Sequence[float | None]) -> int | None:
    return next((step for step, (one, other) in enumerate(zip(losses, others, strict=False), 1) if one != other), None)


def _cause(run: Run, result: ScheduleResult) -> str:
    if result.maths_note:
        return result.maths_note
    if result.check.gradient_error:
        return "other kernels run than eager's"
    if result.fragments > run.settings.accumulate:
        return "the gradient is added up over fragments"
    if run.device.type == "cpu":
        return "each lane has fewer threads, so sums are added in another order"
    advice = "" if run.settings.deterministic else " (--deterministic picks others, at some cost in speed)"
    return f"some GPU kernels add in no fixed order, even from one eager run to the next{advice}"
