"""Fixed sets of training runs, and the tables that the docs quote."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanework.engine.analysis.speedup import factors, matched_share, traced_over_untraced
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..jobs.foreground import run_with_progress
from ..jobs.messages import RunRequest
from ..present import terminal, wording

BRANCH_NETWORKS = {
    "torchvision:googlenet": 32,
    "torchvision:squeezenet1_1": 32,
    "torchvision:inception_v3": 32,
    "torchvision:resnet50": 32,
    "timm:hrnet_w18": 16,
}
FRAGMENT_COUNTS = (1, 2, 4, 8)
_ACCUMULATING = {"torchvision:resnet50": 32, "torchvision:googlenet": 64, "hf:bert-base-classifier": 32}
ADAMW: dict[str, Any] = {"optimizer": "adamw"}
TEXT = ADAMW | {"precision": "bf16", "trimmed": True, "data": "synthetic"}
LANGUAGE_MODEL = TEXT | {"input_shape": (512,)}
_IN_FLIGHT = (1, 2, 4)
_FRAGMENT_GRID = {"cifar-quick": (64, 256, 1024), "torchvision:squeezenet1_1": (32, 64, 256)}


def bench_settings(network: str, batch: int, **changes: Any) -> Settings:
    stock = network.startswith(("torchvision:", "timm:"))
    values = {"precision": "bf16" if stock else "fp32", "trimmed": stock, "steps": 20, "batch": batch}
    return Settings.parse(network=network, **values | changes)


def _branch(network: str, batch: int, **changes: Any) -> Settings:
    values = {"schedules": ("eager", "serial", "branch-parallel"), "plain_graph": True}
    return bench_settings(network, batch, **values | changes)


def _branch_suite(networks: dict[str, int]) -> list[Settings]:
    return [_branch(network, batch) for network, batch in networks.items()]


def _stock_suite(networks: dict[str, int]) -> list[Settings]:
    quick = {"schedules": ("branch-parallel",), "trimmed": False, "profile": False, "steps": 3}
    return [_branch(network, batch, **quick) for network, batch in networks.items()]


def _fragment_suite(networks: dict[str, int]) -> list[Settings]:
    grid = _FRAGMENT_GRID if networks == BRANCH_NETWORKS else {name: (batch,) for name, batch in networks.items()}
    return [
        bench_settings(network, batch, schedules=("pipelined",), fragments=fragments, profile=False, steps=3)
        for network, batches in grid.items()
        for batch in batches
        for fragments in FRAGMENT_COUNTS
    ]


def _accumulating(network: str, batch: int, **changes: Any) -> Settings:
    text = {"precision": "bf16", "optimizer": "adamw", "lr": 1e-4} if network.startswith("hf:") else {}
    return bench_settings(network, batch, schedules=("pipelined",), accumulate=4, **text | changes)


def _accumulation_suite(networks: dict[str, int]) -> list[Settings]:
    return [
        _accumulating(network, batch, in_flight=count, profile=False, steps=3)
        for network, batch in (_ACCUMULATING if networks == BRANCH_NETWORKS else networks).items()
        for count in _IN_FLIGHT
    ]


def _recorded_suite(networks: dict[str, int]) -> list[Settings]:
    """The runs that ship with Lanework."""
    everything = ("eager", "serial", "branch-parallel", "pipelined")
    return [
        *_branch_suite(networks),
        _branch("torchvision:vgg16", 32),
        *(_branch("torchvision:googlenet", batch) for batch in (8, 128)),
        *(
            bench_settings("torchvision:squeezenet1_1", 64, schedules=("pipelined",), fragments=n)
            for n in FRAGMENT_COUNTS
        ),
        _accumulating("torchvision:resnet50", 32),
        bench_settings("torchvision:resnet18", 32, schedules=("branch-parallel", "branch-parallel+own-kernels")),
        bench_settings("hf:gpt2-small", 4, schedules=("branch-parallel", "branch-parallel+fused"), **LANGUAGE_MODEL),
        bench_settings("unet", 32, schedules=("eager", "branch-parallel"), steps=100),
        bench_settings("cifar-quick", 256, schedules=everything, steps=200),
        bench_settings("mini-inception", 32, schedules=everything, steps=400),
        _branch("branchy:depth=1,branches=3", 512, steps=100),
    ]


def _print_branch_table(runs: Sequence[Run]) -> None:
    rows = []
    for run in runs:
        serial, parallel, eager = run.baseline, run.result("branch-parallel"), run.result("eager")
        if serial is None or parallel is None:
            continue
        plain = run.peers[0] if run.peers else None
        memory = (
            parallel.peak_memory_mib and serial.peak_memory_mib and parallel.peak_memory_mib / serial.peak_memory_mib
        )
        rows.append(
            [
                run.network.removeprefix("torchvision:"),
                str(run.settings.batch),
                *(wording.number(timing.step_ms if timing else None) for timing in (eager, plain, serial, parallel)),
                wording.times(parallel.speedup),
                wording.interval(parallel),
                wording.times(factors(run, parallel).overlap),
                wording.times(memory),
                wording.percent(matched_share(parallel), 1),
                wording.percent(traced_over_untraced(parallel)),
                wording.number(parallel.setup_s),
                wording.check_word(parallel.check),
            ]
        )
    headers = ["network", "batch", "eager ms", "plain graph ms", "serial ms", "branch-parallel ms", "speedup"]
    headers += ["95% interval", "of it overlap", "memory", "matched", "traced length", "set-up s", "check"]
    terminal.print_table(headers, rows)


def _print_fragment_table(runs: Sequence[Run]) -> None:
    cells: dict[tuple[str, int], dict[int, str]] = {}
    for run in runs:
        if (result := run.result("pipelined")) and run.settings.accumulate == 1:
            row = cells.setdefault((run.network, run.settings.batch), {})
            row[result.fragments] = f"{wording.times(result.speedup)} ({wording.interval(result)})"
    terminal.print_table(
        ["pipelined over serial", "batch", *(f"{count} fragments" for count in FRAGMENT_COUNTS)],
        (
            [name, str(batch), *(row.get(n, wording.DASH) for n in FRAGMENT_COUNTS)]
            for (name, batch), row in cells.items()
        ),
    )


def _print_accumulation_table(runs: Sequence[Run]) -> None:
    rows = [
        [
            run.network,
            f"{run.settings.accumulate} × {run.settings.batch // run.settings.accumulate}",
            str(run.settings.in_flight),
            *(wording.number(one.step_ms) for one in (serial, result)),
            f"{wording.times(result.speedup)} ({wording.interval(result)})",
            *(wording.number(one.peak_memory_mib) for one in (serial, result)),
            wording.times(serial.peak_memory_mib and (result.peak_memory_mib or 0) / serial.peak_memory_mib),
            wording.check_word(result.check),
        ]
        for run in runs
        if (serial := run.baseline) and (result := run.result("pipelined")) and run.settings.accumulate > 1
    ]
    headers = ["network", "micro-batches", "in flight", "serial ms", "pipelined ms", "speedup"]
    terminal.print_table([*headers, "serial MiB", "pipelined MiB", "memory", "check"], rows)


@dataclass(frozen=True)
class Suite:
    settings: Callable[[dict[str, int]], list[Settings]]
    tables: tuple[Callable[[Sequence[Run]], None], ...]


SUITES = {
    "branch": Suite(_branch_suite, (_print_branch_table,)),
    "stock": Suite(_stock_suite, (_print_branch_table,)),
    "fragments": Suite(_fragment_suite, (_print_fragment_table,)),
    "accumulation": Suite(_accumulation_suite, (_print_accumulation_table,)),
    "recorded": Suite(_recorded_suite, (_print_branch_table, _print_fragment_table, _print_accumulation_table)),
}


def run_suite(suite: str, networks: Sequence[str], batch: int | None, device: str, out: Path | None) -> int:
    """Gives the exit status."""
    batches = {name: batch or BRANCH_NETWORKS.get(name, 32) for name in networks or BRANCH_NETWORKS}
    every = [settings.model_copy(update={"device": device}).checked() for settings in SUITES[suite].settings(batches)]
    orders = [RunRequest(settings=settings, path=folders.new_run_path(settings.network)) for settings in every]
    # Tracing slows all later launches in its process, so a traced run gets a worker to itself.
    jobs = [[order] for order in orders] if any(order.settings.profile for order in orders) else [orders]
    runs, exit_status = [], 0
    for index, job in enumerate(jobs, 1):
        status = run_with_progress(job, f"{index}/{len(jobs)} {job[0].settings.network if len(job) == 1 else suite}")
        for run in (load_run(order.path) for order in job if order.path.exists()):
            runs.append(run)
            if out:
                save_run(run, out / file_name(run.settings))
        if status.state != "complete":
            terminal.say(status.message, style="red", stderr=True)
            exit_status = status.exit_status
        if status.state == "cancelled":
            break
    if runs:
        terminal.say(f"Measured on {wording.hardware(runs[0])}, torch {runs[0].versions['torch']}", style="bold")
        for table in SUITES[suite].tables:
            table(runs)
    return exit_status


def file_name(settings: Settings) -> str:
    fragments = f"-f{settings.fragments}" if "pipelined" in settings.schedules else ""
    if settings.accumulate > 1:
        fragments = f"-a{settings.accumulate}-in-flight-{settings.in_flight}"
    network = folders.slug(re.sub(r"^(torchvision|timm):", "", settings.network))
    return f"{network}-b{settings.batch}{fragments}{folders.SUFFIX}"
