"""From each tensor's error to a Check, and its sentence."""

import math
from dataclasses import dataclass

from ..device import ranks
from ..runs.run import Check, Deviation
from ..tape.tape import Key

_SHOWN = 5


@dataclass(frozen=True)
class Error:
    key: Key
    error: float
    allowed: float

    @property
    def excess(self) -> float:
        return self.error / self.allowed if math.isfinite(self.error) else math.inf


def verdict(errors: list[Error], reference: str) -> Check:
    errors = sorted(errors, key=lambda error: error.excess, reverse=True)
    passed, identical = errors[0].excess <= 1, errors[0].error == 0
    tensors = len({error.key for error in errors})
    worst = tuple(
        Deviation(
            kind=e.key.kind, name=e.key.name, error=e.error if math.isfinite(e.error) else None, allowed=e.allowed
        )
        for e in errors[:_SHOWN]
        if e.error != 0
    )
    if not passed:
        message = _failure(worst[0], reference)
    elif identical:
        message = f"All {tensors:,} tensors are bit-identical to {reference}."
    else:
        message = f"All {tensors:,} tensors agree with {reference} within rounding."
    if ranks.agreed(not passed) and passed:
        passed, identical, message = False, False, f"Another rank differs from {reference}."
    return Check(
        passed=passed, message=message, reference=reference, bit_identical=identical, tensors=tensors, worst=worst
    )


def _failure(worst: Deviation, reference: str) -> str:
    subject = "The loss" if worst.kind == "loss" else f"The {worst.kind} of {worst.name}"
    if worst.kind == "random state":
        return f"The step draws other random numbers than {reference}."
    if worst.error is None:
        return f"{subject} is missing, or is not a finite number, here or in {reference}."
    return f"{subject} differs from {reference} by {worst.error:.2g} of its norm; {worst.allowed:.2g} is allowed."
