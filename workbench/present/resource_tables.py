"""The Resources page's tables."""

from collections import Counter
from collections.abc import Sequence

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.analysis.occupancy import footprint
from lanework.engine.runs.run import Device, Kernel, ScheduleResult

from .tables import Table
from .wording import number, percent

_KERNELS_SHOWN, _NAME_LETTERS = 12, 48


def bounds(result: ScheduleResult) -> Table:
    step_us = sum(node.cost_us for node in result.operations) or 1.0
    rows = []
    for bound in ("compute", "memory", "latency"):
        costs_us = [node.cost_us for node in result.operations if node.bound == bound]
        rows.append([bound, f"{len(costs_us):,}", number(sum(costs_us) / 1e3), percent(sum(costs_us) / step_us)])
    return Table(["Bound by", "Operations", "Time alone (ms)", "Share"], rows)


def causes(pairs: Sequence[Pair]) -> Table:
    counts = Counter(pair.cause for pair in pairs).most_common()
    return Table(["Outcome", "Pairs"], [[cause, str(count)] for cause, count in counts])


def footprints(kernels: Sequence[tuple[str, Kernel]], device: Device) -> Table:
    rows = [
        [
            title,
            _shortened(short_name(kernel.name)),
            number(kernel.duration_us),
            f"{found.blocks:,}",
            str(found.blocks_per_sm),
            found.limit,
            percent(min(found.waves, 1)),
            number(found.waves),
        ]
        for title, kernel in kernels
        if (found := footprint(kernel, device))
    ]
    return Table(["Layer", "Kernel", "Time (µs)", "Blocks", "On one SM", "Limited by", "Fills", "Waves"], rows)


def _shortened(name: str) -> str:
    return name if len(name) <= _NAME_LETTERS else f"{name[: _NAME_LETTERS - 1]}…"


def longest_kernels(result: ScheduleResult) -> list[tuple[str, Kernel]]:
    launched = sorted((kernel for kernel in result.timeline or () if kernel.grid), key=lambda k: -k.duration_us)
    return [(f"{k.layer}, {k.phase}" if k.layer else "unmatched", k) for k in launched[:_KERNELS_SHOWN]]
