"""The numerical check: does a replay do what its reference does, from the same state?

Weights are never compared directly, since beside them a lost update is smaller than bf16's rounding. Each gradient and
each update is measured against its own norm instead.

A step may fill the device, so only one run of it holds memory at a time. The starting state waits on the host, each
outcome is kept as digests, and an executor releases its memory before another run begins.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import torch

from ..device import ranks
from ..device.cublas_flags import summing_products_in_fp32
from ..runs.run import Check
from ..runtime.buffers import Buffers
from ..runtime.executor import Executor
from ..runtime.host_copies import HOST
from ..runtime.snapshot import Snapshot
from ..runtime.step import Step
from ..spec.settings import Precision
from ..tape.tape import Key, Operation, Tape, Tensors
from .digests import Digests, digests_of
from .distances import distances_between, of_kinds, scales_of, whole_gradient_error, whole_gradient_norm
from .local_check import LocalCheck
from .outcome import StartingPoint, StepRunner
from .perturbation import ROUNDING_ERROR, ResultPerturbation, adds_in_any_order
from .probes import run_with_probes
from .verdict import TensorError, verdict
from .zero_gradients import zero_gradients

TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3}
UPDATE_TOLERANCE = 1e-5

# Some kernels add in no fixed order. So a tensor may also differ by a multiple of what the reference differs from
# itself over several repeats, up to a share of the whole gradient's norm.
_NOISE_FACTOR = 4.0
_NOISE_REPEATS = 6
_REORDERED_RUNS = 2
_MAX_NOISE_SHARE = 0.1
# Different kernels round differently, and a deep network magnifies that. So the whole gradient may differ by a multiple
# of how far it moves when each weight is perturbed by about one rounding error.
_WHOLE_GRADIENT_FACTOR = 2.0

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PASS_KINDS = ("loss", "result", "gradient", "buffer", "random state")
_UPDATE_KINDS = ("update", "optimizer state")


class FailedOverlapCheck(Check):
    """The kernels gave another result on several lanes than on one. That is a race, or atomic adds in another order."""


@dataclass(frozen=True, order=True)
class _GradientError:
    """For all gradients as one vector, relative to its norm."""

    error: float
    from_rounding: float  # How far a perturbation of the weights by one rounding error moves it.


class _Trial:
    """One step of the executor under test. The executor holds no memory afterwards."""

    def __init__(self, step: Step, executor: Executor, start: StartingPoint) -> None:
        self.start = start
        self._step = step
        self._expected_updates: Digests | None = None
        start.restore()
        self._outputs = dict(executor.run())
        self.actual = digests_of(self._outputs) | start.changes()
        if step.updates_come_last:  # They need no working memory, so they fit beside the executor's.
            self.expected_updates()
        self._outputs = {key: tensor.to(HOST, copy=True) for key, tensor in self._outputs.items() if step.has_update}
        executor.make_room()

    def expected_updates(self) -> Digests:
        """Return what the reference's optimizer makes of the executor's gradients.

        Once the gradients differ by rounding, the reference's own updates are useless for comparison: Adam turns the
        noise in a zero gradient into a full step of either sign.
        """
        if self._expected_updates is None:
            self.start.restore()
            self._expected_updates = self.start.changes() if self._step.update_with(self._outputs) else self.actual
            self._outputs = {}
        return self._expected_updates


def check_same_kernels(step: Step, executor: Executor, tape: Tape | None = None) -> Check:
    """Check an executor that runs the reference's own kernels, on `tape`, in whatever order. This changes the state."""
    executor.make_room()
    errors = []
    for start in _starting_points(step):
        expected = start.outcome_of(step.run_passes, with_updates=not step.updates_come_last)
        errors += _compare_strictly(step, step.run_passes, expected, _Trial(step, executor, start), tape)
    return verdict(errors, step.description)


def check_other_kernels(step: Step, executor: Executor, without_overlap: Executor, tape: Tape | None = None) -> Check:
    """Check an executor whose kernels round differently from the reference's. This changes the state.

    It must match `without_overlap`, which runs the same kernels one at a time, as strictly as any schedule matches its
    reference. It must match the reference as closely as rounding allows. If rewrites put the kernels on `tape`, each
    short run of them also gets the local check.
    """
    exact = tape.exact if tape else None
    # A running mean, or a gradient that is truly zero, can be all rounding. Only the local check can judge those.
    left_to_local_check = zero_gradients(step, exact).union(of_kinds(step.state(), "buffer")) if exact else set()
    overlap_errors = []
    rounding_errors = []
    gradient_errors = []
    without_overlap.make_room()
    for start in _starting_points(step):
        trial = _Trial(step, executor, start)
        errors, gradient_error = _compare_within_rounding(step, trial, exact, left_to_local_check)
        rounding_errors += errors
        gradient_errors.append(gradient_error)
        expected = start.outcome_of(without_overlap.run)
        overlap_errors += _compare_strictly(step, without_overlap.run, expected, trial, tape)
        without_overlap.make_room()
    overlap_check = verdict(overlap_errors, "the same kernels run one at a time")
    check = verdict(rounding_errors, step.description)
    if not overlap_check.passed:
        return FailedOverlapCheck(**dict(overlap_check))

    messages = [overlap_check.message]
    if tape and exact and not check.bit_identical:
        start.restore()
        local_check = LocalCheck(step, exact).check(tape)
        if not local_check.passed:
            return local_check
        messages.append(local_check.message)
    if not check.passed:
        return check
    worst = max(gradient_errors)
    if check.bit_identical:
        messages.append(f"They are also bit-identical to {step.description}.")
    else:
        messages.append(
            f"The whole gradient differs from {step.description} by {worst.error:.2g} of its norm, "
            f"where one rounding error in each weight moves it by {worst.from_rounding:.2g}."
        )
    return check.model_copy(
        update={
            "message": " ".join(messages),
            "bit_identical": overlap_check.bit_identical and check.bit_identical,
            "tensors": overlap_check.tensors,
            "gradient_error": worst.error,
            "rounding_error": worst.from_rounding,
        }
    )


def check_against_outcome(real: Digests, replay: Callable[[], Digests], precision: Precision, reference: str) -> Check:
    """Check a replay against the outcome of a real step. That cannot be repeated, so the replay shows the noise."""
    replayed = replay()
    repeats = (replay() for _ in range(_NOISE_REPEATS))
    errors = _compare_passes(real, replayed, repeats, TOLERANCE[precision], _max_noise(replayed))
    if all(error.error == 0 for error in errors):  # See `_Trial.expected_updates` for why they must be identical.
        errors += _compare_updates(real, replayed)
    return verdict(errors, reference)


def _starting_points(step: Step) -> Iterator[StartingPoint]:
    """Load two batches in turn. The second step starts from the weights that the first left, and with some momentum.

    If there is momentum already, the second starts from the same, which spares the host another copy of it.
    """
    optimizer_state = of_kinds(step.state(), "optimizer state").values()
    momentum = Snapshot(optimizer_state if all(tensor.any() for tensor in optimizer_state) else ())
    for batch in islice(step.batches(), 2, 4):  # Not the batches that the tape was recorded on.
        momentum.restore()
        step.load(batch)
        yield StartingPoint(step)
        if batch is step.inputs and not step.has_update:  # A second step would only repeat the first.
            return


def _compare_strictly(
    step: Step, reference: StepRunner, expected: Digests, trial: _Trial, tape: Tape | None
) -> list[TensorError]:
    """`expected` is the reference's outcome, with or without its updates. `tape` has the reference's kernels."""
    reruns = (trial.start.outcome_of(reference, with_updates=False) for _ in range(_NOISE_REPEATS))
    repeats = chain(reruns, _with_attention_reordered(step, tape, trial.start) if tape else ())
    errors = _compare_passes(trial.actual, expected, repeats, TOLERANCE[step.precision], _max_noise(expected))
    if any(error.error != 0 for error in errors) or not of_kinds(expected, *_UPDATE_KINDS):
        expected = trial.expected_updates()
    return errors + _compare_updates(trial.actual, expected)


def _compare_within_rounding(
    step: Step, trial: _Trial, exact: Tape | None, skipped: Container[Key]
) -> tuple[list[TensorError], _GradientError]:
    tolerance = TOLERANCE[step.precision]
    perturbation = ROUNDING_ERROR[_DTYPES[step.precision], step.device.type]
    start, actual = trial.start, trial.actual
    expected = start.outcome_of(step.run_passes, with_updates=False)
    start.restore()
    weights = [weight for weight in of_kinds(step.state(), "parameter").values() if weight.is_floating_point()]
    unperturbed = Snapshot(weights)  # The start holds only those that the step changes.
    gradient_shifts: list[float] = []

    def run_perturbed(size: float, seed: int) -> Tensors:
        generator = torch.Generator(step.device).manual_seed(seed)
        for weight in weights:
            weight.mul_(torch.empty_like(weight).uniform_(-1, 1, generator=generator).mul_(size).add_(1))
        return step.run_passes()

    def perturbed_outcomes() -> Iterator[Digests]:
        for index in range(_NOISE_REPEATS):
            # Each perturbation is tried with both signs, so that a ReLU at its threshold flips in one of them.
            run = partial(run_perturbed, perturbation * (-1) ** index, seed=index // 2)
            with unperturbed, summing_products_in_fp32():  # What eager's 16-bit sums lose is rounding too.
                outcome = start.outcome_of(run, with_updates=False)
            gradient_shifts.append(whole_gradient_error(outcome, expected))
            yield outcome

    outcomes = perturbed_outcomes()
    taken = list(islice(outcomes, 2))  # The whole gradient's limit needs these, even if no tensor does.
    whole_error = whole_gradient_error(actual, expected)

    def from_rounding() -> float:
        return max(filter(math.isfinite, gradient_shifts), default=0.0)

    if ranks.max_over_ranks(whole_error > tolerance + _WHOLE_GRADIENT_FACTOR * from_rounding()):
        taken += outcomes
    repeats = chain(taken, outcomes, _with_perturbed_results(step, exact, start) if exact else ())
    errors = _compare_passes(actual, expected, repeats, tolerance, max_noise=math.inf, skipped=skipped)
    whole = _GradientError(whole_error, from_rounding())
    allowed = tolerance + _WHOLE_GRADIENT_FACTOR * whole.from_rounding
    errors.append(TensorError(Key("gradient", "all weights together"), whole.error, allowed))
    return errors + _compare_updates(actual, trial.expected_updates()), whole


def _with_perturbed_results(
    step: Step,
    tape: Tape,
    start: StartingPoint,
    runs: int = _NOISE_REPEATS,
    perturb: Callable[[ResultPerturbation, Operation, Buffers], None] = ResultPerturbation.apply,
) -> Iterator[Digests]:
    """Yield outcomes with the rounding that perturbed weights do not show, as after a last layer that is zero."""
    passes = step.passes_of(tape)
    for run_number in range(runs):
        after_operation = partial(perturb, ResultPerturbation(step, passes, run_number))
        yield start.outcome_of(partial(run_with_probes, passes, None, after_operation), with_updates=False)


def _with_attention_reordered(step: Step, tape: Tape, start: StartingPoint) -> Iterator[Digests]:
    """Yield outcomes in which attention's query gradients are rounded differently.

    Its backward pass adds those up in the order in which its blocks finish. With nothing else on the GPU that order
    may be the same in every run, so repeats of the reference do not show what overlap does to it.
    """
    if step.precision == "fp32" or not any(map(adds_in_any_order, tape.operations)):
        return  # In fp32 the tolerance covers it.
    yield from _with_perturbed_results(step, tape, start, _REORDERED_RUNS, ResultPerturbation.apply_to_query_gradient)


def _max_noise(outcome: Digests) -> float:
    return _MAX_NOISE_SHARE * whole_gradient_norm(outcome)


def _compare_passes(
    actual: Digests,
    expected: Digests,
    repeats: Iterable[Digests],
    tolerance: float,
    max_noise: float,
    skipped: Container[Key] = (),
) -> list[TensorError]:
    """Compare all but the updates. `repeats` of the reference are consumed only while some tensor needs more room."""
    expected = of_kinds(expected, *_PASS_KINDS)
    scales = scales_of(expected)
    distances = distances_between(of_kinds(actual, *_PASS_KINDS), expected)
    distances = {key: distance for key, distance in distances.items() if key not in skipped}
    noise = dict.fromkeys(distances, 0.0)

    def error_of(key: Key) -> TensorError:
        scale = scales.get(key, 1.0)
        return TensorError(key, distances[key] / scale, tolerance + min(_NOISE_FACTOR * noise[key], max_noise) / scale)

    repeats = iter(repeats)
    while ranks.max_over_ranks(any(1 < error_of(key).excess < math.inf for key in distances)):
        repeat = next(repeats, None)
        if repeat is None:
            break
        for key, distance in distances_between(of_kinds(repeat, *_PASS_KINDS), expected).items():
            noise[key] = max(noise.get(key, 0.0), distance if math.isfinite(distance) else 0.0)
    return [error_of(key) for key in distances]


def _compare_updates(actual: Digests, expected: Digests) -> list[TensorError]:
    expected = of_kinds(expected, *_UPDATE_KINDS)
    norms = {key: digest.norm for key, digest in expected.items()}
    distances = distances_between(of_kinds(actual, *_UPDATE_KINDS), expected)
    return [TensorError(key, value / (norms.get(key) or 1e-30), UPDATE_TOLERANCE) for key, value in distances.items()]
