"""The zoo's tables: each group's geometric mean against its target, and then each network."""

from collections.abc import Sequence
from statistics import geometric_mean

from ...present import terminal, wording
from ..baseline_tables import AUTO_FUSED, AUTO_OWN_KERNELS
from .catalogue import GROUPS, NETWORKS, Group, ZooNetwork, select_networks
from .comparison import ZooComparison
from .results import Machine, TrialResult

_FUSED_TARGETS = {Group.TUNED: 1.60, Group.UNSEEN: 1.35, Group.FULL_SIZE: 1.35, Group.SET_ASIDE: 1.30}
_FUSED_WORST_TARGET = 1.05
_OWN_KERNELS_TARGETS = {"gpt2": 1.20, "llama": 1.20}


def print_summary(rows: Sequence[ZooComparison], schedule: str, machine: Machine) -> None:
    software = ", ".join(
        f"{name} {machine.versions[name]}" for name in ("torch", "transformers") if name in machine.versions
    )
    terminal.say(f"\n{schedule} against torch.compile, on {machine.device} with {software}", style="bold")
    if not machine.is_gpu:
        terminal.say(
            "On a CPU the networks are tiny, with no fusion and no CUDA graphs. These times only test the suite."
        )
    headers = ["", "verdict", "measured", "speedup", "target"]
    terminal.print_table(headers, _target_rows(rows, schedule, has_targets=machine.is_gpu), words=2)
    _print_networks([row for row in rows if row.lanework or row.baseline])
    if missing := [row.network.name for row in rows if not (row.lanework or row.baseline)]:
        terminal.say(f"Not run: {', '.join(missing)}.")
    for row in rows:
        for note in row.notes:
            terminal.say(f"{row.network.name}: {note}")
    results = [row.lanework for row in rows if row.lanework and row.lanework.figures]
    if results:
        budgets = " or ".join(dict.fromkeys(f"{result.budget_s:g}" for result in results))
        neighbours = max(result.most_neighbours for result in results)
        terminal.say(f"auto could search for {budgets} s. Other processes beside a set-up: at most {neighbours}.")


def _target_rows(rows: Sequence[ZooComparison], schedule: str, *, has_targets: bool) -> list[list[str]]:
    is_fused = has_targets and schedule == AUTO_FUSED
    table = [
        _mean_row(f"{group}, geometric mean", members, rows, _FUSED_TARGETS.get(group) if is_fused else None)
        for group, members in GROUPS.items()
    ]
    table.append(_mean_row("whole zoo, geometric mean", list(NETWORKS.values()), rows, None))
    if has_targets and schedule == AUTO_OWN_KERNELS:
        table += [
            _mean_row(name, select_networks([name]), rows, target) for name, target in _OWN_KERNELS_TARGETS.items()
        ]
    if ended := [row for row in rows if row.speedup or row.has_failed]:
        worst = min(ended, key=lambda row: row.speedup or 0.0)
        target = _FUSED_WORST_TARGET if is_fused else None
        table.append(_target_row(f"worst: {worst.network.name}", worst.speedup, rows, len(NETWORKS), target))
    return [cells for cells in table if cells]


def _mean_row(
    label: str, members: Sequence[ZooNetwork], rows: Sequence[ZooComparison], target: float | None
) -> list[str]:
    rows = [row for row in rows if row.network in members]
    speedups = [row.speedup for row in rows if row.speedup]
    return (
        _target_row(label, geometric_mean(speedups) if speedups else None, rows, len(members), target) if rows else []
    )


def _target_row(
    label: str, speedup: float | None, rows: Sequence[ZooComparison], size: int, target: float | None
) -> list[str]:
    """A target is met only if every one of the `size` networks has been measured."""
    measured = sum(row.speedup is not None for row in rows)
    if failures := sum(row.has_failed for row in rows):
        verdict = f"{failures} failed"
    elif measured < size:
        verdict = "incomplete"
    elif target and speedup:
        verdict = "met" if speedup >= target else "missed"
    else:
        verdict = ""
    return [label, verdict, f"{measured} of {size}", wording.times(speedup), wording.times(target)]


def _print_networks(rows: Sequence[ZooComparison]) -> None:
    table = []
    for group, members in GROUPS.items():
        for index, row in enumerate(row for row in rows if row.network in members):
            ours, theirs = (side.figures if side else None for side in (row.lanework, row.baseline))
            table.append(
                [
                    "" if index else group.value,
                    row.network.name,
                    (ours and ours.schedule) or wording.DASH,
                    _step_cell(row.baseline),
                    _step_cell(row.lanework),
                    wording.times(row.speedup),
                    *(wording.number(side.setup_s if side else None) for side in (theirs, ours)),
                    *(wording.number(side.peak_memory_mib if side else None) for side in (theirs, ours)),
                ]
            )
    paired = [f"{side}\n{unit}" for unit in ("ms", "set-up s", "MiB") for side in ("baseline", "Lanework")]
    terminal.print_table(["group", "network", "schedule", *paired[:2], "speedup", *paired[2:]], table, words=3)


def _step_cell(result: TrialResult | None) -> str:
    if result is None:
        return "not run"
    return wording.number(result.figures.step_ms) if result.figures else "failed"
