"""Turns the errors of individual tensors into a Check, with its message."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..device import ranks
from ..runs.run import Check, Deviation
from ..tape.tape import Key

_DEVIATIONS_KEPT = 5


@dataclass(frozen=True)
class TensorError:
    """How far one tensor is from its reference, and how far it may be. Both are relative to its norm."""

    key: Key
    error: float
    allowed: float

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed. Above 1, the check fails."""
        return self.error / self.allowed if math.isfinite(self.error) else math.inf

    def as_deviation(self) -> Deviation:
        error = self.error if math.isfinite(self.error) else None
        return Deviation(kind=self.key.kind, name=self.key.name, error=error, allowed=self.allowed)


def verdict(errors: Sequence[TensorError], reference: str) -> Check:
    """Return the Check for these errors. It fails on every rank if it fails on one."""
    errors = sorted(errors, key=lambda error: error.excess, reverse=True)
    passed = errors[0].excess <= 1
    identical = errors[0].error == 0
    tensors = len({error.key for error in errors})
    worst = tuple(error.as_deviation() for error in errors[:_DEVIATIONS_KEPT] if error.error != 0)
    if not passed:
        message = _describe_failure(worst[0], reference)
    elif identical:
        message = f"All {tensors:,} tensors are bit-identical to {reference}."
    else:
        message = f"All {tensors:,} tensors agree with {reference} within rounding."
    if ranks.max_over_ranks(not passed) and passed:
        return Check(passed=False, message=f"Another rank differs from {reference}.", reference=reference)
    return Check(
        passed=passed, message=message, reference=reference, bit_identical=identical, tensors=tensors, worst=worst
    )


def chain_checks(recording: Check, segments: Sequence[Check]) -> Check:
    """Return a schedule's check against the real step, from the two comparisons that lead there.

    `segments` compare each compiled segment with its recording, and `recording` compares that with the real step.
    """
    weakest = min(segments, key=lambda check: (check.passed, check.bit_identical, -check.tensors), default=recording)
    if not weakest.passed:
        return weakest
    if weakest.bit_identical:
        return recording
    closeness = "is bit-identical to" if recording.bit_identical else "agrees within rounding with"
    message = f"{weakest.message} The recording {closeness} {recording.reference}."
    return weakest.model_copy(update={"message": message, "reference": recording.reference})


def _describe_failure(worst: Deviation, reference: str) -> str:
    if worst.kind == "random state":
        return f"The step draws different random numbers from {reference}."
    subject = "The loss" if worst.kind == "loss" else f"The {worst.kind} of {worst.name}"
    if worst.error is None:
        return f"{subject} is missing, or is not a finite number, here or in {reference}."
    return f"{subject} differs from {reference} by {worst.error:.2g} of its norm; {worst.allowed:.2g} is allowed."
