"""The tables of the Resources page."""

from collections import Counter
from collections.abc import Sequence

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.analysis.occupancy import PartitionSms, footprint
from lanework.engine.runs.run import Device, Kernel, ScheduleResult

from .tables import Table
from .wording import number, percent

_MAX_KERNELS = 12
_MAX_NAME_LENGTH = 36


def bounds_table(result: ScheduleResult) -> Table:
    """Return how many operations are compute-, memory- and latency-bound, and how long they take."""
    total_us = sum(node.cost_us for node in result.operations) or 1.0
    rows = []
    for bound in ("compute", "memory", "latency"):
        costs_us = [node.cost_us for node in result.operations if node.bound == bound]
        rows.append([bound, f"{len(costs_us):,}", number(sum(costs_us) / 1e3), percent(sum(costs_us) / total_us)])
    return Table(["Bound by", "Operations", "Time alone (ms)", "Share"], rows)


def causes_table(pairs: Sequence[Pair]) -> Table:
    """Return how many pairs of convolutions had each outcome."""
    counts = Counter(pair.cause for pair in pairs).most_common()
    return Table(["Outcome", "Pairs"], [[cause, str(count)] for cause, count in counts])


def footprints_table(
    kernels: Sequence[tuple[str, Kernel]], device: Device, partition_sms: PartitionSms | None
) -> Table:
    """Return how much of the SMs available to it each titled kernel fills."""
    rows = []
    for title, kernel in kernels:
        usage = footprint(kernel, device, partition_sms)
        if usage is None:
            continue
        rows.append(
            [
                title,
                _truncated(short_name(kernel.name)),
                number(kernel.duration_us),
                f"{usage.blocks:,}",
                str(usage.sms),
                str(usage.blocks_per_sm),
                usage.limit,
                percent(min(usage.waves, 1)),
                number(usage.waves),
            ]
        )
    headers = ["Layer", "Kernel", "Time (µs)", "Blocks", "SMs", "Blocks per SM", "Limited by", "Fills", "Waves"]
    return Table(headers, rows)


def longest_kernels(result: ScheduleResult) -> list[tuple[str, Kernel]]:
    """Return the longest kernels whose launch configuration is known, each with a title."""
    kernels = sorted(
        (kernel for kernel in result.timeline or () if kernel.grid), key=lambda kernel: -kernel.duration_us
    )
    return [
        (f"{kernel.layer}, {kernel.phase}" if kernel.layer else "unmatched", kernel)
        for kernel in kernels[:_MAX_KERNELS]
    ]


def predicted_fills_table(result: ScheduleResult) -> Table:
    """Return the longest operations of a predicted result, and how much of the GPU each fills."""
    longest = sorted(result.operations, key=lambda node: -node.cost_us)[:_MAX_KERNELS]
    rows = [[f"{node.layer}, {node.phase}", node.name, number(node.cost_us), percent(node.fill)] for node in longest]
    return Table(["Layer", "Operation", "Predicted time alone (µs)", "Fills"], rows)


def _truncated(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
