"""The tables of `lanework bench`: each network's own, and one over all, which may merge several calls."""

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

OWN, FUSED = "auto+own-kernels", "auto+fused"


@dataclass(frozen=True)
class BaselineGain:
    """A schedule over the fastest peer of its run. `kernels` times `overlap` is `whole`."""

    run: Run
    result: ScheduleResult
    peer: BaselineTiming

    @property
    def whole(self) -> float:
        return self.peer.step_ms / self.result.step_ms

    @property
    def overlap(self) -> float:
        return factors(self.run, self.result).overlap or 1.0

    @property
    def kernels(self) -> float:
        """What its work would gain on one lane."""
        return self.whole / self.overlap


def merged(runs: Sequence[Run], folder: Path | None) -> list[Run]:
    """These, and the folder's earlier runs against peers on the same card and software."""
    earlier = []
    for path in sorted(folder.glob(f"*{folders.SUFFIX}")) if folder else ():
        with suppress(InputError):  # The folder may hold other things.
            earlier.append(load_run(path))
    machine = runs[0].device.name, runs[0].versions
    alike = [run for run in earlier if run.settings.compiled_peers and (run.device.name, run.versions) == machine]
    return list({(run.settings.network, run.settings.batch): run for run in (*alike, *runs)}.values())


def gains_of(runs: Sequence[Run], schedule: str) -> list[BaselineGain]:
    """A schedule that failed its check has no gain."""
    return [
        BaselineGain(run, result, min(run.peers, key=lambda peer: peer.step_ms))
        for run in runs
        if run.peers and (result := run.result(schedule)) and result.check.passed
    ]


def print_summary(runs: Sequence[Run], suite: Sequence[str]) -> None:
    """`suite` names the networks that a whole benchmark has."""
    for schedule in (OWN, FUSED):
        if not (gains := gains_of(runs, schedule)):
            continue
        terminal.say(f"\n{schedule} over the fastest peer", style="bold")
        headers = ["", "peer", "peer ms", "ms", "speedup", "by kernels", "by overlap", "memory over serial", "set-up s"]
        terminal.print_table(headers, map(_summary_row, gains))
        whole, kernels, overlap = (
            wording.times(geometric_mean(getattr(gain, part) for gain in gains))
            for part in ("whole", "kernels", "overlap")
        )
        worst = min(gains, key=lambda gain: gain.whole)
        terminal.say(
            f"Geometric mean of {len(gains)}: {whole}, which is {kernels} by kernels and {overlap} by overlap. "
            f"Worst: {wording.times(worst.whole)}, {worst.run.network}.",
            style="bold",
        )
        if missing := [name for name in suite if name not in {gain.run.settings.network for gain in gains}]:
            terminal.say(f"That leaves out {len(missing)} of the suite's {len(suite)}: {', '.join(missing)}.")


def _summary_row(gain: BaselineGain) -> list[str]:
    result, serial = gain.result, gain.run.baseline
    ours_mib, serial_mib = result.peak_memory_mib, serial.peak_memory_mib if serial else None
    memory = ours_mib / serial_mib if ours_mib and serial_mib else None
    return [
        gain.run.network + " (unfused)" * bool(result.fusion_note),
        gain.peer.name,
        *map(wording.number, (gain.peer.step_ms, result.step_ms)),
        *map(wording.times, (gain.whole, gain.kernels, gain.overlap, memory)),
        wording.number(result.setup_s),
    ]


def print_comparison(runs: Sequence[Run]) -> None:
    terminal.say(f"Measured on {wording.hardware(runs[0])}, torch {runs[0].versions['torch']}", style="bold")
    for run in runs:
        terminal.say(f"\n{run.network}: {wording.setup(run)}", style="bold")
        rows = [
            [title_of(r), *_cells(r), wording.times(factors(run, r).overlap), wording.check_word(r.check)]
            for r in run.results
        ]
        rows += [[peer.name, *_cells(peer), wording.DASH, wording.DASH] for peer in run.peers]
        terminal.print_table(
            ["", "ms/step", "over serial", "95% interval", "MiB", "set-up s", "of it overlap", "check"], rows
        )
        for line in (*(f"{r.schedule} chose {r.search.chosen}." for r in run.results if r.search), *run.notes):
            terminal.say(line)


def _cells(timing: Timing) -> list[str]:
    numbers = map(wording.number, (timing.peak_memory_mib, timing.setup_s))
    return [wording.number(timing.step_ms), wording.times(timing.speedup), wording.interval(timing), *numbers]
