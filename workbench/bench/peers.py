"""`lanework bench`: Lanework, unfused and fused, beside eager, a plain graph and torch.compile.

Each network has a process. They compile side by side, which takes minutes, and do all else one at a time.
"""

import multiprocessing
import sys
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import geometric_mean

from filelock import FileLock

from lanework.engine.analysis.speedup import factors, title_of
from lanework.engine.errors import LaneworkError
from lanework.engine.runs import folders
from lanework.engine.runs.run import COMPILED_IN_GRAPH, PLAIN_GRAPH, REDUCE_OVERHEAD, Run, Timing
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..present import terminal, wording
from .phases import Phases
from .training import bench_settings, file_name

NETWORKS = tuple(f"torchvision:{name}" for name in ("googlenet", "squeezenet1_1", "inception_v3", "resnet50"))
_UNFUSED, _FUSED = "auto", "auto+fused"
_SCHEDULES = ("eager", "serial", "branch-parallel", _UNFUSED, _FUSED)
_HEADLINES = ((_UNFUSED, PLAIN_GRAPH), (_FUSED, REDUCE_OVERHEAD), (_FUSED, COMPILED_IN_GRAPH))


def run_peers(networks: Sequence[str], batch: int | None, device: str, out: Path | None) -> int:
    """Gives the exit status."""
    wanted = {"schedules": _SCHEDULES, "plain_graph": True, "compiled_peers": True, "profile": False, "steps": 3}
    every = [bench_settings(network, batch or 32, device=device, **wanted) for network in networks or NETWORKS]
    paths = [folders.new_run_path(settings.network) for settings in every]
    context = multiprocessing.get_context("spawn")
    phases = Phases(context, len(every))
    workers = [context.Process(target=_work, args=(*one, phases)) for one in zip(every, paths, strict=True)]
    folders.home().mkdir(parents=True, exist_ok=True)
    cut_short = None
    with FileLock(folders.device_lock()):
        try:
            for worker in workers:
                worker.start()
            while (alive := [worker.sentinel for worker in workers if worker.is_alive()]) and not _any_killed(workers):
                wait(alive)
            if _any_killed(workers):
                cut_short = "A network's process was killed, which the system does when memory runs out.", 1
        except KeyboardInterrupt:
            cut_short = "The benchmark was cancelled.", 130
        finally:
            for worker in filter(lambda worker: worker.pid, workers):
                worker.kill()
                worker.join()
    runs = [load_run(path) for path in paths if path.exists()]
    if out:
        for run in runs:
            save_run(run, out / file_name(run.settings))
    if runs:
        print_comparison(runs)
    if cut_short:
        terminal.say(cut_short[0], style="red", stderr=True)
        return cut_short[1]
    return max(worker.exitcode or 0 for worker in workers)


def _any_killed(workers: Sequence[BaseProcess]) -> bool:
    """A killed worker may hold the lock for working alone, on which the others would wait for ever."""
    return any((worker.exitcode or 0) < 0 for worker in workers)


def _work(settings: Settings, path: Path, phases: Phases) -> None:
    from lanework.engine.compiler.compiler import Compiling
    from lanework.engine.experiment.experiment import explain, run_experiment

    from ..jobs.networks import load_workload

    was_compiling = False

    def progress(done: float, doing: str) -> None:
        nonlocal was_compiling
        phases.share(compiling := isinstance(doing, Compiling))
        if compiling != was_compiling:
            terminal.say(f"{settings.network}: {doing}", stderr=True)
        was_compiling = compiling

    exit_status, error = 1, None
    phases.begin()
    try:
        run = run_experiment(
            load_workload(settings), settings, on_progress=progress, on_partial=lambda r: save_run(r, path)
        )
        save_run(run, path)
        exit_status, error = int(run.status != "complete"), run.error
    except (LaneworkError, RuntimeError) as failure:
        exit_status, error = getattr(failure, "exit_status", 1), explain(failure)
    except KeyboardInterrupt:
        exit_status = 130
    finally:
        if error:
            terminal.say(f"{settings.network}: {error}", style="red", stderr=True)
        phases.end()
    sys.exit(exit_status)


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
    for ours, theirs in _HEADLINES:
        pairs = [(run.network, run.result(ours), run.peer(theirs)) for run in runs]
        if gains := {
            name: peer.step_ms / own.step_ms for name, own, peer in pairs if own and peer and not own.fusion_note
        }:
            each = ", ".join(f"{name} {wording.times(gain)}" for name, gain in gains.items())
            mean = wording.times(geometric_mean(gains.values()))
            terminal.say(f"{ours} over {theirs}: {mean} (geometric mean of {each})", style="bold")


def _cells(timing: Timing) -> list[str]:
    numbers = map(wording.number, (timing.peak_memory_mib, timing.setup_s))
    return [wording.number(timing.step_ms), wording.times(timing.speedup), wording.interval(timing), *numbers]
