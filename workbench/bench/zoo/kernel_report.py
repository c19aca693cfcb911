"""Sets the baseline's kernel time and Lanework's side by side, by kind."""

from collections.abc import Sequence

from lanework.engine.analysis.kernel_names import KernelKind
from lanework.engine.analysis.kernel_times import KernelTotal, kernels_only_in, sum_of, totals_by_kind

from ...present import terminal
from .comparison import ZooComparison

_COSTLIEST_LISTED = 8
_NONE = KernelTotal(name="")


def print_kernel_report(rows: Sequence[ZooComparison]) -> None:
    """Print two tables for each network whose two sides were both traced."""
    traced = [
        (row.network.name, row.baseline.figures.kernels, row.lanework.figures.kernels)
        for row in rows
        if row.baseline and row.baseline.figures and row.lanework and row.lanework.figures
        if row.baseline.figures.kernels and row.lanework.figures.kernels
    ]
    if not traced:
        terminal.say("\nThere are no kernels to compare. They are traced only on a GPU.")
        return
    terminal.say(
        "\nKernels that overlap share that time equally, except under 'summed', where each has its whole duration."
    )
    for name, baseline, lanework in traced:
        terminal.say(f"\n{name}: kernel time per step", style="bold")
        _print_kinds(baseline, lanework)
        only_ours = kernels_only_in(lanework, baseline)[:_COSTLIEST_LISTED]
        terminal.print_table(
            ["only in Lanework", "ms", "summed ms", "launches"],
            [[total.name, _ms(total.share_us), _ms(total.summed_us), str(total.launches)] for total in only_ours],
        )


def _print_kinds(baseline: Sequence[KernelTotal], lanework: Sequence[KernelTotal]) -> None:
    theirs, ours = totals_by_kind(baseline), totals_by_kind(lanework)
    rows = [
        _kind_row(kind, theirs.get(kind, _NONE), ours.get(kind, _NONE)) for kind in KernelKind if kind in theirs | ours
    ]
    rows.append(_kind_row("all", sum_of(baseline, ""), sum_of(lanework, "")))
    headers = ["baseline\nms", "Lanework\nms", "difference\nms", "Lanework\nsummed ms"]
    terminal.print_table(["kind", *headers, "baseline\nlaunches", "Lanework\nlaunches"], rows)


def _kind_row(label: str, baseline: KernelTotal, lanework: KernelTotal) -> list[str]:
    difference = f"{(lanework.share_us - baseline.share_us) / 1e3:+.3f}"
    times = [_ms(baseline.share_us), _ms(lanework.share_us), difference, _ms(lanework.summed_us)]
    return [label, *times, str(baseline.launches), str(lanework.launches)]


def _ms(time_us: float) -> str:
    return f"{time_us / 1e3:.3f}"
