"""The local check, for kernels that round differently from eager PyTorch's.

End to end, a deep network magnifies one rounding error until any gradient would pass. So the tape runs with a probe on
each input of a convolution, a matrix product, attention or a selection such as top-k:

    eager's tape    conv ─ norm ─ add ─ ReLU ─●─ conv ─ ···     ① keep the value at each probe
                                              │
    this tape       conv ─── fused kernel ────●─ conv ─ ···     ② compare with it, ③ and continue from eager's value

The kernels between two probes then start from eager's inputs, so their error is their own. The error that they are
allowed is measured too: ④ eager's tape runs in the same way, with every result perturbed by about one rounding error.

A kernel may bypass ③: it recomputes a ReLU's mask, or sums a bias's gradient before the probe. ⑤ What it writes is then
compared with an eager run that continues from this tape's own value at that probe.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ..device import ranks
from ..runs.run import Check
from ..runtime.buffers import Buffers
from ..runtime.host_copies import HostCopy
from ..runtime.step import Step
from ..tape.tape import LOSS_KEY, Key, Operation, Tape, View
from .digests import Digest, Digests, digest_of
from .distances import distances_between, exact_distance, of_kinds, scales_of
from .inherited_errors import InheritedErrors
from .outcome import StartingPoint
from .perturbation import ResultPerturbation, rounding_error
from .probes import AfterOperation, OnProbe, last_unprobed_reads, run_with_probes
from .suspects import Reading, find_suspects
from .verdict import TensorError, verdict
from .zero_gradients import zero_gradients

_MIN_ALLOWED = 1e-4
_NOISE_FACTOR = 2.0
_MIN_PERTURBED_RUNS = 2
_MAX_PERTURBED_RUNS = 6
# A tensor that is this far from all of eager's has no counterpart there. If it is wrong, later tensors show that.
_UNRELATED = 0.5
_RESULT_KINDS = ("loss", "result", "gradient", "buffer")


@dataclass(frozen=True)
class _Probe:
    copy: HostCopy  # All probes together are larger than the step's activations, so they stay off the GPU.
    digest: Digest
    is_in_backward: bool
    is_read_again: bool  # Whether the backward pass also reads it other than through a probe.

    def estimated_error(self, digest: Digest) -> float:
        return digest.distance_to(self.digest) / (self.digest.norm or 1e-30)

    def error_of(self, tensor: Tensor, value: Tensor) -> float:
        """Return a tensor's relative distance from the probe's `value`, which is on the same device."""
        error = exact_distance(tensor, value) / (self.digest.norm or 1e-30)
        return error if math.isfinite(error) else math.inf


class LocalCheck:
    """Checks rewrites of `exact`, from the step's state and batch as they are now. It changes the state."""

    def __init__(self, step: Step, exact: Tape) -> None:
        self._step = step
        self._exact = step.passes_of(exact)
        self._start = StartingPoint(step)
        self._probes: dict[Key, _Probe] = {}
        self._probes_by_shape: dict[tuple[int, ...], list[Key]] = defaultdict(list)
        # The errors of the perturbed runs, by the set of probes at which they were reset to eager's values.
        self._noise_runs: dict[frozenset[Key], list[dict[Key, float]]] = defaultdict(list)
        self._unprobed_reads = last_unprobed_reads(self._exact)
        self._expected = self._run(self._exact, self._keep_probe)  # ①
        self._scales = scales_of(self._expected)
        self._true_zeros = zero_gradients(step, exact)
        dtypes = {probe.copy.values.dtype for probe in self._probes.values()}
        self._rounding = max((rounding_error(dtype, step) for dtype in dtypes), default=0.0)

    def check(self, tape: Tape) -> Check:
        readings, matched_probes, _ = self._take_readings(tape)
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
            readings = self._readings_past_bypasses(tape, is_wrong)
        while len(noise_runs) < _MAX_PERTURBED_RUNS and is_any_wrong():
            noise_runs.append(self._measure_noise(matched_probes, run_number=len(noise_runs)))
        check = verdict([error_of(reading) for reading in readings], self._step.description)
        wrong = list(filter(is_wrong, readings))
        if not wrong:
            message = f"Given eager's inputs, its kernels agree within rounding at {len(readings):,} tensors."
            return check.model_copy(update={"message": message}) if check.passed else check
        first, suspects = find_suspects(tape, wrong, [reading for reading in readings if reading not in wrong])
        subject = "the loss" if first.key == LOSS_KEY else f"the {first.key.kind} of {first.key.name}"
        if first.key in self._probes:
            subject = f"an input of {tape.operations[first.position].label}"
        message = (
            f"A kernel of {' or '.join(suspects) or 'the step'} is wrong. Given eager's inputs, {subject} differs from "
            f"{self._step.description} by {first.error:.2g} of its norm; {error_of(first).allowed:.2g} is allowed."
        )
        return check.model_copy(update={"message": message})

    def _allowed_error(self, reading: Reading, noise_runs: list[dict[Key, float]]) -> float:
        noise = max(filter(math.isfinite, (run.get(reading.key, 0.0) for run in noise_runs)), default=0.0)
        if reading.key in self._true_zeros:
            noise = max(noise, 1.0)  # Eager's value is nothing but noise.
        # The fewer values a tensor has, the less a few runs say about its noise.
        factor = _NOISE_FACTOR + 8 / math.sqrt(reading.value_count or 1)
        return _MIN_ALLOWED + self._rounding + factor * noise

    def _keep_probe(self, key: Key, tensor: Tensor, view: View, position: int) -> None:
        self._probes[key] = _Probe(
            HostCopy(tensor),
            digest_of(tensor),
            is_in_backward=self._exact.operations[position].origin.phase == "backward",
            is_read_again=self._unprobed_reads.get(view.buffer, -1) >= position,
        )
        self._probes_by_shape[tuple(tensor.shape)].append(key)

    def _take_readings(
        self, tape: Tape, on_reading: Callable[[Reading, Tensor], None] | None = None
    ) -> tuple[list[Reading], frozenset[Key], Digests]:
        """Run the tape under test. Return its readings, the probes of eager's that they matched, and its outcome.

        Inductor's tape shares no buffer with eager's, so a tensor's counterpart is the nearest probe of its shape.
        """
        readings = []
        matched_probes: set[Key] = set()

        def compare(_: Key, tensor: Tensor, view: View, position: int) -> None:
            keys = self._probes_by_shape.get(tuple(tensor.shape))
            if not keys:
                return
            digest = digest_of(tensor)
            estimates = {key: self._probes[key].estimated_error(digest) for key in keys}
            nearest = min(estimates, key=estimates.__getitem__)
            value = self._probes[nearest].copy.to(tensor.device)
            error = self._probes[nearest].error_of(tensor, value)
            if error < _UNRELATED:
                readings.append(Reading(nearest, error, view.count, view.buffer, position))  # ②
                if on_reading:
                    on_reading(readings[-1], tensor)
                matched_probes.update(key for key, estimate in estimates.items() if estimate == estimates[nearest])
                tensor.copy_(value)  # ③

        outcome = self._run(tape, compare)
        by_address = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        buffers = {key: by_address.get(value.untyped_storage().data_ptr()) for key, value in self._step.state().items()}
        buffers |= {key: view.buffer for key, view in tape.outputs.items()}
        for key, error in self._result_errors(outcome, self._expected).items():
            value_count = outcome[key].shape.numel() if key in outcome else 1
            readings.append(Reading(key, error, value_count, buffers.get(key), len(tape.operations)))
        return readings, frozenset(matched_probes), outcome

    def _readings_past_bypasses(self, tape: Tape, is_wrong: Callable[[Reading], bool]) -> list[Reading]:  # ⑤
        """Take the readings again. Each gets its least distance from eager, with or without the bypassed values."""
        unprobed_reads = last_unprobed_reads(tape)
        bypassed: dict[Key, HostCopy] = {}
        doubted: dict[Key, HostCopy] = {}
        doubted_readings: set[Reading] = set()

        def keep(reading: Reading, tensor: Tensor) -> None:
            assert reading.buffer is not None
            probe = self._probes[reading.key]
            # A mask that is read after ③ is eager's. A gradient that is read after it may also have been summed before.
            may_bypass = probe.is_in_backward or unprobed_reads.get(reading.buffer, -1) < reading.position
            if reading.error and probe.is_read_again and may_bypass:
                bypassed[reading.key] = HostCopy(tensor)
            if is_wrong(reading) and reading.key not in doubted:
                doubted[reading.key] = HostCopy(tensor)
                doubted_readings.add(reading)

        readings, matched_probes, outcome = self._take_readings(tape, keep)
        runs = []
        # One pass at a time, since a gradient that is put in for its sum also changes the products that read it.
        for in_backward in (False, True):
            own = {key: copy for key, copy in bypassed.items() if self._probes[key].is_in_backward == in_backward}
            if ranks.max_over_ranks(bool(own)):
                runs.append(self._errors_given(own, matched_probes, doubted, outcome))
        return [
            replace(reading, error=min([reading.error, *(run.get(reading.key, math.inf) for run in runs)]))
            if reading in doubted_readings or reading.key not in self._probes
            else reading
            for reading in readings
        ]

    def _errors_given(
        self,
        own_values: Mapping[Key, HostCopy],
        matched_probes: Collection[Key],
        doubted: Mapping[Key, HostCopy],
        outcome: Digests,
    ) -> dict[Key, float]:
        """Run eager's tape from these values. Return how far the doubted tensors and the outcome are from that run."""
        errors: dict[Key, float] = {}
        replaced_buffers: set[int] = set()  # A probe of another view of one must not put eager's values back.

        def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
            if key in doubted:
                errors[key] = self._probes[key].error_of(tensor, doubted[key].to(tensor.device))
            if key in own_values:
                replaced_buffers.add(view.buffer)
                tensor.copy_(own_values[key].to(tensor.device))
            elif key in matched_probes and view.buffer not in replaced_buffers:
                tensor.copy_(self._probes[key].copy.to(tensor.device))

        return self._result_errors(outcome, self._run(self._exact, compare)) | errors

    def _measure_noise(self, matched_probes: Collection[Key], run_number: int) -> dict[Key, float]:  # ④
        """Run eager's tape with perturbed results, and return the error at each probe and result."""
        errors: dict[Key, float] = {}
        perturbation = ResultPerturbation(self._step, self._exact, run_number)
        inherited = InheritedErrors(self._exact)

        def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
            if key in matched_probes:
                value = self._probes[key].copy.to(tensor.device)
                errors[key] = inherited.reset(view, self._probes[key].error_of(tensor, value))
                tensor.copy_(value)

        def after_operation(operation: Operation, buffers: Buffers) -> None:
            perturbation.apply(operation, buffers)
            inherited.follow(operation)

        return self._result_errors(self._run(self._exact, compare, after_operation), self._expected) | errors

    def _result_errors(self, outcome: Digests, expected: Digests) -> dict[Key, float]:
        distances = distances_between(outcome, expected)
        return {key: distance / self._scales.get(key, 1.0) for key, distance in distances.items()}

    def _run(self, tape: Tape, on_probe: OnProbe, after_operation: AfterOperation | None = None) -> Digests:
        outcome = self._start.outcome_of(lambda: run_with_probes(tape, on_probe, after_operation), with_updates=False)
        return of_kinds(outcome, *_RESULT_KINDS)
