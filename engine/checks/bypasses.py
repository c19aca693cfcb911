"""Compares again the tensors that a kernel computed from values which no probe had reset.

    eager's tape    conv ─ norm ─ ReLU ─●─ conv ··· ReLU's backward     its mask is the probed tensor
    fused tape      conv ─ fused ───────●─ conv ··· fused               its mask is recomputed from conv's result

One rounding error flips a few values of such a mask, and each changes the gradient by its whole size. A bias's gradient
that is summed before its terms are reset keeps their error likewise. A wider tolerance would hide real errors, so eager
runs again from the tested tape's own value at each bypassed probe. That value is still compared with eager's first.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..device import ranks
from ..runtime.buffers import Buffers
from ..runtime.host_copies import HostCopy
from ..tape.effects import accesses
from ..tape.tape import Key, Operation, Tape, View
from .perturbation import can_overwrite
from .probed_reference import ProbedReference, ProbedRun
from .probes import probed_inputs
from .suspects import Reading

_JUMP_AT_ZERO = {"leaky_relu", "hardtanh", "elu", "_prelu_kernel"}


class _SavedInput(NamedTuple):
    """An activation whose backward pass takes its mask from its input, where a probe sees only its result."""

    saved: View
    result: View

    def follow_result(self, buffers: Buffers) -> None:
        """Move the saved input across 0 wherever the result, which has been replaced, is on the other side."""
        saved, result = buffers.tensor(self.saved), buffers.tensor(self.result)
        saved.copy_(torch.where((saved > 0) == (result > 0), saved, result))


@dataclass(frozen=True)
class _Bypass:
    own_value: HostCopy
    is_in_backward: bool
    saved_input: _SavedInput | None


def readings_past_bypasses(
    reference: ProbedReference, tape: Tape, is_wrong: Callable[[Reading], bool]
) -> list[Reading]:
    """Take the tape's readings. A wrong one gets its least distance from eager, with or without the bypassed values."""
    eager_reads, own_reads = _last_unprobed_reads(reference.tape), _last_unprobed_reads(tape)
    saved_inputs = _saved_inputs(reference.tape)
    bypasses: dict[Key, _Bypass] = {}
    doubted: dict[Key, tuple[Reading, HostCopy]] = {}

    def keep(reading: Reading, tensor: Tensor) -> None:
        assert reading.buffer is not None
        probe = reference.probes[reading.key]
        saved_input = saved_inputs.get(probe.buffer)
        if saved_input and eager_reads.get(saved_input.saved.buffer, -1) < probe.position:
            saved_input = None
        is_read_again = saved_input or eager_reads.get(probe.buffer, -1) >= probe.position
        is_in_backward = reference.tape.operations[probe.position].origin.phase == "backward"
        # A mask that is read after the reset is eager's. A gradient that is may also have been summed before it.
        may_bypass = is_in_backward or own_reads.get(reading.buffer, -1) < reading.position
        if reading.error and is_read_again and may_bypass:
            bypasses[reading.key] = _Bypass(HostCopy(tensor), is_in_backward, saved_input)
        if is_wrong(reading) and reading.key not in doubted:
            doubted[reading.key] = reading, HostCopy(tensor)

    run = reference.take_readings(tape, keep)
    doubted_values = {key: value for key, (_, value) in doubted.items()}
    errors = []
    # One pass at a time, since a gradient that is put in for its sum also changes the products that read it.
    for in_backward in (False, True):
        of_pass = {key: bypass for key, bypass in bypasses.items() if bypass.is_in_backward == in_backward}
        if ranks.max_over_ranks(bool(of_pass)):
            errors.append(_errors_given(of_pass, reference, run, doubted_values))

    def with_least_error(reading: Reading) -> Reading:
        is_doubted = reading.key in doubted and doubted[reading.key][0] is reading
        if reading.key in reference.probes and not is_doubted:
            return reading
        return replace(reading, error=min([reading.error, *(other.get(reading.key, math.inf) for other in errors)]))

    return list(map(with_least_error, run.readings))


def _errors_given(
    bypasses: Mapping[Key, _Bypass], reference: ProbedReference, run: ProbedRun, doubted: Mapping[Key, HostCopy]
) -> dict[Key, float]:
    """Run eager's tape from the bypassed values, and return how far the doubted tensors and the results are from it."""
    errors: dict[Key, float] = {}
    replaced_buffers: set[int] = set()  # A probe of another view of one must not put eager's values back.
    to_follow: list[_SavedInput] = []

    def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
        probe = reference.probes[key]
        if key in doubted:
            errors[key] = probe.error_of(tensor, doubted[key].to(tensor.device))
        if bypass := bypasses.get(key):
            bypass.own_value.copy_to(tensor)
            replaced_buffers.add(view.buffer)
            if bypass.saved_input:
                to_follow.append(bypass.saved_input)
        elif key in run.matched_probes and view.buffer not in replaced_buffers:
            probe.copy.copy_to(tensor)

    def after_operation(_: Operation, buffers: Buffers) -> None:
        while to_follow:
            to_follow.pop().follow_result(buffers)

    return reference.result_errors(run.outcome, reference.rerun(compare, after_operation)) | errors


def _last_unprobed_reads(tape: Tape) -> dict[int, int]:
    """Return, by buffer, the last position at which the backward pass reads it other than as a probed input."""
    positions: dict[int, int] = {}
    for position, operation in enumerate(tape.operations):
        if operation.origin.phase != "backward":
            continue
        if not probed_inputs(operation):
            positions |= {access.buffer: position for access in accesses(operation, tape) if not access.writes}
        elif operation.kind == "convolution_backward" and operation.argument("output_mask")[2]:  # It sums its gradient.
            positions[operation.args[0].buffer] = position
    return positions


def _saved_inputs(tape: Tape) -> dict[int, _SavedInput]:
    """Return them by the buffer of the activation's result."""
    clones: dict[View, View | None] = {}  # Autograd saves one before an activation that works in place.
    found = {}
    for operation in tape.operations:
        if operation.kind == "clone":
            clones[operation.args[0]] = operation.results[0]
        elif operation.kind.removesuffix("_") in _JUMP_AT_ZERO and (result := operation.results[0]):
            saved = operation.args[0] if operation.allocates else clones.get(result)
            if saved and saved.buffer not in tape.persistent and can_overwrite(saved):
                found[result.buffer] = _SavedInput(saved, result)
    return found
