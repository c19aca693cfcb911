"""Why two independent convolutions did, or did not, run at the same time."""

from collections import defaultdict
from dataclasses import dataclass

from ..planning.graph import ancestor_bits
from ..runs.run import Device, Kernel, OperationNode, ScheduleResult
from .occupancy import Footprint, footprint

_NEIGHBOURS = 4  # A convolution is paired with the first independent one among so many that start after it.
_MOSTLY = 0.5  # Of the shorter kernel.
_NOISE_US = 1.0  # A kernel's start varies by about so much from step to step.


@dataclass(frozen=True)
class Convolution:
    operation: int
    title: str
    kernel: Kernel  # Its longest alone; the others change layouts, or clear memory.
    footprint: Footprint


@dataclass(frozen=True)
class Pair:
    first: Convolution
    second: Convolution
    overlap_us: float
    overlapped: bool
    cause: str
    explanation: str


def convolution_title(node: OperationNode) -> str:
    """Such as "conv1, weight gradient"."""
    return f"{node.layer}, {node.name.partition('(')[2].rstrip(')') or node.phase}"


def convolution_pairs(result: ScheduleResult, device: Device) -> list[Pair]:
    """In order of time. The overlap is measured; the cause is inferred from the plan and the launch geometry."""
    kernels: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in result.timeline or ():
        if kernel.operation is not None:
            kernels[kernel.operation].append(kernel)
    convolutions = []
    for index, own in kernels.items():
        node, longest = result.operations[index], max(own, key=lambda kernel: kernel.alone_us or kernel.duration_us)
        if node.name.startswith("convolution") and (found := footprint(longest, device)):
            convolutions.append(Convolution(index, convolution_title(node), longest, found))
    convolutions.sort(key=lambda convolution: convolution.kernel.start_us)

    ancestors = ancestor_bits(node.after for node in result.operations)
    pairs = []
    for position, first in enumerate(convolutions):
        later = convolutions[position + 1 : position + 1 + _NEIGHBOURS]
        if second := next((one for one in later if not ancestors[one.operation] >> first.operation & 1), None):
            inputs = (kernel for before in result.operations[second.operation].after for kernel in kernels[before])
            lane = (k for k in result.timeline or () if k.lane == second.kernel.lane)
            ready_us = max((kernel.end_us for kernel in inputs), default=0.0)
            free_us = max((kernel.end_us for kernel in lane if kernel.start_us < second.kernel.start_us), default=0.0)
            pairs.append(_pair(first, second, ready_us, free_us, result.lanes))
    return pairs


def _pair(first: Convolution, second: Convolution, ready_us: float, free_us: float, lanes: int) -> Pair:
    a, b, size = first.kernel, second.kernel, first.footprint
    overlap_us = max(min(a.end_us, b.end_us) - b.start_us, 0.0)
    shorter_us = min(a.duration_us, b.duration_us)
    overlapped, too_late_us = overlap_us > _MOSTLY * shorter_us, a.end_us - _MOSTLY * shorter_us
    lacking = size.shuts_out(second.footprint)
    crowded = f"The first takes so much of all {size.sms} SMs' {lacking} that no block of the second fits."
    if lanes == 1:
        overlapped, cause = False, "Apart: on one lane"
        text = "This schedule has one lane, which runs one thing at a time, whether or not the second is ready."
    elif a.lane != b.lane and abs(a.end_us - b.start_us - _MOSTLY * shorter_us) < _NOISE_US:
        overlapped, cause = False, "Too close to call"
        text = f"The second began within {_NOISE_US:g} µs of the moment that decides it, which is within noise."
    elif overlapped and size.empty_sms:
        cause = "Overlapped: the first left SMs empty"
        text = (
            f"The first has only {size.blocks} blocks, which leaves {size.empty_sms} of {size.sms} SMs to the second."
        )
    elif overlapped and not lacking:
        cause = "Overlapped: both fit on one SM"
        text = f"The first takes {size.held()[size.limit]:.0%} of an SM's {size.limit}, so the second fits beside it."
    elif overlapped:
        cause = "Overlapped: their blocks took turns"
        text = f"{crowded} The second got SMs only as blocks of the first ended, so each slowed the other."
    elif ready_us >= too_late_us + _NOISE_US:
        cause = "Apart: the second was not ready"
        text = (
            f"The second's inputs were ready {ready_us - a.start_us:.0f} µs after the first began, too late to matter."
        )
    elif a.lane == b.lane:
        cause, text = "Apart: on one lane", f"The plan put both on lane {a.lane}, which runs one thing at a time."
    elif free_us >= too_late_us + _NOISE_US:
        cause, text = "Apart: the second's lane was busy", f"Lane {b.lane} had other kernels to run first."
    elif max(ready_us, free_us) > too_late_us - _NOISE_US:
        cause = "Too close to call"
        text = f"The second could start within {_NOISE_US:g} µs of the moment that decides it, which is within noise."
    elif lacking:
        cause, text = (
            f"Apart: no room in the {lacking}",
            f"{crowded} So the second had to wait for the first's last blocks.",
        )
    else:
        cause = "Apart, though there was room"
        text = "The second was ready and would have fitted. Other kernels, or the driver's queues, held it back."
    return Pair(first, second, overlap_us, overlapped, cause, text)
