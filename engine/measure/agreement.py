"""The numerical check: does a schedule's step do what eager PyTorch does from the same start?

Weights are never compared: beside them, a lost update is smaller than bf16's rounding. Each gradient
and each update is measured against its own norm instead.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import torch

from ..device import ranks
from ..recording.step import Snapshot, Step
from ..runs.run import Check, Deviation
from ..runtime.executor import Executor
from ..spec.settings import Precision
from ..tape.tape import Key, Tensors
from .distances import distances_between, minus, norms_of, of_kinds, scales_of, whole_gradient_error

TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3}
UPDATE_TOLERANCE = 1e-5
# Some kernels add in no fixed order. A tensor may differ by this many times what eager differs from
# itself, but by no more than this share of the whole gradient.
_NOISE_FACTOR, _NOISE_REPEATS, _NOISE_CEILING = 4.0, 6, 0.1
# Other kernels round otherwise, and a deep network magnifies that. The yardstick is how far eager moves when each
# weight is off by about one rounding error: bf16's, TF32's, or a few of fp32's, as a long sum has.
_NUDGES = {("bf16", "cuda"): 2**-8, ("bf16", "cpu"): 2**-8, ("fp32", "cuda"): 2**-11, ("fp32", "cpu"): 2**-20}
_NUDGES |= {("fp16", "cuda"): 2**-11, ("fp16", "cpu"): 2**-11}
_WHOLE_GRADIENT_FACTOR, _CHAOTIC = 2.0, 0.25
_SHOWN = 5
_PASSES, _UPDATES = ("loss", "result", "gradient", "buffer", "random state"), ("update", "optimizer state")


Runner = Callable[[], Tensors]  # Takes one step, and gives its outputs.


@dataclass(frozen=True)
class _Error:
    key: Key
    error: float
    allowed: float

    @property
    def excess(self) -> float:
        return self.error / self.allowed if math.isfinite(self.error) else math.inf


def check_against_step(
    step: Step, executor: Executor, fragments: int = 1, without_overlap: Executor | None = None
) -> Check:
    """Compare two steps. The second starts where the first ended, so momentum is not zero.

    A schedule with other kernels than eager's gives those kernels, run one at a time, as `without_overlap`.
    It must match them as strictly as others match eager, and match eager as closely as rounding allows.
    """
    tolerance, nudge = TOLERANCE[step.precision], _NUDGES[step.precision, step.device.type]
    eager = partial(step.run, fragments)
    reference = step.reference + (f" accumulating {fragments} fragments" if fragments > 1 else "")
    strict: list[_Error] = []
    rounded: list[_Error] = []
    wholes = []
    for batch in islice(step.batches(), 2, 4):  # The tape was recorded on the first two.
        step.load(batch)
        before = step.snapshot()
        actual = _outcome(step, executor.run, before)
        if without_overlap:
            errors, *whole = _compare_within_rounding(step, eager, before, actual, tolerance, nudge)
            rounded += errors
            wholes.append(whole)
        strict += _compare_strictly(step, without_overlap.run if without_overlap else eager, before, actual, tolerance)
    if not without_overlap:
        return _verdict(strict, reference)
    own, check = _verdict(strict, "the same kernels run one at a time"), _verdict(rounded, reference)
    if not (own.passed and check.passed):
        return check if own.passed else own
    gradient_error, rounding_error = max(wholes)
    closeness = (
        f"They are also bit-identical to {reference}."
        if check.bit_identical
        else f"The whole gradient differs from {reference} by {gradient_error:.2g} of its norm, "
        f"where one rounding error in each weight moves it by {rounding_error:.2g}."
    )
    if rounding_error > _CHAOTIC and not check.bit_identical:
        closeness += " That is so far that eager constrains little but the loss, the buffers and the last layers."
    facts: dict[str, object] = {
        "gradient_error": gradient_error,
        "rounding_error": rounding_error,
        "tensors": own.tensors,
    }
    facts |= {"message": f"{own.message} {closeness}", "bit_identical": own.bit_identical and check.bit_identical}
    return check.model_copy(update=facts)


def check_outcome(real: Tensors, replay: Runner, precision: Precision, reference: str) -> Check:
    """For a real step that cannot be repeated. It is the replay that shows how much the kernels vary."""
    replayed = replay()
    repeats = (replay() for _ in range(_NOISE_REPEATS))
    return _verdict(_compare_passes(real, replayed, repeats, TOLERANCE[precision], _ceiling(replayed)), reference)


def fragment_error(step: Step, fragments: int) -> float:
    """How far cutting the batch moves the whole gradient in eager PyTorch, relative to its norm."""
    step.load(next(step.batches()))
    before = step.snapshot()
    whole, cut = (_outcome(step, partial(step.run, count), before) for count in (1, fragments))
    return whole_gradient_error(cut, whole)


def _compare_strictly(
    step: Step, reference: Runner, before: Snapshot, actual: Tensors, tolerance: float
) -> list[_Error]:
    expected = _outcome(step, reference, before)
    repeats = (_outcome(step, reference, before) for _ in range(_NOISE_REPEATS))
    passes = _compare_passes(actual, expected, repeats, tolerance, _ceiling(expected))
    if any(error.error != 0 for error in passes):
        expected = _update_from(step, before, actual)
    return passes + _compare_updates(of_kinds(actual, *_UPDATES), of_kinds(expected, *_UPDATES))


def _compare_within_rounding(
    step: Step, eager: Runner, before: Snapshot, actual: Tensors, tolerance: float, nudge: float
) -> tuple[list[_Error], float, float]:
    """Also gives the whole gradient's error, and how far rounding moves it."""
    expected = _outcome(step, eager, before)
    moved: list[float] = []

    def nudged_outcomes() -> Iterator[Tensors]:
        for index in range(_NOISE_REPEATS):
            # Each nudge is tried both ways, so that a ReLU on the edge tips over in one of them.
            outcome = _outcome(step, eager, _nudged(before, nudge * (-1) ** index, seed=index // 2))
            moved.append(whole_gradient_error(outcome, expected))
            yield outcome

    outcomes, whole = nudged_outcomes(), whole_gradient_error(actual, expected)
    errors = _compare_passes(actual, expected, chain(list(islice(outcomes, 2)), outcomes), tolerance, math.inf)
    rounding = max(filter(math.isfinite, moved), default=0.0)
    errors.append(_Error(Key("gradient", "all weights together"), whole, tolerance + _WHOLE_GRADIENT_FACTOR * rounding))
    updates = of_kinds(_update_from(step, before, actual), *_UPDATES)
    return errors + _compare_updates(of_kinds(actual, *_UPDATES), updates), whole, rounding


def _ceiling(outcome: Tensors) -> float:
    return _NOISE_CEILING * math.hypot(*norms_of(of_kinds(outcome, "gradient")).values())


def _nudged(snapshot: Snapshot, size: float, seed: int) -> Snapshot:
    tensors = dict(snapshot.tensors)
    generator = torch.Generator(next(iter(tensors.values())).device).manual_seed(seed)
    for key, tensor in of_kinds(tensors, "parameter").items():
        if tensor.is_floating_point():
            tensors[key] = tensor * (1 + size * torch.empty_like(tensor).uniform_(-1, 1, generator=generator))
    return replace(snapshot, tensors=tensors)


def _verdict(errors: list[_Error], reference: str) -> Check:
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


def _outcome(step: Step, run: Runner, before: Snapshot) -> Tensors:
    step.restore(before)
    return {key: tensor.clone() for key, tensor in run().items()} | _changes(step, before)


def _changes(step: Step, before: Snapshot) -> Tensors:
    changes: Tensors = {}
    for (kind, name), tensor in step.state().items():
        start = before.tensors.get(Key(kind, name))
        start = start if tensor.is_floating_point() and kind != "optimizer state" else None
        changes[Key("update" if kind == "parameter" else kind, name)] = (
            tensor.clone() if start is None else minus(tensor, start)
        )
    for number, generator in enumerate(before.random):
        changes[Key("random state", f"generator {number}")] = generator.get_state().to(step.device)
    return changes


def _compare_passes(
    actual: Tensors, expected: Tensors, repeats: Iterable[Tensors], tolerance: float, ceiling: float
) -> list[_Error]:
    """The loss, gradients and buffers. The reference's own noise is measured only while it is needed."""
    expected = of_kinds(expected, *_PASSES)
    scales, distances = scales_of(expected), distances_between(of_kinds(actual, *_PASSES), expected)
    noise = dict.fromkeys(distances, 0.0)

    def errors() -> list[_Error]:
        return [
            _Error(key, distance / scale, tolerance + min(_NOISE_FACTOR * noise[key], ceiling) / scale)
            for key, distance in distances.items()
            for scale in [scales.get(key, 1.0)]
        ]

    more = iter(repeats)
    while ranks.agreed(any(1 < error.excess < math.inf for error in errors())) and (again := next(more, None)):
        for key, distance in distances_between(of_kinds(again, *_PASSES), expected).items():
            noise[key] = max(noise.get(key, 0.0), distance if math.isfinite(distance) else 0.0)
    return errors()


def _update_from(step: Step, before: Snapshot, actual: Tensors) -> Tensors:
    """What eager's optimizer makes of the schedule's own gradients.

    Once gradients differ by rounding, eager's updates are no yardstick: Adam turns the noise in a
    zero gradient into a full step of either sign.
    """
    step.restore(before)
    return _changes(step, before) if step.update_with(actual) else actual


def _compare_updates(actual: Tensors, expected: Tensors) -> list[_Error]:
    norms, distances = norms_of(expected), distances_between(actual, expected)
    return [_Error(key, distance / (norms.get(key) or 1e-30), UPDATE_TOLERANCE) for key, distance in distances.items()]
