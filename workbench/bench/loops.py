"""`lanework bench --suite loops`: a user's own loop, plain, under torch.compile in a graph, and under `accelerate`.

Each way of training each network has a process. All go through these phases together:

    side by side   set up and compile
    one at a time  choose algorithms, measure costs, capture
    side by side   check, and train from the same start on real data
    one at a time  time by the host's clock
"""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from lanework.engine.errors import InputError, LaneworkError, UnavailableError
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import Settings

from ..present import terminal
from .peers import settings_for
from .phases import Phases, how_many_fit, run_in_phases

NETWORKS = ("torchvision:googlenet", "torchvision:resnet50", "hf:bert-base-classifier", "hf:gpt2-small")
WAYS = PLAIN, COMPILED, RUN, ACCELERATED = "plain loop", "torch.compile", "lanework run", "accelerate"
STEPS = 300
_WINDOW = 25  # Steps whose losses are averaged, since each has other dropout masks under torch.compile.
_ROUNDS, _ROUND_S, _WARM_UP_CALLS = 5, 0.15, 4
_TEXT_RATE = 1e-4
_MIB_EACH, _CORES_EACH = 35_000, 4  # For all the ways of one network.


@dataclass(frozen=True)
class Trained:
    network: str
    way: str
    call_ms: float
    losses: list[float]


def run_loops(networks: Sequence[str], batch: int | None, device: str, data: Sequence[str], out: Path | None) -> int:
    """Gives the exit status."""
    from lanework.engine.device.hardware import choose_device

    paths = dict(item.partition("=")[::2] for item in data)
    if wrong := [item for item in data if item.partition("=")[0] not in ("images", "text") or "=" not in item]:
        raise InputError(f"Bad data {wrong[0]!r}: expected images=PATH or text=PATH.")
    if choose_device(device).type != "cuda":
        raise UnavailableError("The loops suite compares fused steps in CUDA graphs, so it needs a GPU.")
    every = []
    for network in networks or NETWORKS:
        kind = {"data": paths.get("text"), "lr": _TEXT_RATE} if network.startswith("hf:") else {}
        values = {"data": paths.get("images"), "schedules": ("branch-parallel",), "fuse": True, "steps": STEPS} | kind
        every += [(settings_for(network, batch, device=device, **values), way) for way in WAYS]
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.json") for number in range(len(every))]
        waiting = [(*one, file) for one, file in zip(every, files, strict=True)]
        exit_status, cut_short, at_a_time = 0, None, len(WAYS) * how_many_fit(device, _MIB_EACH, _CORES_EACH)
        while waiting and not cut_short:
            ending, waiting = run_in_phases(_work, waiting[:at_a_time]), waiting[at_a_time:]
            exit_status, cut_short = max(exit_status, ending.exit_status), ending.cut_short
        results = [Trained(**json.loads(file.read_bytes())) for file in files if file.exists()]
    if out:
        write_atomically(out / "loops.json", json.dumps(list(map(asdict, results))).encode())
    if results:
        print_loops(results)
    if cut_short:
        terminal.say(cut_short, style="red", stderr=True)
    return exit_status


def print_loops(results: Sequence[Trained]) -> None:
    times, losses = [], []
    for network in dict.fromkeys(one.network for one in results):
        own = {one.way: one for one in results if one.network == network}
        ms = {way: own[way].call_ms if way in own else math.nan for way in WAYS}
        extra, speedup = ms[ACCELERATED] / ms[RUN] - 1, ms[COMPILED] / ms[ACCELERATED]
        cells = [*((value, "{:#.3g}") for value in ms.values()), (extra, "{:+.1%}"), (speedup, "{:.2f}×")]
        times.append([network, *("" if math.isnan(value) else form.format(value) for value, form in cells)])
        means = {way: _means(one.losses) for way, one in own.items() if one.losses}
        for way, ours in means.items():
            gaps = [abs(a - b) for a, b in zip(ours, means.get(PLAIN, ()), strict=False) if way != PLAIN]
            widest = max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap, default=None)
            losses.append(
                [network, way, f"{ours[0]:.4f}", f"{ours[-1]:.4f}", "" if widest is None else f"{widest:.4f}"]
            )
    terminal.say("\nMilliseconds a call, by the host's clock", style="bold")
    terminal.print_table(["network", *WAYS, f"over {RUN}", f"speedup over {COMPILED}"], times)
    terminal.say(f"\nThe mean loss of each {_WINDOW} steps", style="bold")
    terminal.print_table(["network", "way", "first", "last", f"widest gap to the {PLAIN}"], losses)


def _means(losses: Sequence[float]) -> list[float]:
    return [fmean(losses[start : start + _WINDOW]) for start in range(0, len(losses), _WINDOW)]


def _work(settings: Settings, way: str, file: Path, phases: Phases) -> None:
    import torch

    from lanework.engine.device.hardware import synchronize
    from lanework.engine.experiment.experiment import explain

    from . import user_loops

    def say(words: str) -> None:
        terminal.say(f"{settings.network}, {way}: {words}", stderr=True)

    def share(sharing: bool) -> None:
        if not (sharing or reached):
            say(f"set up after {time.perf_counter() - started:.0f} s")
            reached.append(True)
        torch.cuda.empty_cache()  # The others need the memory.
        phases.share(sharing)

    ways = user_loops.plain, user_loops.compiled, user_loops.as_run, user_loops.accelerated
    exit_status, started, reached = 1, time.perf_counter(), list[bool]()
    phases.begin()
    try:
        phases.share(True)
        trainer = user_loops.trainer_for(settings)
        call, losses = dict(zip(WAYS, ways, strict=True))[way](trainer, settings, share)
        share(False)
        call_ms = _host_ms(call, lambda: synchronize(trainer.device))
        write_atomically(file, json.dumps(asdict(Trained(settings.network, way, call_ms, losses))).encode())
        say(f"{call_ms:.3g} ms a call" + (f", and a last loss of {_means(losses)[-1]:.4f}" if losses else ""))
        exit_status = 0
    except (LaneworkError, RuntimeError) as failure:
        exit_status = getattr(failure, "exit_status", 1)
        say(explain(failure))
    except KeyboardInterrupt:
        exit_status = 130
    finally:
        phases.end()
    sys.exit(exit_status)


def _host_ms(call: Callable[[], object], wait: Callable[[], None]) -> float:
    """The median of a few rounds. An audit that fell due while others were timed comes in the warm-up."""

    def mean_ms(count: int) -> float:
        wait()
        started = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - started) * 1e3 / count

    mean_ms(_WARM_UP_CALLS)
    count = math.ceil(_ROUND_S * 1e3 / mean_ms(_WARM_UP_CALLS))
    return median(mean_ms(count) for _ in range(_ROUNDS))
