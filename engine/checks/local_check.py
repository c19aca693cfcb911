"""The local check, for kernels that round differently from eager PyTorch's.

End to end, a deep network magnifies one rounding error until any gradient would pass. So the tape runs with a probe on
each input of a convolution, a matrix product, attention or a selection such as top-k:

    eager's tape    conv ─ norm ─ add ─ ReLU ─●─ conv ─ ···     ① keep the value at each probe
                                              │
    this tape       conv ─── fused kernel ────●─ conv ─ ···     ② compare with it, ③ and continue from eager's value

The kernels between two probes then start from eager's inputs, so their error is their own. The error that they are
allowed is measured too: ④ eager's tape runs in the same way, with every result perturbed by about one rounding error.
⑤ A tensor that is too far is compared again, in case its kernel bypassed a probe. See `bypasses.py`.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from torch import Tensor

from ..device import ranks
from ..runs.run import Check
from ..runtime.buffers import Buffers
from ..runtime.step import Step
from ..tape.tape import LOSS_KEY, Key, Operation, Tape, View
from .bypasses import readings_past_bypasses
from .inherited_errors import InheritedErrors
from .masks import MaskSource
from .perturbation import ResultPerturbation, rounding_error
from .probed_reference import ProbedReference
from .suspects import LAYERS_NAMED, FailedLocalCheck, Reading, find_suspects
from .verdict import TensorError, verdict
from .zero_gradients import zero_gradients

_MIN_ALLOWED = 1e-4
_NOISE_FACTOR = 2.0
_MIN_PERTURBED_RUNS = 2
_MAX_PERTURBED_RUNS = 6


class LocalCheck:
    """Checks rewrites of `exact`, from the step's state and batch as they are now. It changes the state."""

    def __init__(self, step: Step, exact: Tape) -> None:
        self._step = step
        self._reference = ProbedReference(step, exact)
        # The errors of the perturbed runs, by the set of probes at which they were reset to eager's values.
        self._noise_runs: dict[frozenset[Key], list[dict[Key, float]]] = defaultdict(list)
        self._true_zeros = zero_gradients(step, exact)
        dtypes = {probe.copy.values.dtype for probe in self._reference.probes.values()}
        self._rounding = max((rounding_error(dtype, step) for dtype in dtypes), default=0.0)

    def check(self, tape: Tape) -> Check:
        run = self._reference.take_readings(tape)
        readings, matched_probes = run.readings, run.matched_probes
        noise_runs = self._noise_runs[matched_probes]

        def error_of(reading: Reading) -> TensorError:
            return TensorError(reading.key, reading.error, self._allowed_error(reading, noise_runs))

        def is_wrong(reading: Reading) -> bool:
            return error_of(reading).excess > 1

        def is_any_wrong() -> bool:
            return bool(ranks.max_over_ranks(any(map(is_wrong, readings))))

        while len(noise_runs) < _MIN_PERTURBED_RUNS:
            noise_runs.append(self._measure_noise(matched_probes, run_number=len(noise_runs)))
        if is_any_wrong():
            readings = readings_past_bypasses(self._reference, tape, is_wrong)  # ⑤
        while len(noise_runs) < _MAX_PERTURBED_RUNS and is_any_wrong():
            noise_runs.append(self._measure_noise(matched_probes, run_number=len(noise_runs)))
        check = verdict([error_of(reading) for reading in readings], self._step.description)
        wrong = list(filter(is_wrong, readings))
        if not wrong:
            message = f"Given eager's inputs, its kernels agree within rounding at {len(readings):,} tensors."
            return check.model_copy(update={"message": message}) if check.passed else check
        first, suspects = find_suspects(tape, wrong, [reading for reading in readings if reading not in wrong])
        named = " or ".join(map(str, suspects[:LAYERS_NAMED])) or "the step"
        subject = "the loss" if first.key == LOSS_KEY else f"the {first.key.kind} of {first.key.name}"
        if first.key in self._reference.probes:
            subject = f"an input of {tape.operations[first.position].label}"
        message = (
            f"A kernel of {named} is wrong. Given eager's inputs, {subject} differs "
            f"from {self._step.description} by {first.error:.2g} of its norm; {error_of(first).allowed:.2g} is allowed."
        )
        return FailedLocalCheck(
            **dict(check.model_copy(update={"message": message})),
            suspect_layers=tuple(origin.layer for origin in suspects),
        )

    def _allowed_error(self, reading: Reading, noise_runs: list[dict[Key, float]]) -> float:
        noise = max(filter(math.isfinite, (run.get(reading.key, 0.0) for run in noise_runs)), default=0.0)
        if reading.key in self._true_zeros:
            noise = max(noise, 1.0)  # Eager's value is nothing but noise.
        # The fewer values a tensor has, the less a few runs say about its noise.
        factor = _NOISE_FACTOR + 8 / math.sqrt(reading.value_count or 1)
        return _MIN_ALLOWED + self._rounding + factor * noise

    def _measure_noise(self, matched_probes: Collection[Key], run_number: int) -> dict[Key, float]:  # ④
        """Run eager's tape with perturbed results, and return the error at each probe and result."""
        reference = self._reference
        errors: dict[Key, float] = {}
        perturbation = ResultPerturbation(self._step, reference.tape, run_number)
        inherited = InheritedErrors(reference.tape)
        to_follow: list[MaskSource] = []

        def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
            if key in matched_probes:
                value = reference.probes[key].copy.to(tensor.device)
                errors[key] = inherited.reset(view, reference.probes[key].error_of(tensor, value))
                tensor.copy_(value)
                if key in reference.mask_sources:  # Flipped masks would widen the tolerance. Step ⑤ allows for them.
                    to_follow.append(reference.mask_sources[key])

        def after_operation(operation: Operation, buffers: Buffers) -> None:
            while to_follow:
                to_follow.pop().follow_result(buffers)
            perturbation.apply(operation, buffers)
            inherited.follow(operation)

        return reference.result_errors(reference.rerun(compare, after_operation), reference.outcome) | errors
