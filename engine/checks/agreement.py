"""The numerical check: does a schedule's step do what eager PyTorch does from the same start?

Weights are never compared: beside them, a lost update is smaller than bf16's rounding. Each gradient
and each update is measured against its own norm instead.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch

from ..capture.step import Snapshot, Step
from ..device import ranks
from ..runs.run import Check
from ..runtime.executor import Executor
from ..spec.settings import Precision
from ..tape.tape import Key, Tape, Tensors
from .distances import distances_between, norms_of, of_kinds, scales_of, whole_gradient_error
from .local_check import ROUNDING, LocalCheck
from .outcome import Runner, changes_since, outcome_of
from .verdict import Error, verdict
from .zero_gradients import zero_gradients

TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3}
UPDATE_TOLERANCE = 1e-5
# Some kernels add in no fixed order. A tensor may differ by this many times what eager differs from
# itself, but by no more than this share of the whole gradient.
_NOISE_FACTOR, _NOISE_REPEATS, _NOISE_CEILING = 4.0, 6, 0.1
# Other kernels round otherwise, and a deep network magnifies that. End to end, the yardstick is how far eager moves
# when each weight is off by about one rounding error.
_WHOLE_GRADIENT_FACTOR = 2.0
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PASSES, _UPDATES = ("loss", "result", "gradient", "buffer", "random state"), ("update", "optimizer state")


def check_against_step(
    step: Step,
    executor: Executor,
    fragments: int = 1,
    without_overlap: Executor | None = None,
    tape: Tape | None = None,
) -> Check:
    """Compare two steps. The second starts where the first ended, so momentum is not zero.

    A schedule with other kernels than eager's gives those kernels, run one at a time, as `without_overlap`.
    It must match them as strictly as others match eager, and match eager as closely as rounding allows.
    If rewrites put those kernels on its `tape`, each stretch of them is also checked on eager's inputs.
    """
    tolerance, nudge = TOLERANCE[step.precision], ROUNDING[_DTYPES[step.precision], step.device.type]
    eager = partial(step.run, fragments)
    reference = step.reference + (f" accumulating {fragments} fragments" if fragments > 1 else "")
    strict: list[Error] = []
    rounded: list[Error] = []
    wholes, exact = [], tape and tape.exact
    zeros = zero_gradients(step, exact) if exact and without_overlap else set()
    for batch in islice(step.batches(), 2, 4):  # The tape was recorded on the first two.
        step.load(batch)
        before = step.snapshot()
        actual = outcome_of(step, executor.run, before)
        if without_overlap:
            errors, *whole = _compare_within_rounding(step, eager, before, actual, tolerance, nudge)
            # A running mean or a gradient that is truly zero is all rounding. The local check has a yardstick for that.
            rounded += [one for one in errors if not (exact and (one.key.kind == "buffer" or one.key in zeros))]
            wholes.append(whole)
        strict += _compare_strictly(step, without_overlap.run if without_overlap else eager, before, actual, tolerance)
    if not without_overlap:
        return verdict(strict, reference)
    own, check = verdict(strict, "the same kernels run one at a time"), verdict(rounded, reference)
    if not own.passed:
        return own
    local = None
    if tape and exact and not check.bit_identical:
        step.restore(before)
        local = LocalCheck(step, exact).check(tape)
    if failed := next((one for one in (local, check) if one and not one.passed), None):
        return failed
    gradient_error, rounding_error = max(wholes)
    closeness = (
        f"They are also bit-identical to {reference}."
        if check.bit_identical
        else f"The whole gradient differs from {reference} by {gradient_error:.2g} of its norm, "
        f"where one rounding error in each weight moves it by {rounding_error:.2g}."
    )
    closeness = f"{local.message} {closeness}" if local else closeness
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
    return verdict(_compare_passes(real, replayed, repeats, TOLERANCE[precision], _ceiling(replayed)), reference)


def fragment_error(step: Step, fragments: int) -> float:
    """How far cutting the batch moves the whole gradient in eager PyTorch, relative to its norm."""
    step.load(next(step.batches()))
    before = step.snapshot()
    whole, cut = (outcome_of(step, partial(step.run, count), before) for count in (1, fragments))
    return whole_gradient_error(cut, whole)


def _compare_strictly(
    step: Step, reference: Runner, before: Snapshot, actual: Tensors, tolerance: float
) -> list[Error]:
    expected = outcome_of(step, reference, before)
    repeats = (outcome_of(step, reference, before) for _ in range(_NOISE_REPEATS))
    passes = _compare_passes(actual, expected, repeats, tolerance, _ceiling(expected))
    if any(error.error != 0 for error in passes):
        expected = _update_from(step, before, actual)
    return passes + _compare_updates(of_kinds(actual, *_UPDATES), of_kinds(expected, *_UPDATES))


def _compare_within_rounding(
    step: Step, eager: Runner, before: Snapshot, actual: Tensors, tolerance: float, nudge: float
) -> tuple[list[Error], float, float]:
    """Also gives the whole gradient's error, and how far rounding moves it."""
    expected = outcome_of(step, eager, before)
    moved: list[float] = []

    def nudged_outcomes() -> Iterator[Tensors]:
        for index in range(_NOISE_REPEATS):
            # Each nudge is tried both ways, so that a ReLU on the edge tips over in one of them.
            outcome = outcome_of(step, eager, _nudged(before, nudge * (-1) ** index, seed=index // 2))
            moved.append(whole_gradient_error(outcome, expected))
            yield outcome

    outcomes, whole = nudged_outcomes(), whole_gradient_error(actual, expected)
    errors = _compare_passes(actual, expected, chain(list(islice(outcomes, 2)), outcomes), tolerance, math.inf)
    rounding = max(filter(math.isfinite, moved), default=0.0)
    errors.append(Error(Key("gradient", "all weights together"), whole, tolerance + _WHOLE_GRADIENT_FACTOR * rounding))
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


def _compare_passes(
    actual: Tensors, expected: Tensors, repeats: Iterable[Tensors], tolerance: float, ceiling: float
) -> list[Error]:
    """The loss, gradients and buffers. The reference's own noise is measured only while it is needed."""
    expected = of_kinds(expected, *_PASSES)
    scales, distances = scales_of(expected), distances_between(of_kinds(actual, *_PASSES), expected)
    noise = dict.fromkeys(distances, 0.0)

    def errors() -> list[Error]:
        return [
            Error(key, distance / scale, tolerance + min(_NOISE_FACTOR * noise[key], ceiling) / scale)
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
    return changes_since(step, before) if step.update_with(actual) else actual


def _compare_updates(actual: Tensors, expected: Tensors) -> list[Error]:
    norms, distances = norms_of(expected), distances_between(actual, expected)
    return [Error(key, distance / (norms.get(key) or 1e-30), UPDATE_TOLERANCE) for key, distance in distances.items()]
