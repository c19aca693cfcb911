"""The local check, for kernels that round differently from eager PyTorch's.

End to end, a deep network magnifies one rounding error until any gradient would pass. So the tape runs with a probe on
each input of a convolution, a matrix product, attention or a selection such as top-k:

    eager's tape    conv ─ norm ─ add ─ ReLU ─●─ conv ─ ···     ① keep the value at each probe
                                              │
    this tape       conv ─── fused kernel ────●─ conv ─ ···     ② compare with it, ③ and continue from eager's value

The kernels between two probes then start from eager's inputs, so their error is their own. The error that they are
allowed is measured too: ④ eager's tape runs in the same way, with every result perturbed by about one rounding error.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..device import ranks
from ..kernels.layouts import DTYPES_16_BIT
from ..kernels.rule import OwnKernel
from ..planning.placement import one_lane
from ..runs.run import Check
from ..runtime.buffers import Buffers
from ..runtime.chunks import chunks_of
from ..runtime.host_copies import HostCopy
from ..runtime.step import Step
from ..tape.effects import accesses, operation_graph
from ..tape.selections import selected_from
from ..tape.tape import LOSS_KEY, Key, Operation, Tape, Tensors, View, map_leaves
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .digests import Digest, Digests, digest_of
from .distances import distances_between, exact_distance, of_kinds, scales_of
from .outcome import StartingPoint
from .suspects import Reading, find_suspects
from .verdict import TensorError, verdict
from .zero_gradients import zero_gradients

# About one relative rounding error, by data type and device type.
ROUNDING_ERROR = {
    (torch.bfloat16, "cpu"): 2**-8,
    (torch.bfloat16, "cuda"): 2**-8,
    (torch.float16, "cpu"): 2**-11,
    (torch.float16, "cuda"): 2**-11,
    (torch.float32, "cpu"): 2**-20,  # A long sum collects a few.
    (torch.float32, "cuda"): 2**-11,  # A GPU may multiply fp32 as TF32.
}
_MIN_ALLOWED = 1e-4
_NOISE_FACTOR = 2.0
_MIN_PERTURBED_RUNS = 2
_MAX_PERTURBED_RUNS = 6
# A tensor that is this far from all of eager's has no counterpart there. If it is wrong, later tensors show that.
_UNRELATED = 0.5
_ATTENTION_INPUTS = ("query", "key", "value", "grad_out", "grad_out_")
_CONVOLUTION = torch.ops.aten.convolution.default
_RESULT_KINDS = ("loss", "result", "gradient", "buffer")

_OnProbe = Callable[[Key, Tensor, View, int], None]  # Gets the probe's key, tensor, view and position on the tape.


class _Perturb(Protocol):
    def __call__(self, result: Tensor, unrounded: Tensor, magnitude: Tensor | None = None) -> None:
        """Set a result to its value before rounding, plus one rounding error of `magnitude` or of that value."""


@dataclass(frozen=True)
class _Probe:
    copy: HostCopy  # All probes together are larger than the step's activations, so they stay off the GPU.
    digest: Digest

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
        self._exact = exact
        self._start = StartingPoint(step)
        self._probes: dict[Key, _Probe] = {}
        self._probes_by_shape: dict[tuple[int, ...], list[Key]] = defaultdict(list)
        # The errors of the perturbed runs, by the set of probes at which they were reset to eager's values.
        self._noise_runs: dict[frozenset[Key], list[dict[Key, float]]] = defaultdict(list)
        self._expected = self._run(exact, self._keep_probe)  # ①
        self._scales = scales_of(self._expected)
        self._true_zeros = zero_gradients(step, exact)
        self._rounding = max((self._rounding_of(probe.copy.values) for probe in self._probes.values()), default=0.0)

    def check(self, tape: Tape) -> Check:
        readings, matched_probes = self._take_readings(tape)
        noise_runs = self._noise_runs[matched_probes]

        def error_of(reading: Reading) -> TensorError:
            return TensorError(reading.key, reading.error, self._allowed_error(reading, noise_runs))

        def needs_more_noise() -> bool:
            if len(noise_runs) < _MIN_PERTURBED_RUNS:
                return True
            too_far = any(error_of(reading).excess > 1 for reading in readings)
            return len(noise_runs) < _MAX_PERTURBED_RUNS and bool(ranks.max_over_ranks(too_far))

        while needs_more_noise():
            noise_runs.append(self._measure_noise(matched_probes, run_number=len(noise_runs)))
        check = verdict([error_of(reading) for reading in readings], self._step.description)
        wrong = [reading for reading in readings if error_of(reading).excess > 1]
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

    def _keep_probe(self, key: Key, tensor: Tensor, *_: object) -> None:
        self._probes[key] = _Probe(HostCopy(tensor), digest_of(tensor))
        self._probes_by_shape[tuple(tensor.shape)].append(key)

    def _take_readings(self, tape: Tape) -> tuple[list[Reading], frozenset[Key]]:
        """Run the tape under test. Return its readings, and the probes of eager's that they were matched with.

        Inductor's tape shares no buffer with eager's, so a tensor's counterpart is the nearest probe of its shape.
        """
        readings = []
        matched_probes: set[Key] = set()

        def compare(_: Key, tensor: Tensor, view: View, position: int) -> None:
            keys = self._probes_by_shape.get(view.sizes)
            if not keys:
                return
            digest = digest_of(tensor)
            estimates = {key: self._probes[key].estimated_error(digest) for key in keys}
            nearest = min(estimates, key=estimates.__getitem__)
            value = self._probes[nearest].copy.to(tensor.device)
            error = self._probes[nearest].error_of(tensor, value)
            if error < _UNRELATED:
                readings.append(Reading(nearest, error, view.count, view.buffer, position))  # ②
                matched_probes.update(key for key, estimate in estimates.items() if estimate == estimates[nearest])
                tensor.copy_(value)  # ③

        outcome = self._run(tape, compare)
        by_address = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        buffers = {key: by_address.get(value.untyped_storage().data_ptr()) for key, value in self._step.state().items()}
        buffers |= {key: view.buffer for key, view in tape.outputs.items()}
        for key, error in self._result_errors(outcome).items():
            value_count = outcome[key].shape.numel() if key in outcome else 1
            readings.append(Reading(key, error, value_count, buffers.get(key), len(tape.operations)))
        return readings, frozenset(matched_probes)

    def _measure_noise(self, matched_probes: Collection[Key], run_number: int) -> dict[Key, float]:  # ④
        """Run eager's tape with perturbed results, and return the error at each probe and result."""
        errors: dict[Key, float] = {}
        errors_by_buffer: dict[int, float] = {}
        # Each perturbation is tried with both signs, so that a ReLU at its threshold flips in one of them.
        generator = torch.Generator(self._step.device).manual_seed(run_number // 2)
        sign = (-1) ** run_number

        def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
            if key in matched_probes:
                value = self._probes[key].copy.to(tensor.device)
                # An earlier probe may have reset this memory, as when two products read a matrix and its transpose.
                # The tape under test may have a copy for each, which then has the same error.
                errors[key] = self._probes[key].error_of(tensor, value) or errors_by_buffer.get(view.buffer, 0.0)
                errors_by_buffer[view.buffer] = errors[key]
                tensor.copy_(value)

        def perturb(result: Tensor, unrounded: Tensor, magnitude: Tensor | None = None) -> None:
            tensors = result, unrounded, unrounded if magnitude is None else magnitude
            for chunk, exact, scale in zip(*map(chunks_of, tensors), strict=True):
                noise = torch.rand(chunk.shape, device=result.device, generator=generator)
                perturbed = exact + scale * (sign * self._rounding_of(result) * (2 * noise - 1))
                # Rounding never takes a value past ±1, and binary_cross_entropy asserts that its inputs are not.
                chunk.copy_(torch.where(exact.abs() <= 1, perturbed.clamp(-1, 1), perturbed))

        return self._result_errors(self._run(self._exact, compare, perturb)) | errors

    def _rounding_of(self, tensor: Tensor) -> float:
        # If the products are in 16 bits, nothing runs as TF32.
        may_be_tf32 = self._step.precision == "fp32" and self._step.device.type == "cuda"
        return ROUNDING_ERROR.get((tensor.dtype, "cuda" if may_be_tf32 else "cpu"), 0.0)

    def _result_errors(self, outcome: Digests) -> dict[Key, float]:
        distances = distances_between(outcome, self._expected)
        return {key: distance / self._scales.get(key, 1.0) for key, distance in distances.items()}

    def _run(self, tape: Tape, on_probe: _OnProbe, perturb: _Perturb | None = None) -> Digests:
        outcome = self._start.outcome_of(lambda: _run_with_probes(tape, on_probe, perturb), with_updates=False)
        return of_kinds(outcome, *_RESULT_KINDS)


def _run_with_probes(tape: Tape, on_probe: _OnProbe, perturb: _Perturb | None) -> Tensors:
    buffers = Buffers(tape)
    probed: dict[int, set[View]] = defaultdict(set)  # By buffer, the views probed since it was last written.
    exact_buffers = _exact_buffers(tape) if perturb else set()
    for launch in one_lane(operation_graph(tape)).launches:
        operation = tape.operations[launch.operation]
        buffers.free(launch.frees)
        for number, view in enumerate(_probed_inputs(operation)):
            if view.buffer not in tape.persistent and view not in probed[view.buffer]:
                probed[view.buffer].add(view)
                key = Key("result", f"input {number} of operation {launch.operation}, {operation.label}")
                on_probe(key, buffers.tensor(view), view, launch.operation)
        buffers.run(operation)
        for access in accesses(operation, tape):
            if access.writes:
                probed.pop(access.buffer, None)
        for view in filter(None, operation.results):
            may_perturb = view.buffer in operation.allocates and view.buffer not in exact_buffers
            if perturb and may_perturb and _can_overwrite(view):
                if operation.operator is _CONVOLUTION and view.dtype == torch.float32:
                    perturb(buffers.tensor(view), _with_perturbed_weight(operation, buffers, perturb))
                else:
                    result = buffers.tensor(view)
                    perturb(result, _unrounded(operation, buffers, result), _size_of_sum(operation, view, buffers))
    return buffers.take_outputs()


def _exact_buffers(tape: Tape) -> set[int]:
    """Return the buffers that must not be perturbed, or a maximum's backward pass would find no input equal to it."""
    compared = {view.buffer for operation in tape.operations if operation.kind == "eq" for view in operation.views()}
    return {
        buffer
        for operation in tape.operations
        for buffer in operation.allocates
        if selected_from(operation) or (operation.origin.phase == "backward" and buffer in compared)
    }


def _with_perturbed_weight(convolution: Operation, buffers: Buffers, perturb: _Perturb) -> Tensor:
    """Return an fp32 convolution's result with its weight rounded too, as TF32 rounds it.

    That error is the same at every position, so unlike the result's own it does not average out in a BatchNorm's mean.
    """
    images, weight, *rest = map_leaves(convolution.args, View, buffers.tensor)
    perturbed = torch.empty_like(weight)
    perturb(perturbed, weight)
    result: Tensor = convolution.operator(images, perturbed, *rest, **convolution.kwargs)
    return result


def _unrounded(operation: Operation, buffers: Buffers, result: Tensor) -> Tensor:
    """Return a 16-bit sum in fp32, and any other result as it is.

    Rounding a sum is not always noise: a term that is far smaller than the other, such as a pooled gradient, is lost at
    every position alike. A kernel that keeps the term then differs from eager by more than chance would explain.
    """
    if operation.operator != torch.ops.aten.add.Tensor or result.dtype.itemsize > 2:
        return result
    terms = map_leaves(operation.args, View, lambda view: buffers.tensor(view).float())
    total: Tensor = operation.operator(*terms, **operation.kwargs)
    return total


def _size_of_sum(operation: Operation, result: View, buffers: Buffers) -> Tensor | None:
    """For a sum of 16-bit terms, such as a bias gradient, return the norm of the terms and the sum together.

    A fused kernel adds the terms before they are rounded, and before a probe resets them. Where they cancel, their
    rounding errors are far larger than the sum's own.
    """
    if operation.operator == torch.ops.aten.sum.dim_IntList:
        dims = operation.argument("dim") or None
    elif operation.kind == "convolution_backward" and result == operation.results[2]:
        dims = [0, *range(2, len(operation.args[0].sizes))]
    else:
        return None
    if result.dtype not in DTYPES_16_BIT or result.dtype != operation.args[0].dtype:
        return None
    norm = torch.linalg.vector_norm(buffers.tensor(operation.args[0]), dim=dims, dtype=torch.float32)
    return torch.hypot(norm.reshape(result.sizes), buffers.tensor(result).float())


def _probed_inputs(operation: Operation) -> list[View]:
    """Return the inputs that get a probe. A bias gets none, as Inductor may move it into or out of the product."""
    if operation.kind in MATRIX_PRODUCTS:
        inputs = operation.args[-2:]
    elif operation.kind in CONVOLUTIONS:
        is_backward = "output_mask" in operation.named_arguments()
        inputs = operation.args[: 3 if is_backward else 2]
    elif isinstance(operation.operator, OwnKernel) and operation.operator.flops:  # One of Lanework's convolutions.
        inputs = operation.argument("gradient"), operation.argument("source")
    elif "scaled_dot_product" in operation.kind:
        inputs = tuple(map(operation.argument, _ATTENTION_INPUTS))
    elif operation.kind == "_grouped_mm":
        inputs = operation.args[:2]
    else:  # In a near tie, one rounding error would send a token to another expert, or a gradient to another pixel.
        inputs = tuple(selected_from(operation))
    return [view for view in inputs if isinstance(view, View) and _can_overwrite(view)]


def _can_overwrite(view: View) -> bool:
    is_expanded = any(stride == 0 and size > 1 for size, stride in zip(view.sizes, view.strides, strict=True))
    return view.dtype.is_floating_point and view.count > 0 and not is_expanded
