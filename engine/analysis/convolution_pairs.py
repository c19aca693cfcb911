"""Explain why two independent convolutions did, or did not, run at the same time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..planning.graph import ancestor_bits
from ..runs.run import Device, Kernel, OperationNode, ScheduleResult
from .occupancy import Footprint, footprint

_MAX_CANDIDATES = 4  # A convolution is paired with the first independent one among this many that start after it.
_MIN_OVERLAP_SHARE = 0.5  # Two kernels count as overlapped if they ran together for this share of the shorter one.
_NOISE_US = 1.0  # A kernel's start varies by about this much from step to step.
_SAME_STREAM, _TOO_CLOSE = "Apart: on one stream", "Too close to call"


@dataclass(frozen=True)
class TracedConvolution:
    operation: int
    title: str
    kernel: Kernel  # The longest of its kernels when run alone. The others change layouts or clear memory.
    footprint: Footprint


@dataclass(frozen=True)
class Pair:
    """Two independent convolutions, in order of start, and why they did or did not overlap."""

    first: TracedConvolution
    second: TracedConvolution
    overlap_us: float
    overlapped: bool
    cause: str
    explanation: str
    share_sms: bool  # False if they ran in different SM partitions.


def convolution_title(node: OperationNode) -> str:
    """Return a title such as "conv1, weight gradient"."""
    role = node.name.partition("(")[2].rstrip(")")
    return f"{node.layer}, {role or node.phase}"


def convolution_pairs(result: ScheduleResult, device: Device) -> list[Pair]:
    """Return the pairs in order of time. Overlap is measured; its cause is inferred from the plan and the launches."""
    timeline = result.timeline or ()
    kernels_of: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in timeline:
        if kernel.operation is not None:
            kernels_of[kernel.operation].append(kernel)
    convolutions = _convolutions(result, device, kernels_of)
    ancestors = ancestor_bits(node.after for node in result.operations)

    pairs = []
    for position, first in enumerate(convolutions):
        candidates = convolutions[position + 1 : position + 1 + _MAX_CANDIDATES]
        independent = [other for other in candidates if not ancestors[other.operation] >> first.operation & 1]
        if not independent:
            continue
        second = independent[0]
        dependencies = result.operations[second.operation].after
        input_ends_us = [kernel.end_us for operation in dependencies for kernel in kernels_of[operation]]
        earlier_ends_us = [
            kernel.end_us
            for kernel in timeline
            if kernel.lane == second.kernel.lane and kernel.start_us < second.kernel.start_us
        ]
        ready_us, stream_free_us = max(input_ends_us, default=0.0), max(earlier_ends_us, default=0.0)
        pairs.append(_explain_pair(result, first, second, ready_us, stream_free_us))
    return pairs


def _convolutions(
    result: ScheduleResult, device: Device, kernels_of: Mapping[int, Sequence[Kernel]]
) -> list[TracedConvolution]:
    """Return the convolutions whose launch configuration is known, in order of start."""
    convolutions = []
    for operation, kernels in kernels_of.items():
        node = result.operations[operation]
        longest = max(kernels, key=lambda kernel: kernel.alone_us or kernel.duration_us)
        if node.name.startswith("convolution") and (usage := footprint(longest, device, result.partition_sms)):
            convolutions.append(TracedConvolution(operation, convolution_title(node), longest, usage))
    return sorted(convolutions, key=lambda convolution: convolution.kernel.start_us)


def _explain_pair(
    result: ScheduleResult, first: TracedConvolution, second: TracedConvolution, ready_us: float, stream_free_us: float
) -> Pair:
    """Return the explained pair. The second's inputs were ready at `ready_us`, and its stream at `stream_free_us`."""
    first_kernel, second_kernel, usage = first.kernel, second.kernel, first.footprint
    overlap_us = max(min(first_kernel.end_us, second_kernel.end_us) - second_kernel.start_us, 0.0)
    min_overlap_us = _MIN_OVERLAP_SHARE * min(first_kernel.duration_us, second_kernel.duration_us)
    overlapped = overlap_us > min_overlap_us
    deadline_us = first_kernel.end_us - min_overlap_us  # The second has to start by then to count as overlapped.
    same_stream = first_kernel.lane == second_kernel.lane
    share_sms = not result.partition_sms or (first_kernel.lane == 0) == (second_kernel.lane == 0)
    lacking = usage.blocking_resource(second.footprint) if share_sms else None
    sms = f"the {usage.sms} SMs of their partition" if result.partition_sms else f"the {usage.sms} SMs"
    crowded = f"The first takes so much of the {lacking} on each of {sms} that no block of the second fits."

    if result.lanes == 1:
        overlapped = False
        cause = _SAME_STREAM
        text = "This schedule has one stream, which runs one kernel at a time, whether or not the second is ready."
    elif not same_stream and abs(deadline_us - second_kernel.start_us) < _NOISE_US:
        overlapped = False
        cause = _TOO_CLOSE
        text = f"The second started within {_NOISE_US:g} µs of the cut-off for overlapping, which is within noise."
    elif overlapped and not share_sms:
        cause = "Overlapped: in separate SM partitions"
        text = (
            f"The first ran in a partition of {usage.sms} SMs, and the second in another of {second.footprint.sms}, "
            "so they did not compete for SMs."
        )
    elif overlapped and usage.empty_sms:
        cause = "Overlapped: the first left SMs empty"
        text = f"The first has only {usage.blocks} blocks, which leaves {usage.empty_sms} of {sms} to the second."
    elif overlapped and not lacking:
        cause = "Overlapped: both fit on one SM"
        held_share = usage.resident_shares()[usage.limit]
        text = f"The first takes {held_share:.0%} of an SM's {usage.limit}, so the second fits beside it."
    elif overlapped:
        cause = "Overlapped: their blocks took turns"
        text = f"{crowded} The second got SMs only as blocks of the first ended, so each slowed the other."
    elif ready_us >= deadline_us + _NOISE_US:
        cause = "Apart: the second was not ready"
        delay_us = ready_us - first_kernel.start_us
        text = f"The second's inputs were ready {delay_us:.0f} µs after the first started, too late to overlap it."
    elif same_stream:
        cause = _SAME_STREAM
        text = f"The plan put both on stream {first_kernel.lane}, which runs one kernel at a time."
    elif stream_free_us >= deadline_us + _NOISE_US:
        cause = "Apart: the second's stream was busy"
        text = f"Stream {second_kernel.lane} had other kernels to run first."
    elif max(ready_us, stream_free_us) > deadline_us - _NOISE_US:
        cause = _TOO_CLOSE
        text = f"The second could start within {_NOISE_US:g} µs of the cut-off for overlapping, which is within noise."
    elif lacking:
        cause = f"Apart: no room in the {lacking}"
        text = f"{crowded} So the second had to wait for the first's last blocks."
    else:
        cause = "Apart, though there was room"
        text = "The second was ready, and the first left room for it. Other kernels or the driver's queues delayed it."
    return Pair(first, second, overlap_us, overlapped, cause, text, share_sms)
