"""The tables that compare Lanework with the baselines: one for each network, and a summary of all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from lanework.engine.analysis.speedup import factors, title_of
from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.run import BaselineTiming, Run, ScheduleResult, Timing
from lanework.engine.runs.run_file import load_run

from ..present import terminal, wording
from .training import memory_ratio, print_hardware

AUTO_OWN_KERNELS = "auto+own-kernels"
AUTO_FUSED = "auto+fused"


@dataclass(frozen=True)
class BaselineSpeedup:
    """A schedule's speedup over the fastest baseline of its Run: `total` is `from_kernels` times `from_overlap`."""

    run: Run
    result: ScheduleResult
    baseline: BaselineTiming

    @property
    def total(self) -> float:
        return self.baseline.step_ms / self.result.step_ms

    @property
    def from_overlap(self) -> float:
        return factors(self.run, self.result).overlap or 1.0

    @property
    def from_kernels(self) -> float:
        """The speedup that the same kernels would have on one stream."""
        return self.total / self.from_overlap


def with_earlier_runs(runs: Sequence[Run], folder: Path | None) -> list[Run]:
    """Return `runs`, and this suite's other Runs in `folder` that had the same GPU and software."""
    earlier = []
    if folder:
        for path in sorted(folder.glob(f"*{folders.SUFFIX}")):
            with suppress(InputError):  # The folder may hold other files.
                earlier.append(load_run(path))
    machine = (runs[0].device.name, runs[0].versions)
    comparable = [run for run in earlier if run.settings.compiled_peers and (run.device.name, run.versions) == machine]
    newest = {(run.settings.network, run.settings.batch): run for run in (*comparable, *runs)}
    return list(newest.values())


def speedups_of(runs: Sequence[Run], schedule: str) -> list[BaselineSpeedup]:
    """Return the schedule's speedup in each Run that has baselines, unless it failed its check there."""
    speedups = []
    for run in runs:
        result = run.result(schedule)
        if run.peers and result and not result.failed_check:
            speedups.append(BaselineSpeedup(run, result, min(run.peers, key=lambda baseline: baseline.step_ms)))
    return speedups


def print_summary(runs: Sequence[Run], suite_networks: Sequence[str]) -> None:
    """Print the speedups over the fastest baseline, their mean, and which of the suite's networks it leaves out."""
    for schedule in (AUTO_OWN_KERNELS, AUTO_FUSED):
        speedups = speedups_of(runs, schedule)
        if not speedups:
            continue
        terminal.say(f"\n{schedule} over the fastest baseline", style="bold")
        headers = ["", "baseline", "baseline ms", "ms", "speedup", "from kernels", "from overlap"]
        terminal.print_table([*headers, "memory over serial", "set-up s"], map(_summary_row, speedups))
        total = wording.times(geometric_mean(speedup.total for speedup in speedups))
        kernels = wording.times(geometric_mean(speedup.from_kernels for speedup in speedups))
        overlap = wording.times(geometric_mean(speedup.from_overlap for speedup in speedups))
        worst = min(speedups, key=lambda speedup: speedup.total)
        terminal.say(
            f"Geometric mean of {len(speedups)}: {total}, which is {kernels} from kernels and {overlap} from overlap. "
            f"Worst: {wording.times(worst.total)}, {worst.run.network}.",
            style="bold",
        )
        measured = {speedup.run.settings.network for speedup in speedups}
        if missing := [name for name in suite_networks if name not in measured]:
            terminal.say(f"That leaves out {len(missing)} of the suite's {len(suite_networks)}: {', '.join(missing)}.")


def _summary_row(speedup: BaselineSpeedup) -> list[str]:
    run, result = speedup.run, speedup.result
    return [
        f"{run.network} (unfused)" if result.fusion_note else run.network,
        speedup.baseline.name,
        wording.number(speedup.baseline.step_ms),
        wording.number(result.step_ms),
        wording.times(speedup.total),
        wording.times(speedup.from_kernels),
        wording.times(speedup.from_overlap),
        wording.times(memory_ratio(result, run.baseline)),
        wording.number(result.setup_s),
    ]


def print_comparison(runs: Sequence[Run]) -> None:
    """Print a table of schedules and baselines for each Run."""
    print_hardware(runs[0])
    headers = ["", "ms per step", "over serial", "95% interval", "MiB", "set-up s", "from overlap", "check"]
    for run in runs:
        terminal.say(f"\n{run.network}: {wording.setup(run)}", style="bold")
        rows = []
        for result in run.results:
            overlap = wording.times(factors(run, result).overlap)
            rows.append([title_of(result), *_timing_cells(result), overlap, wording.check_word(result.check)])
        rows += [[baseline.name, *_timing_cells(baseline), wording.DASH, wording.DASH] for baseline in run.peers]
        terminal.print_table(headers, rows)
        for result in run.results:
            if result.search:
                terminal.say(f"{result.schedule} chose {result.search.chosen}.")
        for note in run.notes:
            terminal.say(note)


def _timing_cells(timing: Timing) -> list[str]:
    return [
        wording.number(timing.step_ms),
        wording.times(timing.speedup),
        wording.interval(timing),
        wording.number(timing.peak_memory_mib),
        wording.number(timing.setup_s),
    ]
