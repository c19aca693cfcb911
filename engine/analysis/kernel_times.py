"""Totals a step's kernel time by name and by kind, to show where two implementations of the step differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..runs.run import Kernel, Record
from .kernel_names import KernelKind, detailed_kind_of, short_name

_SERIAL_NUMBER = re.compile(r"^(triton_.*?)_\d+$")


class KernelTotal(Record):
    """The launches of one kernel, or of one kind of kernel, in a step."""

    name: str
    launches: int = 0
    summed_us: float = 0.0  # Over all streams. Kernels slow each other down, so overlap makes this larger.
    share_us: float = 0.0  # Each moment is divided among the kernels that run in it, so shares add up to the busy time.


def totals_by_name(kernels: Sequence[Kernel]) -> list[KernelTotal]:
    """Return the totals of one step's kernels, the costliest first. Inductor's serial numbers are left out."""
    launches = (
        KernelTotal(name=kernel.name, launches=1, summed_us=kernel.duration_us, share_us=share_us)
        for kernel, share_us in zip(kernels, _shares_us(kernels), strict=True)
    )
    return _merged((_SERIAL_NUMBER.sub(r"\1", launch.name), launch) for launch in launches)


def totals_by_kind(totals: Iterable[KernelTotal]) -> dict[KernelKind, KernelTotal]:
    merged = _merged((detailed_kind_of(total.name), total) for total in totals)
    return {KernelKind(total.name): total for total in merged}


def kernels_only_in(totals: Iterable[KernelTotal], other: Iterable[KernelTotal]) -> list[KernelTotal]:
    """Return the kernels that the other implementation never launches, under readable names, the costliest first."""
    other_names = {total.name for total in other}
    return _merged((_label(total.name), total) for total in totals if total.name not in other_names)


def sum_of(totals: Iterable[KernelTotal], name: str) -> KernelTotal:
    parts = list(totals)
    return KernelTotal(
        name=name,
        launches=sum(part.launches for part in parts),
        summed_us=sum(part.summed_us for part in parts),
        share_us=sum(part.share_us for part in parts),
    )


def _label(name: str) -> str:
    return f"{short_name(name)} [{detailed_kind_of(name)}]"


def _merged(named: Iterable[tuple[str, KernelTotal]]) -> list[KernelTotal]:
    groups = defaultdict(list)
    for name, total in named:
        groups[name].append(total)
    return sorted((sum_of(group, name) for name, group in groups.items()), key=lambda total: -total.share_us)


def _shares_us(kernels: Sequence[Kernel]) -> list[float]:
    changes: Counter[float] = Counter()
    for kernel in kernels:
        changes[kernel.start_us] += 1
        changes[kernel.end_us] -= 1
    # The share that a kernel would have by each moment, had it been running from the start.
    share_by_us = {}
    share_us, running, previous_us = 0.0, 0, 0.0
    for moment_us in sorted(changes):
        if running:
            share_us += (moment_us - previous_us) / running
        share_by_us[moment_us] = share_us
        running += changes[moment_us]
        previous_us = moment_us
    return [share_by_us[kernel.end_us] - share_by_us[kernel.start_us] for kernel in kernels]
