"""Eager's value at each probe of a step, and the readings of another tape against them: ① to ③ of the local check."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..device.cublas_flags import summing_products_in_fp32
from ..runtime.host_copies import HostCopy
from ..runtime.step import Step
from ..tape.tape import Key, Tape, View
from .digests import Digest, Digests, digest_of
from .distances import distances_between, exact_distance, of_kinds, scales_of
from .masks import MaskSource, find_mask_sources, last_unprobed_reads
from .nearest_digests import NearestDigests
from .outcome import StartingPoint
from .probes import AfterOperation, OnProbe, run_with_probes
from .suspects import Reading

# A tensor that is this far from all of eager's has no counterpart there. If it is wrong, later tensors show that.
_UNRELATED = 0.5
_CLEARLY_UNRELATED = 0.75  # Allows for a digest's error.
_RESULT_KINDS = ("loss", "result", "gradient", "buffer")


@dataclass(frozen=True)
class EagerProbe:
    copy: HostCopy  # All probes together are larger than the step's activations, so they stay off the GPU.
    digest: Digest
    buffer: int
    position: int

    def is_clearly_unrelated_to(self, digest: Digest) -> bool:
        """Return whether the digests alone rule out a match, which saves copying the probe to the GPU."""
        return digest.distance_to(self.digest) > _CLEARLY_UNRELATED * self.digest.norm

    def error_of(self, tensor: Tensor, value: Tensor) -> float:
        """Return a tensor's distance from `value`, which is on the same device, relative to the probe's norm."""
        error = exact_distance(tensor, value) / (self.digest.norm or 1e-30)
        return error if math.isfinite(error) else math.inf


@dataclass(frozen=True)
class ProbedRun:
    """One run of a tape under test."""

    readings: list[Reading]
    matched_probes: frozenset[Key]
    outcome: Digests


class ProbedReference:
    """Every run starts from the step's state and batch as they were when this was made. It changes the state."""

    def __init__(self, step: Step, exact: Tape) -> None:
        self.tape = step.passes_of(exact)
        self.probes: dict[Key, EagerProbe] = {}
        self._step = step
        self._start = StartingPoint(step)
        self.outcome = self.rerun(self._keep_probe)  # ①
        self._scales = scales_of(self.outcome)
        self._nearest = NearestDigests({key: probe.digest for key, probe in self.probes.items()})
        self._matrix_shapes = {probe.digest.shape for probe in self.probes.values() if len(probe.digest.shape) == 2}
        self.mask_sources = self._mask_sources_by_probe()

    def rerun(self, on_probe: OnProbe, after_operation: AfterOperation | None = None) -> Digests:
        """Run eager's tape."""
        return self._run(self.tape, on_probe, after_operation)

    def take_readings(self, tape: Tape, on_reading: Callable[[Reading, Tensor], None] | None = None) -> ProbedRun:
        """Run the tape under test. `on_reading` sees each probed tensor before it is reset.

        Inductor's tape shares no buffer with eager's, so a tensor's counterpart is the nearest probe of its shape.
        """
        readings = []
        matched_probes: set[Key] = set()

        def compare_whole(tensor: Tensor, buffer: int, position: int) -> bool:
            digest = digest_of(tensor)
            keys = self._nearest.find(digest)
            if not keys or self.probes[keys[0]].is_clearly_unrelated_to(digest):
                return False
            nearest = keys[0]
            value = self.probes[nearest].copy.to(tensor.device)
            error = self.probes[nearest].error_of(tensor, value)
            if error >= _UNRELATED:
                return False
            readings.append(Reading(nearest, error, tensor.numel(), buffer, position))  # ②
            if on_reading:
                on_reading(readings[-1], tensor)
            matched_probes.update(keys)
            tensor.copy_(value)  # ③
            return True

        def compare(_: Key, tensor: Tensor, view: View, position: int) -> None:
            compare_part = partial(compare_whole, buffer=view.buffer, position=position)
            if not compare_part(tensor) and tensor.dim() == 2:
                self._compare_parts(tensor, compare_part)

        outcome = self._run(tape, compare)
        by_address = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        buffers = {key: by_address.get(value.untyped_storage().data_ptr()) for key, value in self._step.state().items()}
        buffers |= {key: view.buffer for key, view in tape.outputs.items()}
        for key, error in self.result_errors(outcome, self.outcome).items():
            value_count = outcome[key].shape.numel() if key in outcome else 1
            readings.append(Reading(key, error, value_count, buffers.get(key), len(tape.operations)))
        return ProbedRun(readings, frozenset(matched_probes), outcome)

    def _compare_parts(self, matrix: Tensor, compare: Callable[[Tensor], bool]) -> None:
        """Compare the matrices of eager's that this one holds side by side. Merged layers and padding make those."""
        for dim in (0, 1):
            lengths = sorted({shape[dim] for shape in self._matrix_shapes if shape[1 - dim] == matrix.shape[1 - dim]})
            start = 0
            while True:
                remaining = matrix.shape[dim] - start
                fitting = (length for length in lengths if length <= remaining and length < matrix.shape[dim])
                found = next((length for length in fitting if compare(matrix.narrow(dim, start, length))), None)
                if not found:
                    break
                start += found
            if start:
                return

    def result_errors(self, outcome: Digests, expected: Digests) -> dict[Key, float]:
        distances = distances_between(outcome, expected)
        return {key: distance / self._scales.get(key, 1.0) for key, distance in distances.items()}

    def _mask_sources_by_probe(self) -> dict[Key, MaskSource]:
        """Return the mask source of each probed activation whose backward pass is still to come."""
        by_buffer, last_reads = find_mask_sources(self.tape), last_unprobed_reads(self.tape)
        return {
            key: source
            for key, probe in self.probes.items()
            if (source := by_buffer.get(probe.buffer)) and last_reads.get(source.saved.buffer, -1) >= probe.position
        }

    def _keep_probe(self, key: Key, tensor: Tensor, view: View, position: int) -> None:
        self.probes[key] = EagerProbe(HostCopy(tensor), digest_of(tensor), view.buffer, position)

    def _run(self, tape: Tape, on_probe: OnProbe, after_operation: AfterOperation | None = None) -> Digests:
        with summing_products_in_fp32():  # Or a product that fusion has padded could be far more exact than eager's.
            outcome = self._start.outcome_of(
                partial(run_with_probes, tape, on_probe, after_operation), with_updates=False
            )
        return of_kinds(outcome, *_RESULT_KINDS)
