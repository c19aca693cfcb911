"""Loss curves that diverge from eager's.

The numerical check compares single steps from the same state. A whole training magnifies any difference at all, so
curves may diverge although the check has passed. Rounding is blamed only if the first difference is of its size.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from ..spec.settings import Precision

# The largest first difference that counts as rounding, relative to the loss. fp32's allows for TF32.
_MAX_ROUNDING = {"fp32": 0.01, "bf16": 0.05, "fp16": 0.05}


@dataclass(frozen=True)
class CurveDivergence:
    step: int  # The first step whose losses differ, counted from 1.
    size: float  # Of that difference, relative to the loss.

    def is_rounding(self, precision: Precision) -> bool:
        return self.size <= _MAX_ROUNDING[precision]


def first_divergence(losses: Sequence[float | None], reference: Sequence[float | None]) -> CurveDivergence | None:
    for step, (loss, expected) in enumerate(zip(losses, reference, strict=False), 1):
        if loss is None or expected is None:  # A loss that is not finite fails the run by itself.
            return None
        if loss != expected:
            scale = max(abs(loss), abs(expected), abs(reference[0] or 0.0))
            return CurveDivergence(step, abs(loss - expected) / scale)
    return None


def explain_diverging_curves(run: Run) -> Run:
    """Return the run with a note on each curve that diverges, or with a failure if rounding cannot explain that.

    A schedule stays bit-identical only if its whole curve is.
    """
    reference = run.result(EAGER) or run.baseline
    if reference is None:
        return run
    results = []
    failures = []
    schedules_by_cause: dict[str, list[str]] = defaultdict(list)
    largest = 0.0
    for result in run.results:
        divergence = first_divergence(result.losses, reference.losses) if not result.failed_check else None
        if divergence is None or result.check is None:
            results.append(result)
            continue
        sentence = f"In training, its losses diverge from {reference.schedule}'s at step {divergence.step}"
        update: dict[str, object] = {"bit_identical": False}
        if result.maths_note:
            sentence += f", because {result.maths_note}."
        elif divergence.is_rounding(run.settings.precision):
            cause = _source_of_rounding(run, result)
            schedules_by_cause[cause].append(result.schedule)
            largest = max(largest, divergence.size)
            sentence += f", by {divergence.size:.1g} of the loss: {cause}."
        else:
            sentence += f", by {divergence.size:.0%} at once, which is more than rounding explains."
            failures.append(f"{result.schedule}: {sentence} The step may depend on something that no guard sees.")
            update |= {"passed": False, "message": sentence}
        if result.check.bit_identical:
            agreement = f"On single steps, every tensor equals that of {result.check.reference}."
            update["message"] = f"{agreement} {sentence}"
        results.append(result.model_copy(update={"check": result.check.model_copy(update=update)}))

    run = run.model_copy(update={"results": tuple(results)})
    if schedules_by_cause:
        causes = " ".join(f"For {' and '.join(names)}, {cause}." for cause, names in schedules_by_cause.items())
        note = (
            f"Losses and accuracies diverge from {reference.schedule}'s. The first difference is at most {largest:.1g} "
            f"of the loss, the size of rounding errors, and training magnifies it. {causes}"
        )
        run = run.model_copy(update={"notes": (*run.notes, note), "loss_notes": (note,)})
    if failures:
        run = run.model_copy(update={"status": "failed", "error": "\n".join(filter(None, [run.error, *failures]))})
    return run


def _source_of_rounding(run: Run, result: ScheduleResult) -> str:
    """Name a source of rounding differences that the run is known to have."""
    assert result.check
    if result.check.gradient_error:
        return "its kernels round differently from eager's"
    if result.fragments > run.settings.accumulate:
        return "the gradient is added up over fragments"
    if run.device.type == "cpu":
        if result.lanes > 1 and (run.device.cores or 1) > 1:
            return "each lane has fewer threads, so sums are added in another order"
        return "no source of rounding was found"
    advice = "" if run.settings.deterministic else " (--deterministic avoids such kernels, at some cost in speed)"
    if not result.check.bit_identical:
        return f"the same GPU kernels gave different bits when the check ran them twice{advice}"
    return f"the check saw no difference, but some GPU kernels add in no fixed order{advice}"
