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

from torch import Tensor

from ..device import ranks
from ..runtime.buffers import Buffers
from ..runtime.host_copies import HostCopy
from ..tape.tape import Key, Operation, Tape, View
from .masks import MaskSource, last_unprobed_reads
from .probed_reference import ProbedReference, ProbedRun
from .suspects import Reading


@dataclass(frozen=True)
class _Bypass:
    own_value: HostCopy
    is_in_backward: bool
    mask_source: MaskSource | None


def readings_past_bypasses(
    reference: ProbedReference, tape: Tape, is_wrong: Callable[[Reading], bool]
) -> list[Reading]:
    """Take the tape's readings. A wrong one gets its least distance from eager, with or without the bypassed values."""
    eager_reads, own_reads = last_unprobed_reads(reference.tape), last_unprobed_reads(tape)
    bypasses: dict[Key, _Bypass] = {}
    doubted: dict[Key, tuple[Reading, HostCopy]] = {}

    def keep(reading: Reading, tensor: Tensor) -> None:
        assert reading.buffer is not None
        probe = reference.probes[reading.key]
        mask_source = reference.mask_sources.get(reading.key)
        is_read_again = mask_source or eager_reads.get(probe.buffer, -1) >= probe.position
        is_in_backward = reference.tape.operations[probe.position].origin.phase == "backward"
        # A mask that is read after the reset is eager's. A gradient that is may also have been summed before it.
        may_bypass = is_in_backward or own_reads.get(reading.buffer, -1) < reading.position
        if reading.error and is_read_again and may_bypass:
            bypasses[reading.key] = _Bypass(HostCopy(tensor), is_in_backward, mask_source)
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
    to_follow: list[MaskSource] = []

    def compare(key: Key, tensor: Tensor, view: View, _: int) -> None:
        probe = reference.probes[key]
        if key in doubted:
            errors[key] = probe.error_of(tensor, doubted[key].to(tensor.device))
        if bypass := bypasses.get(key):
            bypass.own_value.copy_to(tensor)
            replaced_buffers.add(view.buffer)
            if bypass.mask_source:
                to_follow.append(bypass.mask_source)
        elif key in run.matched_probes and view.buffer not in replaced_buffers:
            probe.copy.copy_to(tensor)

    def after_operation(_: Operation, buffers: Buffers) -> None:
        while to_follow:
            to_follow.pop().follow_result(buffers)

    return reference.result_errors(run.outcome, reference.rerun(compare, after_operation)) | errors
